"""Lowers the quant dialect to ops that onnxruntime's CPU provider runs."""

from __future__ import annotations

from pathlib import Path
from typing import Final

from xdsl.ir import SSAValue

from ...base.dims import ceil_div
from ...base.quant_formats import SIGNED, UNSIGNED
from ...base.weights import Weight, views
from ...base.weights.packing import PackRows, recentre
from ...dialects.quant.ops import ScalingOp
from ...ir.builder import Builder
from ...ir.graph import GraphOp, ops_of
from ...ir.names import name_of
from ...ir.query import known_weight, weight_of
from ...ir.types import dtype_of
from ...rewrite.passes import Session
from ...rewrite.rules import RuleSet
from .arithmetic import Arithmetic
from .groups import lower_groups
from .standard import compute_unsupported, expand_scales, spell_standard
from .support import ONNXRUNTIME

RULES: Final = RuleSet(Path(__file__).with_name("onnxruntime.rules"))


def lower(graph: GraphOp, session: Session) -> None:
    lower_groups(graph, Arithmetic(ONNXRUNTIME), session)
    RULES.apply(graph, session.rules)
    arithmetic = Arithmetic(ONNXRUNTIME)
    expand_scales(graph, arithmetic)
    compute_unsupported(graph, arithmetic)
    for op in ops_of(graph, ScalingOp):
        spell_standard(op)


@RULES.function
def bits(q: SSAValue) -> int:
    return dtype_of(q).bits


@RULES.function
def fits_nbits(q: SSAValue, scales: SSAValue, zeros: SSAValue | None) -> bool:
    # Without a zero point MatMulNBits subtracts half the range, which makes its data signed.
    if zeros is None:
        return dtype_of(q) in UNSIGNED
    if dtype_of(zeros).is_float:
        fits = dtype_of(q) in SIGNED and dtype_of(zeros) is dtype_of(scales)
    else:
        fits = dtype_of(q) in (*SIGNED, *UNSIGNED)
    return fits and weight_of(zeros) is not None


def _columns(value: SSAValue) -> Weight:
    """A constant `[K, N]` as `[N, K]`, with integers unsigned."""
    weight = known_weight(value)
    return views.transposed(recentre(weight) if weight.dtype in UNSIGNED else weight, (1, 0))


@RULES.builder
def packed_blocks(b: Builder, q: SSAValue, block: int) -> SSAValue:
    data = _columns(q)
    (columns, inner), blob = data.shape, block * bits(q) // 8
    shape = (columns, ceil_div(inner, block), blob)
    return b.constant(views.Reshape(PackRows(data, blob), shape), name=name_of(q))


@RULES.builder
def by_column(b: Builder, parameter: SSAValue | None) -> SSAValue | None:
    if parameter is None:
        return None
    weight = _columns(parameter)
    stored = weight if weight.dtype.is_float else PackRows(weight, 1)
    return b.constant(stored, name=name_of(parameter))
