"""Rounds the activations of quantized matmuls, with dynamic scales or calibrated ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Final

from xdsl.ir import SSAValue

from ...base import quant_reference as reference
from ...base.dtypes import Array, DType
from ...base.quant_formats import Format, Scheme
from ...dialects.quant.build import dynamic_quantize, round_blocks
from ...ir.builder import Builder
from ...ir.names import name_of
from ...ir.op import Op
from ...ir.types import dtype_of
from ..analysis.weight_uses import WeightUse

_MX_LIMITS: Final = {DType.F8E4M3FN: 61440.0, DType.F4E2M1: 49152.0}
"""The last value of each MX format that f16 holds. The next is 65536, which is infinite there."""


def quantize_activations(
    uses: Sequence[WeightUse], form: Format, ranges: Mapping[Op, Array], per_token: bool
) -> int:
    """Matmuls that share an activation share its rounded form. Returns how many were rounded.

    `ranges` has the largest magnitude for each matmul whose input gets a fixed scale.
    """
    rounded: dict[tuple[SSAValue, int], SSAValue] = {}
    wanted = [(use, use.activation) for use in uses]
    for use, x in wanted:
        key = (x, use.activation_axis)
        if key not in rounded:
            rounded[key] = _round(x, use.activation_axis, form, ranges.get(use.matmul), per_token)
        use.matmul.set_input(use.activation_index, rounded[key])
    return len(rounded)


def _round(x: SSAValue, axis: int, form: Format, amax: Array | None, per_token: bool) -> SSAValue:
    b, name = Builder.after(x), f"{name_of(x) or 'activation'}_scale"
    if form.scheme is Scheme.POWER_OF_TWO and dtype_of(x) is DType.F16:
        limit = _MX_LIMITS[form.element]
        x = b.op("Clip", x, b.like(-limit, x), b.like(limit, x))
    if form.block:
        fixed = None if amax is None else reference.tensor_scale(amax, form.element)
        return round_blocks(
            b, x, form, axis, None if fixed is None else b.constant(fixed, name=name)
        )
    if amax is None:
        q, scale = dynamic_quantize(b, x, form.element, [axis] if per_token else None)
    else:
        scale = b.constant(reference.symmetric_scale(amax, form.element, dtype_of(x)), name=name)
        q = b.op("quant.quantize", x, scale, to=form.element)
    return b.op("quant.dequantize", q, scale)
