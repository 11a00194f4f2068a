"""Carries out a rewrite so that definitions stay before their uses, or refuses it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import cast

from xdsl.ir import Block, SSAValue

from ...base.dims import symbols
from ...ir.declined import Declined
from ...ir.edit import erase, is_unused, symbol_sources, used_symbols
from ...ir.graph import GraphOp, walk
from ...ir.names import name_of, set_name
from ...ir.op import Op
from ...ir.query import producer, users
from ...ir.traits import Ordered
from ...ir.types import stated_dims, type_of, value_type
from ...ir.validation import conflict
from .attempt import describe


class Editor:
    """Knows the order of a graph's ops, so that a rewrite costs only what it touches."""

    def __init__(self, graph: GraphOp) -> None:
        self.position: dict[Op, int | Fraction] = {op: i for i, op in enumerate(walk(graph.block))}
        self.input_symbols = _symbols(graph.block.args)
        self.sized_by = {name: producer(v) for name, (v, _) in symbol_sources(graph).items()}

    def commit(self, root: Op, new: Sequence[Op], changes: Mapping[SSAValue, SSAValue]) -> list[Op]:
        """Put `changes` into effect, given the `new` ops just before `root`.

        Returns the ops that may now match differently. Nothing is changed if it declines.
        """
        block = cast("Block", root.parent)
        for old, value in changes.items():
            if producer(old) is None or old.owner.parent is not block:
                raise Declined(f"{describe(old)} is not defined by an op of this block")
            held_alike = type_of(old).sharding == type_of(value).sharding
            if conflict(value_type(old), value_type(value)) or not held_alike:
                raise Declined(f"{describe(old)} is {old.type}, but would become {value.type}")
            if value in changes:
                raise Declined(f"{describe(value)} would both replace a value and be replaced")
        fresh = set(new)
        readers = [user for old in changes for user in users(old)]
        if not readers:
            raise Declined("nothing would change")
        if not fresh.isdisjoint(readers):
            raise Declined("it would form a cycle: a new op reads a value that it replaces")
        first = min(root, *(_inside(block, op) for op in readers), key=self.position.__getitem__)
        wanted = [*new, *filter(None, map(producer, changes.values()))]
        self._move(self._needed(wanted, fresh, changes, first), fresh, first)
        for old, value in changes.items():
            if value.owner in fresh and not name_of(value):
                set_name(value, name_of(old))
            old.replace_all_uses_with(value)
        replaced = dict.fromkeys(cast("Op", old.owner) for old in changes)
        kept = _symbols(changes.values())
        return [*new, *readers, *self._sweep([*new, *replaced], kept)]

    def _needed(
        self, wanted: Sequence[Op], fresh: set[Op], changes: Mapping[SSAValue, SSAValue], first: Op
    ) -> list[Op]:
        """The `wanted` ops and those they need that are not yet before `first`, in order."""
        limit = self.position[first]

        def late(op: Op | None) -> bool:
            if op is None or op.parent is not first.parent:
                return False
            return op in fresh or self.position[op] >= limit

        def sources(op: Op) -> Iterator[Op]:
            makers = (producer(changes.get(value, value)) for value in op.reads())
            return (source for source in makers if source and late(source))

        done: dict[Op, None] = {}
        path: dict[Op | None, Iterator[Op]] = {None: filter(late, wanted)}
        while path:
            op = next(reversed(path))
            source = next(path[op], None)
            if source is None:
                del path[op]
                done.update({op: None} if op else {})
            elif source in path:
                raise Declined(f"it would form a cycle through {source.label}")
            elif source not in done:
                if source not in fresh and (
                    source.has_trait(Ordered) or self._has_own_sizes(source, first)
                ):
                    raise Declined(f"{source.label} would have to move, and cannot")
                path[source] = sources(source)
        return list(done)

    def _move(self, ops: Sequence[Op], fresh: set[Op], first: Op) -> None:
        """Place `ops` where `first` is."""
        block, moved = cast("Block", first.parent), set(ops)
        following = first
        while following in moved:
            following = cast("Op", following.next_op)
        for op in ops:
            block.detach_op(op)
        previous = cast("Op | None", following.prev_op)
        high = self.position[following]
        low = self.position[previous] if previous else high - 1
        for index, op in enumerate(ops, 1):
            block.insert_op_before(op, following)
            self.position[op] = low + (high - low) * Fraction(index, len(ops) + 1)
            if op in fresh:
                for region in op.regions:
                    self.position.update((inner, i) for i, inner in enumerate(walk(region.block)))

    def _has_own_sizes(self, op: Op, at: Op, known: Iterable[str] = ()) -> bool:
        """Whether it has a symbol that no operand, input or op before `at` determines."""
        own = set(used_symbols(op)) - self.input_symbols
        for name in list(own):
            source = self.sized_by.get(name)
            if source and source.parent is at.parent and self.position[source] < self.position[at]:
                own.remove(name)
        return bool(own) and not own <= _symbols(op.operands).union(known)

    def _sweep(self, ops: list[Op], kept_symbols: set[str]) -> list[Op]:
        """Erase those of `ops` that are now dead, and so on upwards. Returns their neighbours."""
        touched: list[Op] = []
        while ops:
            op = ops.pop()
            if op.parent is None:
                continue
            if not is_unused(op) or self._has_own_sizes(op, op, kept_symbols):
                touched.append(op)
                continue
            ops += filter(None, map(producer, op.operands))
            erase(op)
        return touched


def _symbols(values: Iterable[SSAValue]) -> set[str]:
    return {name for value in values for size in stated_dims(value) for name in symbols(size)}


def _inside(block: Block, op: Op) -> Op:
    """`op`, or the op of `block` whose region holds it."""
    while op.parent is not block:
        op = cast("Op", op.parent_op())
    return op
