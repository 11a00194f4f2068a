"""TensorRT's quantization ops, and the standard ones for the types that onnxruntime lacks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Final, TypeAlias

import numpy as np
import onnx

from ...base import quant_reference as quant
from ...base.dtypes import Array, DType
from .registry import reference

Attributes: TypeAlias = Mapping[str, Any]

_FP8: Final = DType.F8E4M3FN
_LACKING: Final = (DType.F4E2M1, DType.F8E8M0, DType.UNKNOWN)


def _grouping(attrs: Attributes, data: Array, scale: Array) -> dict[str, Any]:
    """As in TensorRT, shapes give the block size where no attribute does."""
    axis, block = attrs.get("axis", 1), attrs.get("block_size") or None
    if scale.size == 1:
        return {}
    if block is None and scale.ndim == data.ndim and scale.shape[axis]:
        block = data.shape[axis] // scale.shape[axis]
    return {"axis": axis, "block": block}


def _as(dtype: DType, array: Array) -> Array:
    """Exporters label 8-bit floats as uint8."""
    return array.view(dtype.numpy) if array.dtype == np.uint8 else array


def _quantize(attrs: Attributes, to: DType, x: Array, scale: Array, *zero: Array | None) -> Array:
    saturate = bool(attrs.get("saturate", 1))
    return quant.quantize(x, scale, *zero, to=to, saturate=saturate, **_grouping(attrs, x, scale))


def _dequantize(attrs: Attributes, q: Array, scale: Array, zero: Array | None = None) -> Array:
    implied = DType.of(scale.dtype) if scale.itemsize > 1 else DType.F32
    to = DType(attrs.get("output_dtype") or implied)
    return quant.dequantize(q, scale, zero, to=to, **_grouping(attrs, q, scale))


def _is_lacking(node: onnx.NodeProto, dtypes: Mapping[str, DType]) -> bool:
    wanted = [DType(a.i) for a in node.attribute if a.name == "output_dtype" and a.i]
    narrow = node.input[1:] if node.op_type == "QuantizeLinear" else node.input
    stated = [dtypes[name] for name in narrow if name in dtypes]
    return node.domain == "trt" or any(t in _LACKING for t in (*wanted, *stated))


@reference("QuantizeLinear", when=_is_lacking)
def _quantize_linear(attrs: Attributes, x: Array, scale: Array, zero: Array | None = None) -> Array:
    implied = DType.U8 if zero is None else DType.of(zero.dtype)
    return _quantize(attrs, DType(attrs.get("output_dtype") or implied), x, scale, zero)


reference("DequantizeLinear", when=_is_lacking)(_dequantize)
reference("TRT_INT4DequantizeLinear")(_dequantize)


@reference("TRT_INT4QuantizeLinear")
def _int4_quantize(attrs: Attributes, x: Array, scale: Array, _zero: Array | None = None) -> Array:
    return _quantize(attrs, DType.I4, x, scale)


@reference("TRT_FP8QuantizeLinear")
def _fp8_quantize(attrs: Attributes, x: Array, scale: Array, _zero: Array | None = None) -> Array:
    return _quantize(attrs, _FP8, x, scale)


@reference("TRT_FP8DequantizeLinear")
def _fp8_dequantize(attrs: Attributes, q: Array, scale: Array, _zero: Array | None = None) -> Array:
    return _dequantize(attrs, _as(_FP8, q), scale)


@reference("TRT_MXFP8DynamicQuantize", "TRT_MXFP8QuantizeLinear")
def _mxfp8_quantize(
    attrs: Attributes, x: Array, scales: Array | None = None
) -> Array | tuple[Array, Array]:
    if scales is not None:
        return _quantize(_mx_attributes(attrs, x, scales), _FP8, x, _as(DType.F8E8M0, scales))
    axis = attrs.get("axis", -1)
    return quant.quantize_blocks(x, to=_FP8, axis=axis, block=32, scale_type=DType.F8E8M0)


def _mx_attributes(attrs: Attributes, data: Array, scales: Array) -> Attributes:
    by_rows = scales.ndim == data.ndim and scales.shape[-1] == data.shape[-1]
    return {"axis": 1 if by_rows else -1, **attrs, "block_size": 32}


@reference("TRT_MXFP8DequantizeLinear")
def _mxfp8_dequantize(attrs: Attributes, q: Array, scales: Array) -> Array:
    attrs = _mx_attributes(attrs, q, scales)
    if attrs["axis"] % q.ndim == q.ndim - 1 and scales.ndim == 2:
        # Transformer Engine flattens the rows of scales, and pads both dims.
        blocks = -(-q.shape[-1] // 32)
        scales = scales[: int(np.prod(q.shape[:-1])), :blocks].reshape(*q.shape[:-1], blocks)
    return _dequantize(attrs, _as(_FP8, q), _as(DType.F8E8M0, scales))


@reference("TRT_FP4DynamicQuantize")
def _fp4_quantize(attrs: Attributes, x: Array, tensor_scale: Array) -> tuple[Array, Array]:
    axis, block = attrs.get("axis", 1), attrs.get("block_size", 16)
    return quant.quantize_blocks(
        x, tensor_scale, to=DType.F4E2M1, axis=axis, block=block, scale_type=_FP8
    )


@reference("TRT_FP4QDQ")
def _fp4_round_trip(attrs: Attributes, x: Array) -> Array:
    upper = quant.tensor_scale(np.abs(x).max(), DType.F4E2M1)
    grouping = {"axis": -1, "block_size": attrs.get("block_size", 16)}
    q, scales = _fp4_quantize(grouping, x, upper)
    wanted = {**grouping, "output_dtype": DType.of(x.dtype)}
    return _dequantize(wanted, q, quant.dequantize(scales, upper))


def _has_no_cpu_kernel(node: onnx.NodeProto, dtypes: Mapping[str, DType]) -> bool:
    is_plain = not any(a.name == "weight_prepacked" and a.i for a in node.attribute)
    return is_plain and len(node.input) > 2 and dtypes.get(node.input[2]) is DType.BF16


@reference("MatMulNBits", when=_has_no_cpu_kernel)
def matmul_nbits(
    attrs: Attributes,
    x: Array,
    packed: Array,
    scales: Array,
    zeros: Array | None = None,
    blocks: Array | None = None,
    bias: Array | None = None,
) -> Array:
    inner, columns, bits = attrs["K"], attrs["N"], attrs.get("bits", 4)
    owners = np.arange(int(inner)) // int(attrs["block_size"]) if blocks is None else blocks[:inner]

    def rows(array: Array) -> Array:
        if array.dtype == np.uint8:
            array = array[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
        return array.reshape(columns, -1).astype(np.float32)

    offsets = 1 << bits - 1 if zeros is None else rows(zeros)[:, owners]
    weight = ((rows(packed)[:, :inner] - offsets) * rows(scales)[:, owners]).astype(x.dtype)
    y = x.astype(np.float32) @ weight.astype(np.float32).T
    return (y if bias is None else y + bias.astype(np.float32)).astype(x.dtype)
