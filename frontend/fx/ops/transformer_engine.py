"""Transformer Engine's export ops, matched by name.

They label FP8 data and E8M0 scales as uint8, and pad the scales. In the IR both have their real
element type and shape.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Final

from ....base.dims import Dim, estimate, product
from ....base.dtypes import DType
from ....base.weights import Leaf, views
from ....base.weights.quantized import Extreme, Quantized, Scales
from ....dialects.quant.build import from_bits
from ....ir.names import name_of
from ....ir.query import weight_of
from ....ir.types import dtype_of, type_of
from ..call import Call, Value, rank, shape
from ..registry import register_converter
from .matmul import linear
from .normalisation import layer_norm

_FP8: Final = DType.F8E4M3FN
_BLOCK: Final = 32
_SMALLEST_AMAX: Final = 1e-12


def _keeping_types(c: Call, *results: Value) -> list[Value]:
    """Stop the importer from casting results to the uint8 that torch recorded."""
    c.types = [type_of(result) for result in results]
    return list(results)


def _reinterpreted(c: Call, x: Value, dtype: DType) -> Value:
    """Bytes as the 8-bit floats that they hold."""
    if dtype_of(x) is not DType.U8:
        return x
    if isinstance(weight := weight_of(x), Leaf):
        return c.constant(replace(weight, element=dtype), name=name_of(x))
    wide = from_bits(c, x, dtype)
    return c.op("quant.quantize", wide, c.like(1, wide), to=_FP8) if dtype is _FP8 else wide


def _stored(
    c: Call,
    x: Value,
    group: tuple[int, ...],
    scale_type: DType,
    dims: tuple[Dim, ...] | None = None,
) -> list[Value] | None:
    """A weight has the same scales on every call, so it is stored quantized, and can be divided."""
    if (weight := weight_of(x)) is None or rank(x) < 2:
        return None
    scales = Scales("symmetric", (Extreme(weight, "amax", group),), _FP8, scale_type)
    name = name_of(x) or "weight"
    q = c.constant(Quantized(weight, _FP8, group, (scales,), ()), name=name)
    shaped = scales if dims is None else views.Reshape(scales, dims)
    return _keeping_types(c, q, c.constant(shaped, name=f"{name}_scale"))


@register_converter("tex.gemm_inf")
def gemm(c: Call, weight: Value, x: Value, bias: Value | None = None) -> Value:
    return linear(c, x, weight, None if bias is None or shape(bias) == (0,) else bias)


@register_converter("tex.layernorm")
def layernorm(c: Call, x: Value, weight: Value, bias: Value | None, eps: float) -> Value:
    return layer_norm(c, x, shape(x)[-1:], weight, bias, eps)


@register_converter("tex.fp8_quantize")
def fp8_quantize(c: Call, x: Value, scale: float | Value) -> list[Value]:
    """Here alone the scale is a multiplier."""
    divisor = c.div(1.0, scale) if isinstance(scale, Value) else 1 / scale
    operands = (c.cast(x, DType.F32), c.reshape(c.tensor(divisor, DType.F32), []))
    return _keeping_types(c, c.op("quant.quantize", *operands, to=_FP8))


@register_converter("tex.fp8_cs_quantize")
def fp8_current_quantize(c: Call, x: Value) -> list[Value]:
    if (stored := _stored(c, x, (0,) * rank(x), DType.F32, c.shape_at(1))) is not None:
        return stored
    x = c.cast(x, DType.F32)
    amax = c.reduce("ReduceMax", c.op("Abs", x), range(rank(x)), keep=False)
    scale = c.op("quant.scale", c.apply("Max", amax, _SMALLEST_AMAX), to=_FP8)
    quantized = c.op("quant.quantize", x, scale, to=_FP8)
    return _keeping_types(c, quantized, c.reshape(scale, c.shape_at(1)))


@register_converter("tex.fp8_dequantize")
def fp8_dequantize(c: Call, q: Value, scale_inv: Value | float) -> Value:
    """Versions 2.6 and 2.7 pass the quantizer's multiplier, a float; later ones its inverse."""
    scale = c.tensor(scale_inv if isinstance(scale_inv, Value) else 1 / scale_inv, DType.F32)
    if isinstance(weight := weight_of(scale), Leaf):  # TensorRT wants a constant scale bare.
        scale = c.constant(weight.array().reshape(()), name=name_of(scale))
    elif weight is not None:
        scale = c.constant(views.Reshape(weight, ()), name=name_of(scale))
    return c.op("quant.dequantize", _reinterpreted(c, q, _FP8), c.reshape(scale, []))


@register_converter("tex.mxfp8_quantize")
def mxfp8_quantize(c: Call, x: Value) -> list[Value]:
    if (stored := _stored(c, x, (*(1,) * (rank(x) - 1), _BLOCK), DType.F8E8M0)) is not None:
        return stored
    options = {"to": _FP8, "axis": rank(x) - 1, "block": _BLOCK, "scale_type": DType.F8E8M0}
    op = c.create("quant.quantize_blocks", [c.cast(x, DType.F32)], options, 2)
    return _keeping_types(c, *op.results)


@register_converter("tex.mxfp8_dequantize")
def mxfp8_dequantize(c: Call, q: Value, scale_inv: Value) -> Value:
    scales = _unpadded(c, _reinterpreted(c, scale_inv, DType.F8E8M0), q)
    options = {"axis": rank(q) - 1, "block": _BLOCK}
    return c.op("quant.dequantize", _reinterpreted(c, q, _FP8), scales, **options)


def _unpadded(c: Call, scales: Value, q: Value) -> Value:
    wanted = (*shape(q)[:-1], shape(q)[-1] // _BLOCK)
    if shape(scales) == wanted or rank(scales) != 2:
        return c.reshape(scales, wanted)
    rows, columns = product(wanted[:-1]) or 0, wanted[-1]
    if (weight := weight_of(scales)) is None or not isinstance(rows, int):
        return c.reshape(c.slice(c.slice(scales, 0, 0, rows), 1, 0, columns), wanted)
    kept = views.Take(views.Take(weight, 0, ((0, rows),)), 1, ((0, estimate(columns)),))
    return c.constant(views.Reshape(kept, wanted), name=name_of(scales))
