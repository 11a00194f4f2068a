"""Loops over the experts, as exporters unroll them.

Either each expert runs on all tokens and is masked, or it looks its tokens up with a NonZero. The
second is first written as the first.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import partial, reduce

from xdsl.ir import SSAValue

from ...base.dims import Dim, as_symbol, product, substitute, symbols
from ...base.dtypes import DType
from ...dialects.tensor.factors.indexing import slice_spans
from ...dialects.tensor.routing import REGROUPINGS
from ...ir.builder import Builder
from ...ir.declined import Declined
from ...ir.factors import Factor, Role, factors_in, factors_of
from ...ir.graph import GraphOp
from ...ir.op import Op
from ...ir.query import dims_of, ints_of, known_dims, origin_of, producer, users
from ...ir.traits import is_repeatable
from ...ir.types import stated_dims
from ...rewrite.passes import Session
from ..analysis.rows import copy_op
from .batching import Batcher, are_experts
from .numbers import uniform
from .scatters import Scatter, plain_rows, scatter_of
from .sparse import sparse_sum
from .trial import attempt


def fuse_loops(graph: GraphOp, session: Session) -> int:
    count = 0
    for op in graph.ops:
        if op.parent is None:
            continue
        if op.kind in ("Add", "Sum") and not _is_inner_sum(op.results[0]):
            terms = _terms(op)
            if (experts := _largest_family(terms)) is not None:
                count += attempt(op, partial(_masked, terms, experts), session)
        elif _turn_of(op) and not any(map(_turn_of, users(op.results[0]))):
            count += attempt(op, partial(_looked_up, op), session)
    return count


def _is_inner_sum(value: SSAValue) -> bool:
    is_term = value.has_one_use() and users(value)[0].kind in ("Add", "Sum")
    return is_term and producer(value, "Add", "Sum") is not None


def _terms(root: Op) -> list[SSAValue]:
    """The leaves of a tree of additions. An expert's own sum with its bias is not masked yet."""
    terms, todo = list[SSAValue](), list(root.operands)[::-1]
    while todo:
        if _is_inner_sum(value := todo.pop()):
            todo += list(value.owner.operands)[::-1] if isinstance(value.owner, Op) else []
        else:
            terms.append(value)
    return terms


def _largest_family(terms: Sequence[SSAValue]) -> list[SSAValue] | None:
    families: dict[SSAValue, list[SSAValue]] = defaultdict(list)
    for term in terms:
        families[next((first for first in families if are_experts([first, term])), term)].append(
            term
        )
    largest = max(families.values(), key=len)
    return largest if len(largest) > 1 and len(set(terms)) == len(terms) else None


def _masked(terms: list[SSAValue], experts: list[SSAValue], b: Builder) -> SSAValue:
    batcher, shape = Batcher(b), known_dims(experts[0])
    total = b.reshape(sparse_sum(batcher, batcher.batched(experts), 0), shape)
    others = [term for term in terms if term not in experts]
    others = [term for term in others if uniform(term) != 0 or stated_dims(term) not in ((), shape)]
    return reduce(partial(b.op, "Add"), others, total)


def _coordinate(indices: SSAValue) -> tuple[Op, int] | None:
    """The NonZero whose positions along one axis of its mask `indices` are, and that axis."""
    moves = (*REGROUPINGS, "Cast", "Transpose")
    op = producer(origin_of(indices, *moves))
    if op is not None and op.kind == "NonZero":
        return (op, 0) if len(stated_dims(op.operands[0])) == 1 else None
    if op is None or op.kind not in ("Gather", "Slice", "Split"):
        return None
    search = producer(origin_of(op.operands[0], "Transpose"), "NonZero")
    shape = stated_dims(op.operands[0])
    if search is None or None in shape or len(shape) != 2:
        return None
    axis = int(not isinstance(shape[0], int))
    if op.kind == "Slice":
        spans = slice_spans(op) or {}
        is_item = list(spans) == [axis] and spans[axis].length == 1
        found = (spans[axis].start,) if is_item else None
    elif op.attr("axis") % 2 != axis:
        return None
    elif op.kind == "Split":
        is_item = all(stated_dims(piece)[axis] == 1 for piece in op.results)
        found = (op.results.index(origin_of(indices, *moves)),) if is_item else None
    else:
        found = ints_of(op.operands[1])
    return (search, found[0]) if found and len(found) == 1 and isinstance(found[0], int) else None


def _turn_of(op: Op) -> tuple[Scatter, Op, int] | None:
    """One expert's results going back to its tokens, with what `_coordinate` says of those."""
    if (scatter := scatter_of(op)) is None:
        return None
    rows = scatter.rows
    wrap = producer(rows, "Mod")
    if wrap is not None and dims_of(wrap.operands[1]) == stated_dims(scatter.data)[:1]:
        rows = wrap.operands[0]
    if (found := _coordinate(rows)) is None:
        return None
    total = producer(scatter.updates, "Add")
    for old, new in (total.operands, total.operands[::-1]) if total and not scatter.adds else ():
        read = producer(old, "Gather", "GatherND")  # As in `y[rows] += results`.
        if read is None or read.operands[0] is not scatter.data or read.attr("axis"):
            continue
        if _coordinate(plain_rows(read.operands[1])) == found:
            return _Increment(scatter.data, rows, new, True), *found
    return scatter, *found


