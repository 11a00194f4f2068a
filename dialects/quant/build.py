"""Emits the usual combinations of quant ops."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from xdsl.ir import SSAValue

from ...base.dtypes import DType
from ...base.quant_formats import Format, Scheme
from ...ir.builder import Builder
from ...ir.types import dtype_of


def _reduce(b: Builder, kind: str, x: SSAValue, axes: Sequence[int] | None) -> SSAValue:
    return b.op(kind, x, keepdims=0) if axes is None else b.op(kind, x, axes, keepdims=1)


def largest_magnitude(b: Builder, x: SSAValue, axes: Sequence[int] | None = None) -> SSAValue:
    """A scalar, or with `axes` a tensor that keeps them with size 1."""
    return _reduce(b, "ReduceMax", b.op("Abs", x), axes)


def dynamic_quantize(
    b: Builder, x: SSAValue, to: DType, axes: Sequence[int] | None = None, *, symmetric: bool = True
) -> tuple[SSAValue, ...]:
    """`(q, scale)`, or `(q, scale, zero)`, with scales taken over `axes` or the whole tensor."""
    if symmetric:
        statistics = [largest_magnitude(b, x, axes)]
    else:
        statistics = [_reduce(b, kind, x, axes) for kind in ("ReduceMax", "ReduceMin")]
    parameters = b.create("quant.scale", statistics, {"to": to}, len(statistics)).results
    return b.op("quant.quantize", x, *parameters, to=to), *parameters


def dequantize_to(
    b: Builder, to: DType, q: SSAValue, *parameters: SSAValue, **grouping: int | None
) -> SSAValue:
    """A dequantize that states its result type only where the scale does not imply it."""
    stated = None if dtype_of(parameters[0]) is to else to
    return b.op("quant.dequantize", q, *parameters, to=stated, **grouping)


def round_blocks(
    b: Builder, x: SSAValue, form: Format, axis: int, tensor_scale: SSAValue | None = None
) -> SSAValue:
    """`x` quantized in blocks with dynamic scales, and dequantized again.

    A format with two levels takes its upper scale from the whole of `x` unless one is given.
    """
    if form.scheme is Scheme.TWO_LEVELS and tensor_scale is None:
        amax = b.cast(largest_magnitude(b, x), DType.F32)
        tensor_scale = b.op("quant.scale", amax, to=form.element, scale_type=form.scale_type)
    grouping = {"axis": axis, "block": form.block}
    attributes = {"to": form.element, **grouping, "scale_type": form.scale_type or dtype_of(x)}
    q, scales = b.create("quant.quantize_blocks", [x, tensor_scale], attributes, 2).results
    if tensor_scale is not None:
        scales = b.op("quant.dequantize", scales, tensor_scale)
    return dequantize_to(b, dtype_of(x), q, scales, **grouping)


def from_bits(b: Builder, bits: SSAValue, dtype: DType) -> SSAValue:
    """The numbers that bit patterns stand for."""
    table = np.arange(1 << dtype.bits, dtype=np.uint8).view(dtype.numpy).astype(np.float32)
    return b.op("Gather", b.constant(table), b.cast(bits, DType.I32))
