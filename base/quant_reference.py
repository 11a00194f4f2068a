"""What the quant ops compute, in numpy. Arithmetic is in f32, unless a comment says otherwise."""

from __future__ import annotations

from typing import Final

import numpy as np

from .dtypes import Array, DType
from .quant_formats import LIMITS

F16_LARGEST: Final = 65504.0
F16_NORMAL: Final = 2.0**-14
F16_STEP: Final = 2.0**-24
"""The distance between the f16 numbers below `F16_NORMAL`."""


def _f32(array: Array | float) -> Array:
    return np.asarray(array).astype(np.float32, copy=False)


def spread(
    parameter: Array, shape: tuple[int, ...], axis: int | None = None, block: int | None = None
) -> Array:
    """A scale or zero point as f32 that broadcasts against data of `shape`."""
    values = _f32(parameter)
    if values.size == 1:
        return values.reshape(())
    if axis is None:
        return values
    axis %= len(shape)
    if block is None:
        return values.reshape(-1, *[1] * (len(shape) - axis - 1))
    return values.take(np.arange(shape[axis]) // block, axis)


def quantize(
    x: Array,
    scale: Array,
    zero: Array | None = None,
    *,
    to: DType,
    axis: int | None = None,
    block: int | None = None,
    saturate: bool = True,
) -> Array:
    with np.errstate(all="ignore"):
        values = _f32(x) / spread(scale, x.shape, axis, block)
        if x.dtype == scale.dtype and x.itemsize == 2:  # ONNX divides in the operands' type.
            values = _f32(np.asarray(values).astype(x.dtype))
        if to.is_integer:
            values = np.rint(values)
        if zero is not None:
            values = values + spread(zero, x.shape, axis, block)
        if saturate or to.is_integer or to is DType.F4E2M1:
            values = np.clip(values, *LIMITS[to])
        if to in (DType.I4, DType.U4, DType.I2, DType.U2):
            # ml_dtypes converts one element at a time; the low bits of an i8 are the same.
            bits = np.asarray(values).astype(np.int8) & np.int8((1 << to.bits) - 1)
            return np.asarray(bits).view(to.numpy)
        return np.asarray(values).astype(to.numpy)


def dequantize(
    q: Array,
    scale: Array,
    zero: Array | None = None,
    *,
    to: DType = DType.F32,
    axis: int | None = None,
    block: int | None = None,
) -> Array:
    values = _f32(q) if zero is None else _f32(q) - spread(zero, q.shape, axis, block)
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(values * spread(scale, q.shape, axis, block)).astype(to.numpy)


def headroom(to: DType, *, has_zero_point: bool = False) -> float:
    """The share of its range that an f16 scale gives up near the largest f16.

    Rounding the scale, or the zero point, could otherwise dequantize an end to infinity.
    """
    lowest, highest = LIMITS[to]
    return 2.0**-9 + 1 / (highest - lowest) if has_zero_point else 2.0**-10


def _reachable(end: Array, scale_type: DType, share: float) -> Array:
    if scale_type is not DType.F16:
        return _f32(end)
    is_near = np.abs(_f32(end)) > np.float32(F16_LARGEST * (1 - share))
    return np.where(is_near, _f32(end) * np.float32(1 - share), _f32(end))


def _nonzero(scale: Array, dtype: DType) -> Array:
    if dtype is DType.F16:  # Subnormals are coarse: rounding down would clip, or give 0.
        step = np.float32(F16_STEP)
        scale = np.where(scale < F16_NORMAL, np.ceil(scale / step) * step, scale)
    rounded = np.asarray(scale).astype(dtype.numpy)
    return np.where(_f32(rounded) == 0, np.ones((), dtype.numpy), rounded)


def symmetric_scale(amax: Array, to: DType, scale_type: DType = DType.F32) -> Array:
    """The scale that takes `amax` to the highest value of `to`; for f8e8m0, to no more than it."""
    ratio = _reachable(amax, scale_type, headroom(to)) / np.float32(LIMITS[to][1])
    if scale_type is not DType.F8E8M0:
        return _nonzero(ratio, scale_type)
    mantissa, exponent = np.frexp(np.clip(ratio, np.float32(2.0**-127), np.float32(2.0**127)))
    biased = np.where(np.isnan(ratio), 255, exponent - (mantissa == 0.5) + 127)
    return biased.astype(np.uint8).view(scale_type.numpy)


def tensor_scale(amax: Array, to: DType, scale_type: DType = DType.F32) -> Array:
    """The upper of two levels: it lets the largest f8e4m3fn block scale reach `amax`."""
    reach = LIMITS[to][1] * LIMITS[DType.F8E4M3FN][1]
    return _nonzero(_f32(amax) / np.float32(reach), scale_type)


def relative_scale(amax: Array, upper: Array, to: DType, scale_type: DType) -> Array:
    """The lower of two levels: block scales in units of the tensor scale `upper`."""
    step = np.float32(LIMITS[to][1]) * _f32(upper)
    return _nonzero(quantize(amax, step, to=scale_type), scale_type)


def range_scale(high: Array, low: Array, to: DType, scale_type: DType = DType.F32) -> Array:
    """The scale that spreads a range, widened to hold 0, over all of an integer type."""
    lowest, highest = LIMITS[to]
    share = headroom(to, has_zero_point=True)
    high, low = (_reachable(end, scale_type, share) for end in (high, low))
    width = np.maximum(high, 0) - np.minimum(low, 0)
    return _nonzero(width / np.float32(highest - lowest), scale_type)


def zero_point(high: Array, low: Array, to: DType, scale_type: DType = DType.F32) -> Array:
    """The zero point that goes with `range_scale`."""
    scale = _f32(range_scale(high, low, to, scale_type))
    low = _reachable(low, scale_type, headroom(to, has_zero_point=True))
    offset = np.float32(LIMITS[to][0]) - np.minimum(low, 0) / scale
    return quantize(np.asarray(offset), _f32(1.0), to=to)


def reduce_blocks(x: Array, axis: int, block: int, combine: np.ufunc = np.maximum) -> Array:
    """One value for each block along `axis`. The last block may be short."""
    axis %= x.ndim
    count, rest = divmod(x.shape[axis], block)
    full, tail = np.split(x, [count * block], axis)
    grouped = full.reshape(*x.shape[:axis], count, block, *x.shape[axis + 1 :])
    result: Array = combine.reduce(grouped, axis + 1)
    if rest:
        return np.concatenate([result, combine.reduce(tail, axis, keepdims=True)], axis)
    return result


def quantize_blocks(
    x: Array, upper: Array | None = None, *, to: DType, axis: int, block: int, scale_type: DType
) -> tuple[Array, Array]:
    amax = reduce_blocks(np.abs(_f32(x)), axis, block)
    if upper is None:
        scales = steps = symmetric_scale(amax, to, scale_type)
    else:
        scales = relative_scale(amax, upper, to, scale_type)
        steps = dequantize(scales, upper)
    return quantize(x, _f32(steps), to=to, axis=axis, block=block), scales
