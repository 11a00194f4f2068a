"""What both targets do: spell out scales, keep the ops that they run, and compute the others."""

from __future__ import annotations

from xdsl.ir import SSAValue

from ...base.dims import ceil_div
from ...base.dtypes import DType
from ...base.quant_formats import LIMITS, Scheme
from ...base.quant_reference import F16_LARGEST, F16_NORMAL, F16_STEP, headroom
from ...dialects.quant.ops import DequantizeOp, QuantizeBlocksOp, QuantizeOp, ScaleOp, ScalingOp
from ...ir.builder import Builder
from ...ir.edit import remove_dead, replace
from ...ir.graph import GraphOp, ReturnOp, ops_of, walk
from ...ir.lookup import op_class
from ...ir.query import producer, users
from ...ir.types import dtype_of, shape_of, tensor, type_of
from .arithmetic import F32, Arithmetic, next_power_of_two, number, to_bits


def compute_unsupported(graph: GraphOp, arithmetic: Arithmetic) -> None:
    """Afterwards every quantize and dequantize is one that the target has, with a float scale."""
    support = arithmetic.support
    for op in ops_of(graph, DequantizeOp):
        # No op of onnxruntime reads f4e2m1 from an input, so ONNX's own op is all that can be had.
        is_fed = dtype_of(op.q) is DType.F4E2M1 and producer(op.q) is None
        if not support.runs(op) and (support.strict or not is_fed):
            replace(op, [arithmetic.dequantize(op)])
    for op in ops_of(graph, op_class("BitCast")):
        x = op.operands[0]
        if dtype_of(x) in (DType.F8E4M3FN, DType.F8E8M0) and op.attr("to") is DType.U8:
            replace(op, [to_bits(Builder(op), arithmetic.codes(x), dtype_of(x))])
    arithmetic.forget_unused(graph)
    for op in reversed(ops_of(graph, QuantizeOp)):  # One may give another its zero point.
        if not support.runs(op):
            _encode(op, arithmetic)
    for op in ops_of(graph, ScalingOp):
        _match_types(op, arithmetic)
    remove_dead(graph)


def _encode(op: QuantizeOp, arithmetic: Arithmetic) -> None:
    """Store the codes of a quantize whose result something other than a dequantize reads."""
    q, to, support = op.q, op.to, arithmetic.support
    is_output = all(isinstance(user, ReturnOp) for user in users(q))
    if to not in support.elements and not support.strict:
        return  # ONNX has the op, and no other spelling would give onnxruntime this type.
    if to not in support.elements and not (to is DType.U8 and is_output):
        reader = next((user for user in users(q) if not isinstance(user, DequantizeOp)), op)
        raise reader.error(
            f"{support.name} has no {to} tensors, and this op needs one; quantize the model with "
            "QuantizeLinear and DequantizeLinear around float ops, or use --target onnx"
        )
    codes = arithmetic.codes(q)
    b = Builder.after(codes)
    if to in support.elements:
        saturate = op.attrs.get("saturate")
        replace(op, [b.op("quant.quantize", codes, number(b, 1), to=to, saturate=saturate)])
    else:
        replace(op, [b.cast(codes, to)])


def _match_types(op: ScalingOp, arithmetic: Arithmetic) -> None:
    """Give the scale and the float side of the op one type, which the target has."""
    b, is_quantize = Builder(op), isinstance(op, QuantizeOp)
    data, scale, *zero = op.operands
    outer = dtype_of(data if is_quantize else op.results[0])
    if op.attr("precision") or not (outer and dtype_of(scale)):
        return
    if outer is dtype_of(scale) and outer in arithmetic.support.scales:
        return
    scale = arithmetic.parameter(b, scale)
    if is_quantize:
        op.set_inputs([b.cast(data, F32), scale, *zero])
        return
    wide = tensor(F32, shape_of(op.results[0]))
    [y] = b.create(op.kind, [data, scale, *zero], op.attrs | {"to": None}, [wide]).results
    replace(op, [b.cast(y, outer)])


def spell(op: ScalingOp, kind: str, **attributes: object) -> None:
    """Replace a quantize or dequantize by an op with ONNX's operands and attributes."""
    grouping = {"axis": op.axis, "block_size": op.block}
    kinds = [type_of(op.results[0])]
    replace(op, Builder(op).create(kind, op.inputs, grouping | attributes, kinds).results)


def spell_standard(op: ScalingOp) -> None:
    if isinstance(op, DequantizeOp):
        spell(op, "DequantizeLinear")
        return
    kept = {name: op.attrs.get(name) for name in ("saturate", "precision")}
    spell(op, "QuantizeLinear", output_dtype=None if op.zero else op.attr("to"), **kept)


def _reachable(b: Builder, end: SSAValue, dtype: DType, share: float) -> SSAValue:
    end = b.cast(end, F32)
    if dtype is not DType.F16:
        return end
    is_near = b.op("Greater", b.op("Abs", end), number(b, F16_LARGEST * (1 - share)))
    return b.op("Where", is_near, b.times(end, 1 - share), end)


def _nonzero(b: Builder, ratio: SSAValue, dtype: DType) -> SSAValue:
    if dtype is DType.F16:
        raised = b.times(b.op("Ceil", b.times(ratio, 1 / F16_STEP)), F16_STEP)
        ratio = b.op("Where", b.op("Less", ratio, number(b, F16_NORMAL)), raised, ratio)
    rounded = b.cast(b.cast(ratio, dtype), F32)
    return b.cast(b.op("Where", b.op("Equal", rounded, number(b, 0)), number(b, 1), rounded), dtype)


def expand_scales(graph: GraphOp, arithmetic: Arithmetic) -> None:
    """Spell the ops that compute scales in plain ops, step for step as the references do."""
    for op in walk(graph.block):
        if isinstance(op, ScaleOp):
            _expand_scale(op)
        elif isinstance(op, QuantizeBlocksOp):
            _expand_blocks(op, arithmetic)


def _expand_scale(op: ScaleOp) -> None:
    b, to, dtype = Builder(op), op.to, dtype_of(op.scale)
    lowest, highest = LIMITS[to]
    share = headroom(to, has_zero_point=op.low is not None)
    high = _reachable(b, op.high, F32 if op.scale_type else dtype, share)
    if op.low is None:
        reach = highest * (LIMITS[op.scale_type][1] if op.scale_type else 1)
        replace(op, [_nonzero(b, b.op("Div", high, number(b, reach)), dtype)])
        return
    low = b.op("Min", _reachable(b, op.low, dtype, share), number(b, 0))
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
        amax = _reachable(b, amax, scale_type, headroom(to))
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
        leading, blocks = b.op("Shape", x, end=axis), b.dims([count, block])
        target = [b.concat([leading, blocks, b.op("Shape", x, start=axis + 1)], 0)]
    attributes = {"allowzero": 1} if target else {}
    [groups] = b.create("Reshape", [magnitudes, *target], attributes, [grouped]).results
    return b.op("ReduceMax", groups, [axis + 1], keepdims=0)
