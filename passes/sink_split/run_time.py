"""Splits whose sizes depend on data, as those of experts' rows do."""

from __future__ import annotations

from functools import cache

from ...base.dims import Dim, as_symbol, substitute, symbols
from ...dialects.tensor.fold.equalities import map_sizes
from ...ir.graph import GraphOp, input_symbols
from ...ir.op import Op
from ...ir.types import stated_dims


def _lengths(split: Op) -> list[Dim | None]:
    """Of the operand and of each piece, along the axis."""
    shapes = map(stated_dims, (split.operands[0], *split.results))
    return [shape[int(split.attr("axis"))] if shape else None for shape in shapes]


def run_time_splits(graph: GraphOp) -> list[Op]:
    """The Splits whose sizes follow neither from the types of the inputs nor from constants."""
    known = set(input_symbols(graph))

    def depends_on_data(op: Op) -> bool:
        return any(size is None or not symbols(size) <= known for size in _lengths(op)[1:])

    return [op for op in graph.ops if op.kind == "Split" and depends_on_data(op)]


def restore_totals(graph: GraphOp) -> None:
    """Wherever a size is the sum of such a Split's pieces, make it that of what was split.

    Otherwise the Split would have to stay, just to give its pieces' sizes their values.
    """
    known, totals = set(input_symbols(graph)), dict[str, tuple[frozenset[str], Dim]]()
    for op in run_time_splits(graph):
        whole, *parts = _lengths(op)
        sizes = [size for size in parts if size is not None]
        names = frozenset[str]().union(*map(symbols, sizes)) - known
        last = as_symbol(sizes[-1]) if len(sizes) == len(parts) > 1 else None
        if whole is not None and last and last in names and names.isdisjoint(symbols(whole)):
            totals[last] = names, whole - sum(sizes[:-1])

    @cache
    def restored(size: Dim) -> Dim:
        for last in symbols(size) & totals.keys():
            names, value = totals[last]
            if names.isdisjoint(symbols(simpler := substitute(size, {last: value}))):
                size = simpler
        return size

    if totals:
        map_sizes(graph, restored)
