"""Ops that change the spatial size: pooling, interpolation and grid sampling."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from ....base.dims import Dim, as_symbol, exact_div, product
from ....base.dtypes import DType
from ....ir.types import dtype_of, tensor
from ..call import Call, Value, rank, replaced, shape
from ..registry import aten
from .convolution import Sizes, per_axis


def _window(count: int, kernel: Sizes, stride: Sizes, padding: Sizes, ceil: bool) -> dict[str, Any]:
    return {
        "kernel_shape": per_axis(kernel, count),
        "strides": per_axis(stride or kernel, count),
        "pads": per_axis(padding, count) * 2,
        "ceil_mode": int(ceil) or None,
    }


def _max_pool(
    count: int,
    c: Call,
    x: Value,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> list[Value]:
    window = _window(count, kernel_size, stride, padding, ceil_mode)
    window["dilations"] = per_axis(dilation, count)
    batched, sizes = c.unsqueeze(x, *range(count + 2 - rank(x))), (1, *c.shape)[-count - 2 :]
    values = c.reshape(c.typed("MaxPool", [batched], c.dtype, sizes, **window), c.shape)
    if len(c.types) == 1:
        return [values]
    # A second op, which goes if the indices are unused: TensorRT's MaxPool has none.
    types = [tensor(c.dtype, sizes), tensor(DType.I64, sizes)]
    indices = c.create("MaxPool", [batched], window, types).results[1]
    return [values, c.reshape(c.apply("Mod", indices, product(shape(x)[-count:]) or 0), c.shape)]


def _average_pool(
    count: int,
    c: Call,
    x: Value,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    if divisor_override and ceil_mode:
        raise c.refuse("divisor_override together with ceil_mode is not supported")
    window = _window(count, kernel_size, stride, padding, ceil_mode)
    window["count_include_pad"] = int(count_include_pad or bool(divisor_override))
    batched, sizes = c.unsqueeze(x, *range(count + 2 - rank(x))), (1, *c.shape)[-count - 2 :]
    y = c.reshape(c.typed("AveragePool", [batched], c.dtype, sizes, **window), c.shape)
    if divisor_override:
        return c.div(c.mul(y, product(window["kernel_shape"]) or 0), divisor_override)
    return y


def adaptive_windows(c: Call, size: Dim, count: Dim) -> Value:
    """`[size, count]`: which positions each of `count` adaptive windows covers."""
    positions, windows = c.unsqueeze(c.iota(size), 1), c.iota(count)
    started = c.op("Less", c.mul(windows, size), c.mul(c.add(positions, 1), count))
    unfinished = c.op("Less", c.mul(positions, count), c.mul(c.add(windows, 1), size))
    return c.op("And", started, unfinished)


def _adaptive(kind: str, count: int, c: Call, x: Value, output_size: Sequence[Dim]) -> Value:
    axes = range(rank(x) - count, rank(x))
    if all(c.shape[axis] == 1 for axis in axes):
        return c.reduce(kind, x, list(axes))
    for axis in axes:
        size, windows = shape(x)[axis], c.shape[axis]
        if (width := exact_div(size, windows)) is not None:
            grouped = c.reshape(x, replaced(shape(x), axis, windows, width))
            x = c.reduce(kind, grouped, [axis + 1], keep=False)
            continue
        covered, x = adaptive_windows(c, size, windows), c.unsqueeze(c.move(x, axis, -1), -1)
        if kind == "ReduceMax":
            x = c.reduce(kind, c.choose(covered, x, float("-inf")), [-2], keep=False)
        else:
            total = c.reduce("ReduceSum", c.choose(covered, x, 0), [-2], keep=False)
            x = c.div(total, c.reduce("ReduceSum", c.cast(covered, DType.I64), [0], keep=False))
        x = c.move(x, -1, axis)
    return x


for _n in (1, 2, 3):
    aten(f"max_pool{_n}d", f"max_pool{_n}d_with_indices")(partial(_max_pool, _n))
    aten(f"avg_pool{_n}d")(partial(_average_pool, _n))
    aten(f"adaptive_avg_pool{_n}d")(partial(_adaptive, "ReduceMean", _n))
    aten(f"_adaptive_avg_pool{_n}d")(partial(_adaptive, "ReduceMean", _n))
    aten(f"adaptive_max_pool{_n}d")(partial(_adaptive, "ReduceMax", _n))


@aten("max_pool2d_with_indices_backward")
def max_pool_backward(c: Call, grad: Value, x: Value, *arguments: Any) -> Value:
    def flat(y: Value) -> Value:
        return c.reshape(y, [*shape(y)[:-2], product(shape(y)[-2:])])

    zeros = flat(c.full(c.shape, 0, c.dtype))
    operands = (zeros, flat(arguments[-1]), flat(grad))
    return c.reshape(c.op("ScatterElements", *operands, axis=-1, reduction="add"), c.shape)


def _spread_back(c: Call, grad: Value, shares: Sequence[Value]) -> Value:
    """Apply a `[size, windows]` matrix to each of the last two axes."""
    return c.op("MatMul", shares[0], c.op("MatMul", grad, c.transpose(shares[1], [1, 0])))


@aten("_adaptive_avg_pool2d_backward")
def adaptive_average_backward(c: Call, grad: Value, x: Value) -> Value:
    pairs = zip(shape(x)[-2:], shape(grad)[-2:], strict=True)
    covers = [c.cast(adaptive_windows(c, size, count), c.dtype) for size, count in pairs]
    return _spread_back(c, grad, [c.div(m, c.reduce("ReduceSum", m, [0])) for m in covers])


@aten("avg_pool2d_backward")
def average_backward(c: Call, grad: Value, x: Value, *options: Any) -> Value:
    kernel, stride, padding, _, count_include_pad, divisor = options
    shares: list[Value] = []
    widths, steps, pads = (per_axis(sizes, 2) for sizes in (kernel, stride or kernel, padding))
    for axis, width, step, pad in zip((-2, -1), widths, steps, pads, strict=True):
        size = shape(x)[axis]
        starts = c.sub(c.mul(c.iota(shape(grad)[axis]), step), pad)
        offsets = c.sub(c.unsqueeze(c.iota(size), 1), starts)
        inside = c.op("And", c.apply("GreaterOrEqual", offsets, 0), c.apply("Less", offsets, width))
        cover = c.cast(inside, c.dtype)
        counts = c.reduce("ReduceSum", cover, [0])
        if count_include_pad:
            counts = c.apply("Min", width, c.sub(size + pad, starts))
        shares.append(cover if divisor else c.div(cover, counts))
    return c.scaled(_spread_back(c, grad, shares), 1 / (divisor or 1))


def _factors(c: Call, scales: Sequence[Any]) -> list[float | None]:
    """The scale factor of each spatial axis. Overloads give them as one list, or one by one."""
    listed = cast("list[float | None]", scales[0]) if scales and type(scales[0]) is list else scales
    return [*listed, *[None] * len(c.shape)][: len(c.shape) - 2]


def _scaled_length(c: Call, size: Dim, factor: float) -> Value:
    return c.cast(c.apply("Mul", size, factor, dtype=DType.F64), DType.I64)


def _nearest(offset: float, c: Call, x: Value, output_size: Any, *scales: Any) -> Value:
    """A Gather on each axis, at positions that round in f32 exactly as torch's do."""
    for axis, factor in enumerate(_factors(c, scales), 2):
        size, length = shape(x)[axis], c.shape[axis]
        if factor and (as_symbol(length) or "").startswith("?"):  # No tensor has this size yet.
            c.as_size(_scaled_length(c, size, factor), length)
        ratio = 1 / factor if factor else c.apply("Div", size, length, dtype=DType.F32)
        centres = c.add(c.cast(c.iota(length), DType.F32), offset)
        positions = c.cast(c.op("Floor", c.mul(centres, ratio)), DType.I64)
        x = c.op("Gather", x, c.apply("Min", positions, size - 1), axis=axis)
    return x


