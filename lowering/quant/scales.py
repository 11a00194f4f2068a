"""Spells the ops that compute scales in plain ops, step for step as the references do."""

from __future__ import annotations

from xdsl.ir import SSAValue

from ...base.dims import ceil_div
from ...base.dtypes import DType
from ...base.quant_formats import LIMITS, Scheme
from ...dialects.quant.ops import QuantizeBlocksOp, ScaleOp
from ...ir.builder import Builder
from ...ir.edit import replace
from ...ir.graph import GraphOp, walk
from ...ir.types import dtype_of, shape_of, tensor
from .arithmetic import Arithmetic
from .rounding import F32, next_power_of_two, number


def _nonzero(b: Builder, ratio: SSAValue, dtype: DType) -> SSAValue:
    rounded = b.cast(b.cast(ratio, dtype), F32)
    return b.cast(b.op("Where", b.op("Equal", rounded, number(b, 0)), number(b, 1), rounded), dtype)


def expand_scales(graph: GraphOp, arithmetic: Arithmetic) -> None:
    for op in walk(graph.block):
        if isinstance(op, ScaleOp):
            _expand_scale(op)
        elif isinstance(op, QuantizeBlocksOp):
            _expand_blocks(op, arithmetic)


def _expand_scale(op: ScaleOp) -> None:
    b, to, dtype = Builder(op), op.to, dtype_of(op.scale)
    lowest, highest = LIMITS[to]
    high = b.cast(op.high, F32)
    if op.low is None:
        reach = highest * (LIMITS[op.scale_type][1] if op.scale_type else 1)
        replace(op, [_nonzero(b, b.op("Div", high, number(b, reach)), dtype)])
        return
    low = b.op("Min", b.cast(op.low, F32), number(b, 0))
    width = b.op("Sub", b.op("Max", high, number(b, 0)), low)
    scale = _nonzero(b, b.op("Div", width, number(b, highest - lowest)), dtype)
    offset = b.op("Sub", number(b, lowest), b.op("Div", low, b.cast(scale, F32)))
    replace(op, [scale, b.op("quant.quantize", offset, number(b, 1), to=to)])


def _expand_blocks(op: QuantizeBlocksOp, arithmetic: Arithmetic) -> None:
    b, to, scale_type = Builder(op), op.to, op.scale_type
    x, highest = b.cast(op.x, F32), number(b, LIMITS[to][1])
    amax, scheme = _block_magnitudes(b, op, x), Scheme.of(scale_type)
    if scheme is Scheme.POWER_OF_TWO:
        steps = next_power_of_two(b, b.op("Div", amax, highest))
        scales = b.cast(steps, scale_type)
        arithmetic.known[scales] = steps
    elif scheme is Scheme.TWO_LEVELS:
        upper = b.reshape(b.cast(op.operands[1], F32), ())
        ratio = b.op("Div", amax, b.op("Mul", highest, upper))
        vanishes = b.op("LessOrEqual", ratio, number(b, 2.0**-10))  # It would round to 0.
        ratio = b.op("Where", vanishes, number(b, 1), ratio)
        scales = b.op("quant.quantize", ratio, number(b, 1), to=scale_type)
        steps = b.op("quant.dequantize", scales, upper)
    else:
        scales = _nonzero(b, b.op("Div", amax, highest), scale_type)
        steps = b.cast(scales, F32)
    q = b.op("quant.quantize", x, steps, to=to, axis=op.axis, block=op.block)
    replace(op, [q, scales])


def _block_magnitudes(b: Builder, op: QuantizeBlocksOp, x: SSAValue) -> SSAValue:
    shape, block = shape_of(x), op.block
    size = None if shape is None else shape[op.axis]
    if shape is None or size is None:
        raise op.error("the size of the blocked axis is unknown; declare it in the model")
    axis, count = op.axis % len(shape), ceil_div(size, block)
    before, after = shape[:axis], shape[axis + 1 :]
    magnitudes = b.op("Abs", x)
    if missing := count * block - size:
        pads = [*[0] * (len(shape) + axis), missing, *[0] * len(after)]
        padded = tensor(F32, (*before, count * block, *after))
        [magnitudes] = b.create("Pad", [magnitudes, pads], {}, [padded]).results
    grouped = tensor(F32, (*before, count, block, *after))
    target: list[SSAValue] = []
    if None in shape:
        sizes = [
            b.op("Shape", x, end=axis),
            b.dims([count, block]),
            b.op("Shape", x, start=axis + 1),
        ]
        target = [b.concat(sizes, 0)]
    attributes = {"allowzero": 1} if target else {}
    [groups] = b.create("Reshape", [magnitudes, *target], attributes, [grouped]).results
    return b.op("ReduceMax", groups, [axis + 1], keepdims=0)
