"""What TensorRT cannot take in any form that the rules know."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Final

from ...base.dims import differ
from ...base.dtypes import DType
from ...dialects.tensor.standard import AttentionOp, OnnxOp
from ...ir.core_ops import ConstantOp, CustomOp
from ...ir.graph import ReturnOp
from ...ir.op import Op
from ...ir.query import ints_of, users, weight_of
from ...ir.types import NONE, TensorType, dtype_of, type_of
from ...rewrite.rules.builtins import dim, rank
from .control import control_fault
from .sizes import size_fault

MAX_RANK: Final = 8
MAX_TOP_K: Final = 3839

_REDUCTIONS: Final = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
_REDUCE_OPS: Final = tuple(f"Reduce{name}" for name in _REDUCTIONS.split())
_OPS_BY_FAMILY: Final = {
    "arithmetic": "Abs Add Ceil Clip CumSum Div Erf Exp Floor Log Max Mean Min Mod Mul Neg Pow "
    "Reciprocal Round Sign Sqrt Sub Sum",
    "trigonometry": "Acos Acosh Asin Asinh Atan Atanh Cos Cosh Sin Sinh Tan Tanh",
    "logic": "And Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual Not Or Where Xor",
    "activations": "Celu Dropout Elu Gelu HardSigmoid HardSwish Hardmax LeakyRelu LogSoftmax Mish "
    "PRelu Relu Selu Shrink Sigmoid Softmax Softplus Softsign Swish ThresholdedRelu",
    "products": "Conv ConvTranspose DeformConv Einsum GRU Gemm LSTM MatMul RNN RotaryEmbedding",
    "norms": "BatchNormalization GroupNormalization InstanceNormalization LRN LayerNormalization "
    "LpNormalization MeanVarianceNormalization RMSNormalization",
    "pools": "AveragePool GlobalAveragePool GlobalLpPool GlobalMaxPool LpPool MaxPool RoiAlign",
    "layout": "Concat DepthToSpace Expand Flatten Identity Pad Reshape Resize ReverseSequence "
    "Shape Size Slice SpaceToDepth Split Squeeze Tile Transpose Trilu Unsqueeze",
    "indexing": "ArgMax ArgMin Gather GatherElements GatherND GridSample NonMaxSuppression NonZero "
    "OneHot ScatterElements ScatterND TensorScatter TopK",
    "sources": "BlackmanWindow ConstantOfShape EyeLike HammingWindow HannWindow RandomNormal "
    "RandomNormalLike RandomUniform RandomUniformLike Range",
    "other": "Cast CastLike DequantizeLinear If Loop QuantizeLinear STFT Scan",
}
SUPPORTED: Final = frozenset(" ".join([*_OPS_BY_FAMILY.values(), *_REDUCE_OPS]).split())
"""The standard ops that TensorRT's parser knows. Attention is written in its own domain."""

_DTYPES: Final = frozenset(
    {DType.UNKNOWN, DType.BOOL, DType.U8, DType.I4, DType.I8, DType.I32, DType.I64, DType.F4E2M1}
    | {DType.F8E4M3FN, DType.F8E8M0, DType.BF16, DType.F16, DType.F32, DType.F64}
)
_STORAGE_DTYPES: Final = frozenset({DType.U8, DType.I4, DType.F4E2M1, DType.F8E4M3FN, DType.F8E8M0})
_NOT_RESIZED: Final = (DType.BOOL, DType.I32, DType.I64)
_STORAGE_READERS: Final = frozenset(
    {"Cast", "CastLike", "Concat", "DequantizeLinear", "Identity", "QuantizeLinear", "Reshape"}
    | {"Shape", "Transpose"}
)
_CONSTANT_OPERANDS: Final[Mapping[str, int]] = {
    **dict.fromkeys((*_REDUCE_OPS, "CumSum", "OneHot", "STFT", "Squeeze", "Unsqueeze"), 1),
    "Dropout": 2,
}


def _is_dilated(op: Op) -> bool:
    return any(step != 1 for step in op.attr("dilations", ()))


def _reduces(op: Op) -> bool:
    return op.attr("reduction") != "none"


def _has_extra_result(op: Op) -> bool:
    return any(result.type != NONE for result in op.results[1:])


def _is_inner_u8(op: Op) -> bool:
    [result] = op.results
    return dtype_of(result) is DType.U8 and not all(isinstance(u, ReturnOp) for u in users(result))


def _casts_narrow_type(op: Op) -> bool:
    return any(dtype_of(x) in _STORAGE_DTYPES - {DType.U8} for x in (*op.operands, *op.results))