class _Increment(Scatter):
    """Unlike a scatter that adds, it keeps one result only of a row that is named twice."""


def _looked_up(last: Op, b: Builder) -> SSAValue:
    turns: list[tuple[Scatter, Op, int]] = []
    op: Op | None = last
    while op is not None and (turn := _turn_of(op)) is not None:
        turns.insert(0, turn)
        op = producer(turn[0].data)
    first, search, axis = turns[0]
    grid, (tokens, *rest) = known_dims(search.operands[0]), known_dims(first.data)
    forms = {(type(each), each.adds, op.operands[0].type, at) for each, op, at in turns}
    if len(forms) != 1 or grid[axis] != tokens:
        raise Declined("the turns differ")
    axis %= len(grid)
    if len(grid) > 1 and (not first.adds or (type(first) is _Increment and not _once(turns))):
        raise Declined("a token may be written twice")
    everywhere, batcher = _Everywhere(b, grid), Batcher(b)
    masks = [
        b.reshape(b.cast(op.operands[0], DType.BOOL), [product(grid), 1]) for _, op, _ in turns
    ]
    results = [everywhere.of(scatter.updates, op) for scatter, op, _ in turns]
    mask = batcher.batched(masks)
    y = b.reshape(batcher.batched(results), [len(turns), product(grid), product(rest)])
    y = sparse_sum(batcher, b.op("Where", mask, y, b.like(0, y)), 0, single=not first.adds)
    others = [each for each in range(len(grid)) if each != axis]
    y = b.reshape(y, [*grid, *rest])
    y = b.op("ReduceSum", y, others, keepdims=0) if others else y
    if first.adds or uniform(first.data) == 0:
        return first.added_to_data(b, y)
    hits = b.op("ReduceSum", b.cast(mask, DType.I64), [0], keepdims=0)
    is_written = b.reshape(b.cast(hits, DType.BOOL), [tokens, *[1] * len(rest)])
    return b.op("Where", is_written, y, first.data)


def _once(turns: Sequence[tuple[Scatter, Op, int]]) -> bool:
    """Whether each expert's mask compares a TopK's indices with one number, token by token."""
    for _, search, axis in turns:
        test = producer(origin_of(search.operands[0], "Cast"), "Equal")
        if test is None or uniform(test.operands[1]) is None:
            return False
        best = producer(test.operands[0], "TopK")
        if best is None or test.operands[0] is not best.results[1]:
            return False
        if len(stated_dims(test.operands[0])) != 2 or best.attr("axis") % 2 == axis % 2:
            return False
    return True


class _Everywhere:
    """Builds values again as if a NonZero had found every position of its mask."""

    def __init__(self, b: Builder, grid: tuple[Dim, ...]) -> None:
        self.b, self.count = b, product(grid) or 0
        lines = (
            b.reshape(b.range(0, size), [size if i == axis else 1 for i in range(len(grid))])
            for axis, size in enumerate(grid)
        )
        self.positions = b.concat([b.reshape(b.expand(v, grid), [1, self.count]) for v in lines], 0)
        self.made: dict[SSAValue, SSAValue] = {}

    def of(self, value: SSAValue, search: Op) -> SSAValue:
        if value is search.results[0]:
            return self.positions
        found = known_dims(search.results[0])[1]
        if value in self.made or (name := as_symbol(found)) is None:
            return self.made.get(value, value)
        if (op := producer(value)) is None or not _varies(value, name):
            if _varies(value, name):
                raise Declined("has rows from elsewhere")
            return value
        _check_rowwise(op, found)
        inputs = [each and self.of(each, search) for each in op.inputs]
        shapes = [
            tuple(substitute(size, {name: self.count}) for size in known_dims(result))
            for result in op.results
        ]
        self.made.update(zip(op.results, copy_op(self.b, op, inputs, shapes), strict=True))
        return self.made[value]


def _varies(value: SSAValue, name: str) -> bool:
    return any(name in symbols(size) for size in known_dims(value))


def _check_rowwise(op: Op, found: Dim) -> None:
    """The op must treat the positions that were found each by itself."""
    factors = factors_of(op) if is_repeatable(op) else None
    if factors is None:
        raise Declined("has no factors", op)
    rows: set[Factor] = set()
    for layouts, values in ((factors.operands, op.inputs), (factors.results, op.results)):
        for index, value in enumerate(values):
            if value is not None and _varies(value, str(as_symbol(found))):
                layout = layouts[index] if index < len(layouts) else None
                own = {f for axis in layout or () for f in factors_in(axis) if f.size == found}
                rows |= own or {Factor(found, Role.WHOLE)}
    if len(rows) != 1 or rows.pop().role is not Role.PARALLEL:
        raise Declined("mixes an expert's rows", op)