def _smooth(
    mode: str,
    antialias: int,
    c: Call,
    x: Value,
    output_size: Any,
    align_corners: bool,
    *scales: Any,
) -> Value:
    if not c.dtype.is_float:
        raise c.refuse("torch interpolates integers in fixed point; convert them to floats first")
    if antialias and align_corners:
        raise c.refuse("antialias together with align_corners is not supported")
    factors = _factors(c, scales)
    options = {
        "mode": mode,
        "coordinate_transformation_mode": "align_corners" if align_corners else "half_pixel",
        "antialias": antialias or None,
        "cubic_coeff_a": -0.5 if antialias else None,
        "exclude_outside": antialias or None,
    }
    if align_corners or not all(factors):
        return c.typed("Resize", [x, None, None, c.shape], c.dtype, c.shape, **options)
    # torch multiplies a length by its factor in f64, and ONNX in f32. A factor that is rounded up
    # gives at least torch's length, and the surplus is cut off.
    exact = np.array([1, 1, *cast("list[float]", factors)], np.float64)
    rounded = exact.astype(np.float32)
    rounded = np.where(rounded < exact, np.nextafter(rounded, np.float32(np.inf)), rounded)
    inputs = [x, None, c.constant(rounded)]
    if (rounded == exact).all():
        return c.typed("Resize", inputs, c.dtype, c.shape, **options)
    y = c.op("Resize", *inputs, **options)
    for axis, factor in enumerate(exact.tolist()[2:], 2):
        size, length = shape(x)[axis], c.shape[axis]
        if not isinstance(size, int):
            length = _scaled_length(c, size, factor)
        if shape(y)[axis] != length:
            sizes = replaced(shape(y), axis, c.shape[axis])
            y = c.typed("Slice", [y, [0], c.vector([length]), [axis]], c.dtype, sizes)
    return y


for _n in (1, 2, 3):
    aten(f"upsample_nearest{_n}d")(partial(_nearest, 0.0))
    aten(f"_upsample_nearest_exact{_n}d")(partial(_nearest, 0.5))
for _name in ("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"):
    aten(_name)(partial(_smooth, "linear", 0))
aten("upsample_bicubic2d")(partial(_smooth, "cubic", 0))
aten("_upsample_bilinear2d_aa")(partial(_smooth, "linear", 1))
aten("_upsample_bicubic2d_aa")(partial(_smooth, "cubic", 1))


@aten("grid_sampler", "grid_sampler_2d")
def grid_sample(c: Call, x: Value, grid: Value, mode: int, padding: int, corners: bool) -> Value:
    if (mode, padding) == (1, 2):
        # torch reflects a position before it rounds it, and onnxruntime after, which moves a tie.
        phase = c.apply("Mod", c.op("Abs", c.add(c.wide(grid), 1)), 4, fmod=1)
        x, grid, padding = c.wide(x), c.sub(1, c.op("Abs", c.sub(phase, 2))), 1
    options = {
        "mode": ("linear", "nearest", "cubic")[mode],
        "padding_mode": ("zeros", "border", "reflection")[padding],
        "align_corners": int(corners),
    }
    return c.typed("GridSample", [x, grid], dtype_of(x), c.shape, **options)
