"""Masks that keep each token's scores from its k-th best upwards. In a tie that is more than k."""

from __future__ import annotations

from itertools import count
from typing import Final

from xdsl.ir import SSAValue

from ...base.dims import symbol
from ...base.dtypes import DType
from ...dialects.tensor.routing import REGROUPINGS
from ...ir.builder import Builder
from ...ir.edit import symbol_sources
from ...ir.graph import graph_of
from ...ir.op import Op
from ...ir.query import known_dims, origin_of, producer
from ...ir.types import dtype_of, stated_dims, tensor

_COMPARISONS: Final = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")


def scores_compared(op: Op) -> int | None:
    """Which operand has the scores, if the op compares them with one of the best of their row."""
    for index in (0, 1) if op.kind in _COMPARISONS else ():
        scores, bound = op.operands[index], op.operands[1 - index]
        best = producer(origin_of(bound, *REGROUPINGS, "Gather", "ReduceMin", "Slice", "Split"))
        if best and best.kind in ("TopK", "ReduceMax") and best.operands[0] is scores:
            is_rowwise = len(stated_dims(scores)) > 1 and stated_dims(bound)[-1:] == (1,)
            return index if is_rowwise and dtype_of(scores).is_float else None
    return None


def marks_the_best(op: Op) -> bool:
    """Whether such a comparison is true for the best scores, and not for the others."""
    return op.kind == "Equal" or op.kind.startswith("Greater") == (scores_compared(op) == 0)


def marked_experts(b: Builder, mask: SSAValue) -> SSAValue:
    """For each row of the mask, distinct positions that include all its true ones.

    There are as many as the fullest row needs, which is known only at run time.
    """
    marks = b.cast(mask, DType.I32)
    most = b.op("ReduceMax", b.op("ReduceSum", marks, [1], keepdims=0), [0])
    slots = b.op("Max", b.cast(most, DType.I64), b.dims(1))
    graph = graph_of(b.where) if isinstance(b.where, Op) else None
    taken = symbol_sources(graph) if graph else {}
    shape = known_dims(mask)[0], symbol(next(f"?{n}" for n in count() if f"?{n}" not in taken))
    types = [tensor(dtype, shape) for dtype in (DType.F32, DType.I64)]
    return b.create("TopK", [b.cast(mask, DType.F32), slots], {"axis": 1}, types).results[1]
