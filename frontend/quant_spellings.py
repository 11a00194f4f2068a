"""Takes ONNX's, onnxruntime's and TensorRT's quantization ops into the quant dialect.

`DynamicQuantizeLinear` becomes its reductions, scale and quantize. `MatMulNBits` stays as it is,
whole on every rank, if its weights are prepacked or computed, or if it has `g_idx` and packed zero
points off the middle, which onnxruntime's CPU kernel ignores. Where `g_idx` reorders, the matmul
cannot be row-parallel.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Final, TypeAlias

import numpy as np
from xdsl.ir import SSAValue

from ..base.dims import ceil_div, differ, exact_div, product
from ..base.dtypes import Array, DType
from ..base.errors import MeshwrightError
from ..base.quant_formats import FORMATS
from ..base.weights import Weight, views
from ..base.weights.packing import GroupRows, Recentre, Reinterpret, UnpackRows
from ..base.weights.quantized import Extreme, Quantized, Scales
from ..base.wording import counted
from ..dialects.quant.build import dequantize_to, dynamic_quantize, round_blocks
from ..dialects.tensor.factors.contrib import MICROSOFT, packed_per_byte
from ..ir.builder import Builder
from ..ir.edit import replace
from ..ir.graph import GraphOp, walk
from ..ir.names import name_of
from ..ir.op import Op
from ..ir.query import weight_of
from ..ir.types import TensorType, dtype_of, shape_of, tensor
from ..ir.validation import verify_op
from ..ir.xdsl_internals import set_type

Results: TypeAlias = Sequence[SSAValue] | None

_FP8: Final = DType.F8E4M3FN
_EXPONENT: Final = DType.F8E8M0


def _operands(op: Op, count: int) -> list[SSAValue]:
    if len(op.inputs) < count or None in op.inputs[:count]:
        raise op.error(f"needs {counted(count, 'operand')}")
    return list(op.operands[:count])


def _integer(op: Op, name: str, default: int) -> int:
    value = op.attrs.get(name, default)
    if not isinstance(value, int):
        raise op.error(f'attribute "{name}" must be an integer')
    return value


def _dtype(op: Op, name: str) -> DType | None:
    number = _integer(op, name, 0)
    if not 0 <= number < len(DType):
        raise op.error(f"{name} = {number} is not an element type")
    return DType(number) or None


def _view(b: Builder, value: SSAValue, weight: Weight) -> SSAValue:
    return b.constant(weight, name=name_of(value))


def _relabel(b: Builder, value: SSAValue, dtype: DType) -> SSAValue:
    """Exporters that have no 8-bit floats label them as uint8."""
    if dtype_of(value) is not DType.U8:
        return value
    if (weight := weight_of(value)) is not None:
        return _view(b, value, Reinterpret(weight, dtype))
    return b.op("BitCast", value, to=dtype)


def _grouping(op: Op, data: SSAValue, scale: SSAValue) -> dict[str, int]:
    """`axis` and `block`. TensorRT needs no block size, as the shapes imply it."""
    shape, scales = shape_of(data), shape_of(scale)
    axis, block = _integer(op, "axis", 1), _integer(op, "block_size", 0)
    if scales is not None and product(scales) == 1 and not (block and len(scales) > 1):
        return {}
    if scales is None and shape is not None and not -len(shape) <= axis < len(shape):
        return {}  # The data has no such axis, so only a single scale can be meant.
    if not block and shape and scales and len(shape) == len(scales) > 1:
        sizes = (shape[axis], scales[axis]) if -len(shape) <= axis < len(shape) else (None, None)
        implied = None if sizes[0] is None or sizes[1] is None else exact_div(sizes[0], sizes[1])
        block = implied if isinstance(implied, int) else 0
    return {"axis": axis, "block": block} if block else {"axis": axis}


def _parameters(b: Builder, values: Sequence[SSAValue], grouping: dict[str, int]) -> list[SSAValue]:
    is_single = not grouping and len(shape_of(values[0]) or ()) > 1
    return [b.reshape(value, ()) if is_single else value for value in values]


def _quantize(b: Builder, op: Op, to: DType | None = None) -> Results:
    x, scale = _operands(op, 2)
    if op.kind.startswith(MICROSOFT) and dtype_of(x) is DType.F16:  # Its kernel divides in f32.
        x, weight = b.cast(x, DType.F32), weight_of(scale)
        scale = (
            _view(b, scale, views.Cast(weight, DType.F32)) if weight else b.cast(scale, DType.F32)
        )
    zero = None if to else op.input(2)
    to = to or (zero and dtype_of(zero)) or _dtype(op, "output_dtype")
    if to is None and zero is not None:
        return None
    grouping = _grouping(op, x, scale)
    parameters = _parameters(b, [scale, zero] if zero else [scale], grouping)
    saturate = None if op.attrs.get("saturate", 1) else 0
    options = {"saturate": saturate, "precision": op.attrs.get("precision") or None, **grouping}
    default = DType.I8 if op.kind.startswith("trt::") else DType.U8
    return [b.op("quant.quantize", x, *parameters, to=to or default, **options)]


def _dequantize(b: Builder, op: Op, element: DType | None = None) -> Results:
    q, scale = _operands(op, 2)
    zero = None if element else op.input(2)
    q = _relabel(b, q, element) if element is _FP8 else q
    grouping = _grouping(op, q, scale)
    parameters = _parameters(b, [scale, zero] if zero else [scale], grouping)
    return [b.op("quant.dequantize", q, *parameters, to=_dtype(op, "output_dtype"), **grouping)]


def _dynamic_quantize(b: Builder, op: Op) -> Results:
    return dynamic_quantize(b, op.operands[0], DType.U8, symmetric=False)


def _mx_scales(b: Builder, op: Op, data: SSAValue) -> tuple[SSAValue, int]:
    """The exponents, in the shape of the data's blocks, and the blocked axis.

    Transformer Engine gives no axis and means the last; its scales are a matrix, padded both ways.
    """
    scales, shape = op.operands[1], shape_of(data)
    given = shape_of(scales)
    if not shape or not given:
        return _relabel(b, scales, _EXPONENT), _integer(op, "axis", -1)
    by_rows = len(given) == len(shape) and given[-1] == shape[-1]
    axis = _integer(op, "axis", 1 if by_rows else -1)
    rows = product(shape[:-1])
    if axis in (-1, len(shape) - 1) and len(given) == 2 and rows is not None and shape[-1]:
        wanted = (rows, ceil_div(shape[-1], 32))
        if len(shape) != 2 or any(map(differ, given, wanted)):
            if (weight := weight_of(scales)) is not None:
                cropped = views.Take(views.Take(weight, 0, ((0, rows),)), 1, ((0, wanted[1]),))
                scales = _view(b, scales, cropped)
            else:
                scales = b.slice(b.slice(scales, 0, 0, rows), 1, 0, wanted[1])
            scales = b.reshape(scales, (*shape[:-1], wanted[1]))
    return _relabel(b, scales, _EXPONENT), axis


def _mxfp8_quantize(b: Builder, op: Op) -> Results:
    [x] = _operands(op, 1)
    if op.input(1) is not None:
        scales, axis = _mx_scales(b, op, x)
        return [b.op("quant.quantize", x, scales, to=_FP8, axis=axis, block=32)]
    grouping = {"axis": _integer(op, "axis", -1), "block": _integer(op, "block_size", 32)}
    attributes = {"to": _FP8, "scale_type": _EXPONENT, **grouping}
    return b.create("quant.quantize_blocks", [x], attributes, 2).results


def _mxfp8_dequantize(b: Builder, op: Op) -> Results:
    q = _relabel(b, _operands(op, 2)[0], _FP8)
    scales, axis = _mx_scales(b, op, q)
    to = _dtype(op, "output_dtype")
    return [b.op("quant.dequantize", q, scales, to=to, axis=axis, block=32)]


def _fp4_quantize(b: Builder, op: Op) -> Results:
    attributes = {
        "to": DType.F4E2M1,
        "axis": _integer(op, "axis", 1),
        "block": _integer(op, "block_size", 16),
        "scale_type": _dtype(op, "scale_type") or _FP8,
    }
    return b.create("quant.quantize_blocks", _operands(op, 2), attributes, 2).results


def _fp4_round_trip(b: Builder, op: Op) -> Results:
    if _integer(op, "block_size", 16) != 16:
        return None
    [x], form = _operands(op, 1), FORMATS["nvfp4"]
    weight = weight_of(x)
    if weight is None or not weight.shape:
        return [round_blocks(b, x, form, -1)]
    # A weight is stored in four bits, and is then divided between blocks like any other.
    rank, name = len(weight.shape), name_of(x) or "weight"
    group = (*(1,) * (rank - 1), 16)
    upper = Scales("tensor", (Extreme(weight, "amax", (0,) * rank),), form.element, DType.F32)
    scales = Scales("relative", (Extreme(weight, "amax", group), upper), form.element, _FP8)
    q = b.constant(Quantized(weight, form.element, group, (scales, upper), ()), name=name)
    steps = b.op(
        "quant.dequantize",
        b.constant(scales, name=f"{name}_scale"),
        b.constant(views.Reshape(upper, ()), name=f"{name}_tensor_scale"),
    )
    return [dequantize_to(b, weight.dtype, q, steps, axis=rank - 1, block=16)]


def _matmul_nbits(b: Builder, op: Op, *, always: bool = False) -> Results:
    """A MatMul by `[K, N]` weights. Forms with computed or prepacked weights stay as they are.

    GPTQ's `g_idx` scatters the rows of a block. They are put together, and `x` is reordered to fit.
    Beside `g_idx`, onnxruntime's CPU kernel ignores packed zero points. Where that matters the op
    is left to its runtime, unless `always` is set.
    """
    x, *_ = _operands(op, 3)
    inner, columns, block = (_integer(op, name, 0) for name in ("K", "N", "block_size"))
    element = {2: DType.U2, 4: DType.U4, 8: DType.U8}.get(_integer(op, "bits", 4))
    stored = [value for value in op.inputs[1:4] if value is not None]
    weights = [weight for weight in map(weight_of, stored) if weight is not None]
    groups = weight_of(op.input(4))
    is_plain = (groups is None) == (op.input(4) is None) and not op.attrs.get("weight_prepacked")
    if not is_plain or element is None or len(weights) != len(stored):
        return None
    if min(inner, columns, block) < 1:
        raise op.error("K, N and block_size must be positive")

    def logical(weight: Weight, length: int) -> Weight:
        width = math.prod(weight.static_shape) // columns
        rows: Weight = views.Reshape(weight, (columns, width))
        rows = rows if rows.dtype.is_float else UnpackRows(rows, element, length)
        return views.Transpose(rows, (1, 0))

    data = logical(weights[0], inner)
    parameters = [logical(weight, -(-inner // block)) for weight in weights[1:]]
    level = _integer(op, "accuracy_level", 0)
    if groups is not None:
        packed = [zero for zero in parameters[1:] if zero.dtype is element]
        try:
            order = _block_order(groups.array(), inner, block)
            is_symmetric = not any(Recentre(zero).array().astype(int).any() for zero in packed)
        except MeshwrightError:  # A dry run may lack the weights' file.
            return None
        if order is None or not (is_symmetric or always):
            return None
        parameters = parameters[:1] if packed and is_symmetric else parameters
        level = 0  # With g_idx, onnxruntime never rounds activations.
        if (order != np.arange(inner)).any():
            x, data = b.op("Gather", x, b.constant(order), axis=-1), GroupRows(data, groups)
    # Without a zero point, the data is stored plus half its range.
    data = data if len(parameters) == 2 else Recentre(data)
    constants = map(partial(_view, b), stored, [data, *parameters])
    w = b.op("quant.dequantize", *constants, axis=0, block=block, accuracy_level=level)
    y, bias = b.op("MatMul", x, w), op.input(5)
    return [y if bias is None else b.op("Add", y, bias)]


def _block_order(numbers: Array, inner: int, block: int) -> Array | None:
    """The order of rows that makes each group one block, if there is one."""
    if numbers.shape != (inner,):
        return None
    order = np.argsort(numbers, kind="stable")
    return order if (numbers[order] == np.arange(inner) // block).all() else None


def _gather_blocks(b: Builder, op: Op) -> Results:
    """A Gather from the dequantized table."""
    table, indices, scales = _operands(op, 3)
    stored = [table, *op.operands[3:]]
    weights = [weight for weight in map(weight_of, stored) if weight is not None]
    shapes = shape_of(table), shape_of(scales)
    axis, block = _integer(op, "quantize_axis", 1), _integer(op, "block_size", 128)
    if len(weights) != len(stored) or not (shapes[0] and shapes[1]) or block < 1:
        return None
    if dtype_of(table) is DType.U8:
        per_byte = packed_per_byte(op)
        element = {4: DType.U2, 2: DType.U4, 1: DType.U8}[per_byte]
        lengths = (weights[0].shape[-1] * per_byte, shapes[1][-1] or 0)
        weights = [UnpackRows(w, element, n) for w, n in zip(weights, lengths, strict=False)]
        weights = weights if len(weights) == 2 else [Recentre(weights[0])]
    q, *zero = map(partial(_view, b), stored, weights)
    rows = b.op("quant.dequantize", q, scales, *zero, axis=axis, block=block)
    return [b.op("Gather", rows, indices, axis=_integer(op, "gather_axis", 0))]


def _scaled_product(b: Builder, op: Op, sums: SSAValue, scale: SSAValue, bias: int) -> Results:
    y = b.op("Mul", b.cast(sums, DType.F32), b.cast(scale, DType.F32))
    y = b.cast(y, dtype_of(scale))
    return [y if op.input(bias) is None else b.op("Add", y, op.input(bias))]


def _dynamic_matmul(b: Builder, op: Op) -> Results:
    x, w, w_scale = _operands(op, 3)
    q, scale, zero = dynamic_quantize(b, x, DType.U8, symmetric=False)
    sums = b.op("MatMulInteger", q, w, zero, op.input(3))
    return _scaled_product(b, op, sums, b.op("Mul", scale, w_scale), bias=4)


def _integer_matmul(b: Builder, op: Op) -> Results:
    q, w, scale, w_scale = _operands(op, 4)
    if product(shape_of(scale) or ()) != 1:
        return None
    sums = b.op("MatMulInteger", q, w, op.input(4), op.input(5))
    return _scaled_product(b, op, sums, b.op("Mul", scale, w_scale), bias=6)


_SPELLINGS: Final[dict[str, Callable[[Builder, Op], Results]]] = {
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _dynamic_quantize,
    "com.microsoft::QuantizeLinear": _quantize,
    "com.microsoft::DequantizeLinear": _dequantize,
    "com.microsoft::MatMulNBits": _matmul_nbits,
    "com.microsoft::DynamicQuantizeMatMul": _dynamic_matmul,
    "com.microsoft::MatMulIntegerToFloat": _integer_matmul,
    "trt::QuantizeLinear": _quantize,
    "trt::DequantizeLinear": _dequantize,
    "TRT_FP8QuantizeLinear": partial(_quantize, to=_FP8),
    "TRT_FP8DequantizeLinear": partial(_dequantize, element=_FP8),
    "TRT_INT4QuantizeLinear": partial(_quantize, to=DType.I4),
    "TRT_INT4DequantizeLinear": partial(_dequantize, element=DType.I4),
    "TRT_MXFP8DynamicQuantize": _mxfp8_quantize,
    "TRT_MXFP8QuantizeLinear": _mxfp8_quantize,
    "TRT_MXFP8DequantizeLinear": _mxfp8_dequantize,
    "TRT_FP4DynamicQuantize": _fp4_quantize,
    "TRT_FP4QDQ": _fp4_round_trip,
}
_LAST_RESORTS: Final[dict[str, Callable[[Builder, Op], Results]]] = {
    "com.microsoft::GatherBlockQuantized": _gather_blocks,
    "com.microsoft::MatMulNBits": partial(_matmul_nbits, always=True),
}
"""For a target that lacks these ops. onnxruntime is better left to run them itself."""


def recognise(op: Op, *, everything: bool = False) -> Results:
    """Replace `op` if it is a known spelling, and return the values that stand for its results."""
    # TensorRT ignores domains, so its ops come in any.
    spelling = _SPELLINGS.get(op.kind.rpartition("::")[2] if "::TRT_" in op.kind else op.kind)
    spelling = _LAST_RESORTS.get(op.kind, spelling) if everything else spelling
    if spelling is None or op.parent is None:
        return None
    before = op.prev_op
    if (values := spelling(Builder(op), op)) is None:
        return None
    if len(values) < len(op.results):
        raise op.error(f"has {len(op.results)} results, but gives {len(values)}")
    made = op.prev_op
    while made is not before and isinstance(made, Op):
        verify_op(made)
        made = made.prev_op
    for old, new in zip(op.results, values, strict=False):
        dtype, shape = dtype_of(new) or dtype_of(old), shape_of(new)
        set_type(new, tensor(dtype, shape_of(old) if shape is None else shape))
    replace(op, values)
    return values


def recognise_all(graph: GraphOp, *, everything: bool = False) -> None:
    """For IR that was written by hand, or by a frontend, in ONNX's own ops.

    `everything` also replaces the ops that import leaves to onnxruntime.
    """
    for op in walk(graph.block):
        recognise(op, everything=everything)
    keep_output_types(graph)


def keep_output_types(graph: GraphOp) -> None:
    """An output that the model labels uint8 stays so, whatever 8-bit floats it holds."""
    end = graph.terminator
    values = list(end.operands)
    for index, (value, declared) in enumerate(zip(values, end.types, strict=True)):
        is_bytes = isinstance(declared, TensorType) and declared.dtype is DType.U8
        if is_bytes and dtype_of(value) in (_FP8, _EXPONENT):
            values[index] = Builder(end).op("BitCast", value, to=DType.U8)
    end.set_inputs(values)
