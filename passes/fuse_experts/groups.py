"""Experts that each take a run of consecutive rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Final

from xdsl.ir import SSAValue

from ...base.dims import Dim, as_symbol, symbols
from ...dialects.tensor.grouped import GroupedBiasOp, GroupedMatMulOp, GroupedOp
from ...dialects.tensor.routing import REGROUPINGS, experts_along, routed_bias, routed_product
from ...dialects.tensor.stacking import source_of_items
from ...ir.builder import Builder
from ...ir.edit import symbol_sources
from ...ir.graph import GraphOp, input_symbols
from ...ir.op import Op
from ...ir.query import dims_of, origin_of, producer, users
from ...ir.types import stated_dims
from ...rewrite.passes import Session
from ..sink_split import SinkSplit
from ..sink_split.run_time import run_time_splits
from .trial import attempt, weight_index

_ON_THE_WAY: Final = (*REGROUPINGS, "Cast", "quant.")


def fuse_groups(graph: GraphOp, session: Session, *, fixed: bool) -> int:
    """Groups whose sizes depend on data, and with `fixed` all others too."""
    sunk = any(map(_feeds_experts, graph.ops if fixed else run_time_splits(graph)))
    if sunk:
        SinkSplit().run(graph, session.settings())
    known = set(input_symbols(graph))
    ops = [
        op
        for op in graph.ops
        if isinstance(op, GroupedMatMulOp | GroupedBiasOp)
        and (fixed or any(not symbols(size) <= known for size in op.sizes))
    ]
    sources = symbol_sources(graph) if ops else {}
    return sum(attempt(op, partial(_routed, op, sources)) for op in ops) or int(sunk)


def _feeds_experts(op: Op) -> bool:
    """Whether the op takes rows apart for matmuls by different weights."""
    if op.kind not in ("Split", "Slice", "Gather") or len(stated_dims(op.operands[0])) < 2:
        return False
    if op.kind == "Gather" and dims_of(op.operands[1]) is None:
        return False
    source = op.operands[0]
    siblings = (user for user in users(source) if user.kind == op.kind)
    pieces = [piece for user in siblings for piece in user.results]
    is_rows = all(stated_dims(piece)[-1:] == stated_dims(source)[-1:] for piece in pieces)
    return is_rows and sum(map(_meets_weight, pieces)) > 1


def _meets_weight(rows: SSAValue, depth: int = 4) -> bool:
    """Whether a matmul by a weight reads the rows, perhaps squeezed, cast or rounded."""
    return any(
        weight_index(op) == 1
        or (depth and op.kind.startswith(_ON_THE_WAY) and _meets_weight(op.results[0], depth - 1))
        for op in users(rows)
    )


def _routed(op: GroupedOp, sources: Mapping[str, tuple[SSAValue, int]], b: Builder) -> SSAValue:
    x, stack = op.operands
    experts = experts_along(b, x, op.axis, _vector_of(op.sizes, sources) or b.dims(op.sizes))
    return (routed_bias if isinstance(op, GroupedBiasOp) else routed_product)(b, x, stack, experts)


def _vector_of(
    sizes: Sequence[Dim], sources: Mapping[str, tuple[SSAValue, int]]
) -> SSAValue | None:
    """The tensor whose elements were made into these symbols, as torch's `tolist` does."""
    numbers: list[SSAValue] = []
    for size in sizes:
        value, axis = sources.get(as_symbol(size) or "", (None, 0))
        fill = producer(value, "ConstantOfShape")
        shape = fill and producer(fill.operands[0], "Concat")
        if shape is None or axis != 0 or stated_dims(shape.operands[0]) != (1,):
            return None
        numbers.append(origin_of(shape.operands[0], *REGROUPINGS))
    found = source_of_items(numbers)
    return found[0] if found and len(stated_dims(found[0])) == 1 else None