def _differs_by_direction(op: Op) -> bool:
    settings = (op.attr(f"activation{name}", ()) for name in ("s", "_alpha", "_beta"))
    halves = ((items[: len(items) // 2], items[len(items) // 2 :]) for items in settings)
    return op.attr("direction") == "bidirectional" and any(a != b for a, b in halves)


def _trains(op: Op) -> bool:
    mode = weight_of(op.input("training_mode"))
    return mode is not None and bool(mode.array().any())


def _resizes_outer_axes(op: Op) -> bool:
    """Whether it changes an axis before the last three, or for a cubic one the last two."""
    count, scales = rank(op.operands[0]), weight_of(op.input("scales"))
    if count is None or op.attr("mode") == "nearest":
        return False
    outer = range(count - (2 if op.attr("mode") == "cubic" else 3))
    if scales is None:
        return any(differ(dim(op.operands[0], axis), dim(op.results[0], axis)) for axis in outer)
    pairs = zip(op.attr("axes") or range(count), scales.array().tolist(), strict=False)
    return any(axis % count in outer and scale != 1 for axis, scale in pairs)


def _has_other_coordinates(op: Op) -> bool:
    mode = op.attr("coordinate_transformation_mode")
    return mode in ("half_pixel_symmetric", "tf_crop_and_resize")


def _keeps_aspect_ratio(op: Op) -> bool:
    return op.attr("keep_aspect_ratio_policy") != "stretch"


_RESTRICTIONS: Final[tuple[tuple[str, Callable[[Op], bool], str], ...]] = (
    (
        "Einsum Gemm MatMul",
        lambda op: dtype_of(op.operands[0]).is_integer,
        "multiplies floats only",
    ),
    ("AveragePool MaxPool", _is_dilated, "has no dilated pools"),
    ("GlobalLpPool", lambda op: op.attr("p") not in (1, 2), "has p = 1 and p = 2 only"),
    ("LayerNormalization MaxPool", _has_extra_result, "gives its first output only"),
    ("ScatterElements ScatterND", _reduces, "cannot scatter with a reduction"),
    ("BatchNormalization", lambda op: bool(op.attr("training_mode")), "has no training mode"),
    ("Cast", _is_inner_u8, "has u8 for inputs and outputs only"),
    ("Cast CastLike", _casts_narrow_type, "makes 4-bit and 8-bit floats and i4 by quantizing only"),
    ("GRU LSTM RNN", _differs_by_direction, "needs the same activations in both directions"),
    (
        "LSTM",
        lambda op: bool(op.attr("input_forget")),
        "does not couple the input and forget gates",
    ),
    (
        "LSTM",
        lambda op: op.attr("clip") is not None,
        "clips the cell state too, unlike onnxruntime",
    ),
    (
        "ConvTranspose",
        lambda op: bool(op.attr("output_shape")),
        "needs static lengths for output_shape",
    ),
    ("Dropout", _trains, "has no training mode"),
    ("TopK", lambda op: max(ints_of(op.input("K")) or (0,)) > MAX_TOP_K, f"needs K <= {MAX_TOP_K}"),
    ("Resize", lambda op: bool(op.attr("antialias")), "does not antialias"),
    ("Resize", _has_other_coordinates, "has no half_pixel_symmetric and no tf_crop_and_resize"),
    ("Resize", _keeps_aspect_ratio, "has no keep_aspect_ratio_policy"),
    ("Resize", _resizes_outer_axes, "interpolates the last 3 axes only, and cubically the last 2"),
    ("Resize", lambda op: dtype_of(op.operands[0]) in _NOT_RESIZED, "does not resize this type"),
    ("GridSample", lambda op: op.attr("mode") == "cubic", "samples cubically in 4 dims only"),
)


def check_op(op: Op) -> None:
    """Raise an error that names the op, if TensorRT would refuse or misread it."""
    for find in (_kind_fault, _type_fault, _operand_fault, control_fault, size_fault):
        if fault := find(op):
            raise op.error(f"{fault}; change the model, or use --target onnx")


def _kind_fault(op: Op) -> str | None:
    if isinstance(op, CustomOp):
        domain, _, name = op.kind.partition("::")
        is_own = name.startswith("TRT_") or name in ("DistCollective", "AttentionPlugin")
        if is_own or domain.startswith("trt") or "plugin_version" in op.attributes:
            return None
        if domain == "com.microsoft" or name == "SimplifiedLayerNormalization":
            return "TensorRT has no such op, and no rule writes this use of it in standard ops"
        return 'TensorRT has no such op (a plugin needs the domain "trt" or a plugin_version)'
    if isinstance(op, AttentionOp):
        return "its operands' dims must be known to put it in a form that TensorRT reads correctly"
    if isinstance(op, OnnxOp) and op.kind not in SUPPORTED:
        return "TensorRT has no such op"
    faults = (text for kinds, test, text in _RESTRICTIONS if op.kind in kinds.split() and test(op))
    return next((f"TensorRT {text}" for text in faults), None)


def _type_fault(op: Op) -> str | None:
    # A constant is judged at its users, whose names mean more.
    for value in () if isinstance(op, ConstantOp) else (*op.operands, *op.results):
        if value.type == NONE:
            continue
        is_tensor = isinstance(value.type, TensorType)
        if not is_tensor or dtype_of(value) not in _DTYPES:
            return f"TensorRT has no type {dtype_of(value) if is_tensor else value.type}"
        if dtype_of(value).bits == 4 and isinstance(n := type_of(value).size, int) and n % 2:
            return f"{value.type} ends in half a byte, which TensorRT does not take"
        if (rank(value) or 0) > MAX_RANK:
            return f"{value.type} has more than TensorRT's {MAX_RANK} dims"
    stored = _STORAGE_DTYPES.intersection(map(dtype_of, op.operands))
    computes = isinstance(op, OnnxOp) and op.kind not in _STORAGE_READERS
    if stored and (computes or op.kind == "trt::DistCollective"):
        return f"TensorRT does not run it on {min(stored)}"
    return None


def _operand_fault(op: Op) -> str | None:
    index = _CONSTANT_OPERANDS.get(op.kind)
    value = None if index is None else op.input(index)
    if index is None or value is None or weight_of(value):
        return None
    return f"TensorRT needs {op.signature().operands[index].name} to be a constant"
