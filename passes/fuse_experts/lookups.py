"""Unrolled loops in which each expert looks its tokens up with a NonZero.

They are first written as if every expert had found all tokens, and were masked.
"""

from __future__ import annotations

from functools import partial

from xdsl.ir import SSAValue

from ...base.dims import Dim, as_symbol, product, substitute, symbols
from ...base.dtypes import DType
from ...dialects.tensor.fold.equalities import map_sizes
from ...ir.builder import Builder
from ...ir.declined import Declined
from ...ir.factors import Factor, Role, factors_in, factors_of
from ...ir.graph import GraphOp, input_symbols
from ...ir.op import Op
from ...ir.query import known_dims, producer, users
from ...ir.traits import is_repeatable
from ...rewrite.passes import Session
from ...rewrite.rules.builtins import dim, rank
from ..analysis.rows import copy_op
from ..canonicalize import Canonicalize
from .batching import Batcher
from .numbers import uniform
from .sparse import sparse_sum
from .trial import attempt
from .turns import Turn, is_written_once, turn_of


def fuse_lookups(graph: GraphOp, session: Session) -> int:
    if sum(op.kind == "NonZero" for op in graph.ops) < 2:
        return 0
    _name_alike(graph)
    Canonicalize().run(graph, session)
    return sum(
        attempt(op, partial(_looked_up, op), session)
        for op in graph.ops
        if op.parent and turn_of(op) and not any(map(turn_of, users(op.results[0])))
    )


def _name_alike(graph: GraphOp) -> None:
    """Give one symbol to the rows that a mask selects, however often torch has counted them."""
    known, counts, same = set(input_symbols(graph)), dict[SSAValue, Dim](), dict[str, Dim]()
    for op in graph.ops:
        if op.kind == "NonZero" and (size := dim(op.results[0], 1)) is not None:
            other = counts.setdefault(op.operands[0], size)
        elif op.kind == "Gather" and op.attr("axis") == 0 and rank(op.operands[1]) == 1:
            size, other = dim(op.results[0], 0), dim(op.operands[1], 0)
        else:
            continue
        if (name := as_symbol(size)) and other is not None and name not in known | symbols(other):
            same[name] = substitute(other, same)
        known |= symbols(size)
    if same:
        map_sizes(graph, lambda size: substitute(size, same))


def _looked_up(last: Op, b: Builder) -> SSAValue:
    turns: list[Turn] = []
    op: Op | None = last
    while op is not None and (turn := turn_of(op)) is not None:
        turns.insert(0, turn)
        op = producer(turn.scatter.data)
    first, search, axis, _ = turns[0]
    grid, (tokens, *rest) = known_dims(search.operands[0]), known_dims(first.data)
    forms = {(each.scatter.adds, each.search.operands[0].type, each.axis) for each in turns}
    if len(forms) != 1 or grid[axis] != tokens:
        raise Declined("the turns differ")
    axis %= len(grid)
    if len(grid) > 1 and not (first.adds and all(map(is_written_once, turns))):
        raise Declined("a token may be written twice")
    everywhere, batcher = _Everywhere(b, grid), Batcher(b)
    masks = (b.cast(each.search.operands[0], DType.BOOL) for each in turns)
    mask = batcher.batched([b.reshape(each, [product(grid), 1]) for each in masks])
    results = [everywhere.of(each.scatter.updates, each.search) for each in turns]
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
