"""Applies rules until none fires, and carries out each rewrite."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Final, cast

from xdsl.ir import Block, SSAValue

from ...base.dims import symbols
from ...base.errors import BAD_DATA, Diagnostic, MeshwrightError
from ...ir.builder import Builder
from ...ir.declined import Declined
from ...ir.edit import erase, is_unused, symbol_sources, used_symbols
from ...ir.graph import GraphOp, walk
from ...ir.names import name_of, set_name
from ...ir.op import Op
from ...ir.query import producer, users
from ...ir.traits import Ordered
from ...ir.types import stated_dims, type_of, value_type
from ...ir.validation import conflict, verify_op
from .attempt import Attempt, describe
from .evaluate import Bindings
from .log import Miss, RuleLog
from .patterns import Patterns
from .replacement import Replacement
from .search import Search
from .syntax import RuleText

_FIRINGS_PER_OP: Final = 10
_SPARE_FIRINGS: Final = 500


class CompiledRule:
    def __init__(self, patterns: Patterns, text: RuleText) -> None:
        self.text, self.name = text, text.name
        self.search = Search(patterns, text)
        self.replacement = Replacement(patterns.scope, text, self.search)


class Driver:
    """A worklist of ops. Earlier rules have priority at each op."""

    def __init__(self, rules: Sequence[CompiledRule], graph: GraphOp, log: RuleLog) -> None:
        self.rules = [rule for rule in rules if rule.name not in log.disabled]
        self.graph, self.log = graph, log
        self.by_kind: dict[str, list[CompiledRule]] = {}
        self.editor = Editor(graph)
        self.limit = _SPARE_FIRINGS + _FIRINGS_PER_OP * len(self.editor.position)
        self.history: list[CompiledRule] = []
        for rule in self.rules:
            if rule.name in log.explained:
                log.misses.setdefault(rule.name, {})

    def run(self) -> int:
        # A rewrite queues its neighbours. A pattern can reach further, so sweep until none fires.
        before = -1
        while before < len(self.history):
            before = len(self.history)
            queue = deque(op for op in walk(self.graph.block) if self._rules_for(op))
            queued = set(queue)
            while queue:
                op = queue.popleft()
                queued.remove(op)
                if op.parent is not None and not is_unused(op):
                    touched = dict.fromkeys(self._visit(op))
                    news = [each for each in touched if each not in queued]
                    queue.extendleft(reversed(news))
                    queued.update(news)
        return len(self.history)

    def _rules_for(self, op: Op) -> list[CompiledRule]:
        kind = op.kind
        if kind not in self.by_kind:
            self.by_kind[kind] = [
                rule
                for rule in self.rules
                if (rule.search.kinds is None and op.results) or kind in (rule.search.kinds or ())
            ]
        return self.by_kind[kind]

    def _visit(self, op: Op) -> Sequence[Op]:
        if self.log.counter is not None and self.log.counter.is_spent:
            return ()
        self.log.declined.pop(op, None)
        for rule in self._rules_for(op):
            attempt = Attempt(op, rule.name in self.log.explained)
            for bindings in rule.search(attempt):
                if (touched := self._rewrite(rule, bindings, attempt)) is not None:
                    self._count(rule, op)
                    return touched
            if attempt.explains:
                place = attempt.place or rule.text.place
                reason = attempt.reason or "the ops do not match"
                self.log.misses[rule.name][op] = Miss(attempt.progress, op.place, place, reason)
        return ()

    def _rewrite(self, rule: CompiledRule, bindings: Bindings, attempt: Attempt) -> list[Op] | None:
        root = attempt.root
        previous = cast("Op | None", root.prev_op)
        try:
            changes = rule.replacement(bindings, Builder(root))
            new = _between(previous, root)
            for op in new:
                verify_op(op)
            return self.editor.commit(root, new, changes)
        except (MeshwrightError, *BAD_DATA) as error:
            for op in reversed(_between(previous, root)):
                erase(op)
            if isinstance(error, Declined):
                attempt.refuse(rule.text, str(error))
                self.log.declined[root] = str(error)
                return None
            if not isinstance(error, MeshwrightError):
                raise rule.text.error(f"{rule.name} cannot be computed: {error}") from error
            if error.place.file == rule.text.place.file and error.place.node is None:
                raise
            reason = f"it would build an invalid op ({error.message})"
            attempt.refuse(rule.text, reason)
            message = f"{rule.name} did not fire at {root.label}: {reason}"
            self.log.faults.setdefault(rule.name, Diagnostic("warning", message, rule.text.place))
            return None

    def _count(self, rule: CompiledRule, root: Op) -> None:
        self.log.fired[rule.name] += 1
        self.log.misses.get(rule.name, {}).pop(root, None)
        self.history.append(rule)
        if self.log.counter is not None:
            written = f"{rule.text.place.file}:{rule.text.place.line}"
            self.log.counter.applied.append(f"rule {rule.name} ({written}) at {root.label}")
        if len(self.history) > self.limit:
            recent = [each for each, _ in Counter(self.history[-100:]).most_common()]
            others = ", ".join(other.name for other in recent[1:])
            raise recent[0].text.error(
                f"rule {recent[0].name} never stops firing{' in turn with ' * bool(others)}{others}"
                "; add a condition that its own result fails, or use --disable-rule"
            )


def _between(previous: Op | None, root: Op) -> list[Op]:
    """The ops that were inserted before `root`."""
    ops: list[Op] = []
    op = root.prev_op
    while op is not previous and op is not None:
        ops.append(cast("Op", op))
        op = op.prev_op
    return ops[::-1]


class Editor:
    """Carries out a rewrite so that definitions stay before their uses, or refuses it.

    It knows the order of a graph's ops, so that a rewrite costs only what it touches.
    """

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
