"""Replaces each quantized weight by constants for its codes and scales, and the quant ops."""

from __future__ import annotations

from xdsl.ir import SSAValue

from ....base.weights import Weight, views
from ....dialects.quant.build import dequantize_to
from ....ir.builder import Builder
from ....ir.core_ops import ConstantOp
from ....ir.edit import replace
from ....ir.names import name_of
from .dequantized import Dequantized, broadcast, is_quantized, merged


def set_weight(op: ConstantOp, weight: Weight) -> None:
    if is_quantized(weight):
        replace(op, [_value(Builder(op), weight, name_of(op.results[0]) or "weight")])
    else:
        op.weight = weight


def _value(b: Builder, weight: Weight, name: str) -> SSAValue:
    """A view that cuts blocks, or joins unlike weights, becomes an op on the float values."""
    if not is_quantized(weight):
        return b.constant(weight, name=name)
    if (whole := merged(weight)) is not None:
        return _dequantize(b, whole, name)
    if isinstance(weight, views.Concat):
        parts = [_value(b, part, f"{name}.{index}") for index, part in enumerate(weight.sources)]
        return b.concat(parts, weight.axis)
    assert isinstance(weight, views.View)
    source = _value(b, weight.source, name)
    if isinstance(weight, views.Transpose):
        return b.transpose(source, weight.perm)
    if isinstance(weight, views.Take):
        return b.concat(
            [b.slice(source, weight.axis, *ends) for ends in weight.ranges], weight.axis
        )
    return b.cast(b.reshape(source, weight.shape), weight.dtype)


def _dequantize(b: Builder, weight: Dequantized, name: str) -> SSAValue:
    shape, axis, block = weight.static_shape, weight.axis, weight.block

    def in_blocks(part: Weight, suffix: str) -> SSAValue:
        others = [each for each in range(len(shape)) if each != axis]
        return b.constant(broadcast(part, shape, others), name=f"{name}_{suffix}")

    def plain(part: Weight, suffix: str) -> SSAValue:
        """A matrix's parameters are a scalar or a vector, as ONNX wants them."""
        dims = part.shape if len(shape) > 2 else tuple(n for n in part.shape if n != 1)
        return b.constant(views.reshaped(part, dims), name=f"{name}_{suffix}")

    def varying_axis(part: Weight) -> int | None:
        return 1 - axis if len(shape) == 2 and part.shape[1 - axis] != 1 else None

    parameter = in_blocks if block else plain
    q = b.constant(weight.codes, name=f"{name}_quantized")
    scales = parameter(weight.scales, "scale")
    zeros = [] if weight.zeros is None else [parameter(weight.zeros, "zero_point")]
    if weight.upper is not None:
        upper = plain(weight.upper, "tensor_scale")
        scales = b.op("quant.dequantize", scales, upper, axis=varying_axis(weight.upper))
    if weight.groups is not None:
        groups = b.constant(weight.groups, name=f"{name}_groups")
        attributes = {"to": weight.to, "axis": axis, "block": block}
        return b.op("quant.dequantize_groups", q, scales, groups, *zeros, **attributes)
    along = axis if block else varying_axis(weight.scales)
    return dequantize_to(b, weight.to, q, scales, *zeros, axis=along, block=block)
