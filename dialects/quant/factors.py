"""Rows for the quant dialect. They let sharding and split sinking cut between blocks only."""

from __future__ import annotations

from ...base import dims
from ...base.dims import Dim, Shape
from ...base.dtypes import DType
from ...ir.factors import (
    Axis,
    Factor,
    FactorMap,
    Layout,
    Role,
    Sum,
    aligned,
    axis_of,
    broadcast_shapes,
    factors_for,
    factors_of,
    fresh,
    ranked,
    size_of,
)
from ...ir.inference import HasResultTypes
from ...ir.op import Op
from ...ir.types import ValueType, dtype_of, shape_of, tensor
from ..tensor.factors.elementwise import elementwise


def _blocked(size: Dim | None, block: int) -> tuple[Axis, Axis]:
    """The layouts of a blocked dim and of its scales."""
    if block < 1 or size is None:
        return Factor(size, Role.WHOLE), Factor(None, Role.WHOLE)
    count = dims.exact_div(size, block)
    if count is not None:
        blocks = Factor(count)
        return (blocks, Factor(block, Role.WHOLE)), blocks
    if not isinstance(size, int) or size < block:
        return Factor(size, Role.WHOLE), Factor(dims.ceil_div(size, block), Role.WHOLE)
    blocks, last = Factor(size // block), Factor(1)
    tail = (last, Factor(size % block, Role.WHOLE))
    full = (blocks, Factor(block, Role.WHOLE))
    return Sum((full, tail), sparse=True), Sum((blocks, last), sparse=True)


def _layouts(op: Op) -> tuple[list[Axis], list[Axis]]:
    """The layout of the data, and of scales that are as fine as `axis` and `block` say."""
    shape = ranked(op.operands[0])
    data: list[Axis] = [*fresh(shape)]
    if op.attr("axis") is None:
        return data, data
    axis = axis_of(op, op.attr("axis"), len(shape))
    if op.attr("block") is None:
        return data, [data[axis]]
    scales = list(data)
    data[axis], scales[axis] = _blocked(shape[axis], op.attr("block"))
    return data, scales


def _fit(op: Op, shape: Shape, scales: Layout) -> Layout:
    """The layout of a scale or zero point."""
    wanted = tuple(map(size_of, scales))
    if op.attr("block") is None and shape in ((), (1,)) and shape != wanted:
        return [()] * len(shape)
    if op.attr("axis") is None:
        full = broadcast_shapes(op, [wanted, shape])
        fits = len(full) == len(wanted) and not any(map(dims.differ, full, wanted))
    else:
        fits = len(shape) == len(wanted) and not any(map(dims.differ, shape, wanted))
    if not fits:
        message = f"{op.operands[0].type} needs scales of shape {list(wanted)}, not {list(shape)}"
        raise op.error(message)
    return aligned(shape, scales) if op.attr("axis") is None else scales


def _result_dtype(op: Op) -> DType:
    if isinstance(to := op.attr("to"), DType):
        return to
    scale = dtype_of(op.operands[1])
    return DType.F32 if scale in (DType.F8E8M0, DType.F8E4M3FN) else scale


@factors_for("quant.quantize", "quant.dequantize")
def _apply_scales(op: Op) -> FactorMap:
    data, scales = _layouts(op)
    parameters = [_fit(op, ranked(value), scales) for value in op.operands[1:]]
    return FactorMap([data, *parameters], [data], [_result_dtype(op)])


@HasResultTypes.on("quant.quantize", "quant.dequantize")
def _same_shape(op: Op) -> list[ValueType]:
    factors_of(op)  # Raises if the scales do not fit.
    return [tensor(_result_dtype(op), shape_of(op.operands[0]))]


@factors_for("quant.dequantize_groups")
def _scattered_groups(op: Op) -> FactorMap:
    """Any part of the axis may have elements of every group, so it needs all their scales."""
    shape, scale, groups, *zero = map(ranked, op.operands)
    data, axis = fresh(shape), axis_of(op, op.attr("axis"), len(shape))
    scales: list[Axis] = [*data]
    scales[axis] = Factor(scale[axis] if len(scale) == len(shape) else None, Role.WHOLE)
    if len(groups) != len(shape) or dims.differ(groups[axis], shape[axis]):
        raise op.error(f"needs a group for each position along axis {axis}, and {len(shape)} axes")
    broadcast_shapes(op, [shape, groups])
    scale_layout, *zero_layout = (_fit(op, each, scales) for each in (scale, *zero))
    operands = [data, scale_layout, aligned(groups, data), *zero_layout]
    return FactorMap(operands, [data], [op.attr("to")])


@factors_for("quant.scale")
def _scale(op: Op) -> FactorMap:
    factors = elementwise(op)
    factors.results = [factors.results[0]] * len(op.results)
    factors.dtypes = [dtype_of(op.operands[0]), op.attr("to")]
    return factors


@factors_for("quant.quantize_blocks")
def _quantize_blocks(op: Op) -> FactorMap:
    data, scales = _layouts(op)
    upper = [ranked(value) for value in op.operands[1:]]
    if any(dims.differ(dims.product(shape), 1) for shape in upper):
        raise op.error("the tensor scale must be one number")
    scalars: list[Layout] = [[()] * len(shape) for shape in upper]
    return FactorMap([data, *scalars], [data, scales], [op.attr("to"), op.attr("scale_type")])
