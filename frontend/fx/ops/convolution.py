"""Convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ....base.dims import Dim, estimate
from ....ir.types import dtype_of
from ..call import Call, Value, rank, shape
from ..registry import aten

Sizes = int | Sequence[int]


def per_axis(sizes: Sizes, count: int) -> list[int]:
    """torch lets one number stand for every spatial axis."""
    written = [sizes] if isinstance(sizes, int) else list(sizes)
    return written * count if len(written) == 1 else written


def _convolve(
    c: Call, kind: str, operands: Sequence[Value | None], sizes: Sequence[Dim], **attributes: Any
) -> Value:
    x, weight, *bias = (c.cast(value, c.dtype) for value in operands if value is not None)
    extra = rank(weight) - rank(x)  # The batch axis is optional.
    inputs = [c.unsqueeze(x, *range(extra)), weight, *bias]
    y = c.typed(kind, inputs, dtype_of(x), [*[1] * extra, *sizes], **attributes)
    return c.reshape(y, sizes)


@aten("conv1d", "conv2d", "conv3d")
def conv(
    c: Call,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Value:
    count = rank(weight) - 2
    dilations = per_axis(dilation, count)
    if padding == "same":
        totals = [(estimate(k) - 1) * d for k, d in zip(shape(weight)[2:], dilations, strict=True)]
        pads = [*(total // 2 for total in totals), *(total - total // 2 for total in totals)]
    else:
        pads = per_axis(0 if isinstance(padding, str) else padding, count) * 2
    options = {"strides": per_axis(stride, count), "pads": pads, "dilations": dilations}
    return _convolve(c, "Conv", [x, weight, bias], c.shape, group=groups, **options)


@aten("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def conv_transpose(
    c: Call,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Value:
    count = rank(weight) - 2
    options = {
        "strides": per_axis(stride, count),
        "pads": per_axis(padding, count) * 2,
        "dilations": per_axis(dilation, count),
        "output_padding": per_axis(output_padding, count),
    }
    extras, pads = options["output_padding"], per_axis(padding, count)
    if all(extra < step for extra, step in zip(extras, options["strides"], strict=True)):
        return _convolve(c, "ConvTranspose", [x, weight, bias], c.shape, group=groups, **options)
    # onnxruntime takes less output padding than the stride, so the far edges are cut by a Pad.
    ends = [extra - pad for extra, pad in zip(extras, pads, strict=True)]
    space = [size - end for size, end in zip(c.shape[-count:], ends, strict=True)]
    options |= {"pads": [*pads, *[0] * count], "output_padding": [0] * count}
    sizes = [*c.shape[:-count], *space]
    y = _convolve(c, "ConvTranspose", [x, weight], sizes, group=groups, **options)
    y = c.op("Pad", y, [*[0] * count, *ends], None, list(range(-count, 0)))
    return y if bias is None else c.add(y, c.unsqueeze(c.cast(bias, c.dtype), *range(1, count + 1)))


@aten("convolution", "_convolution")
def convolution(c: Call, x: Value, weight: Value, bias: Value | None, *options: Any) -> Value:
    stride, padding, dilation, transposed, output_padding, groups = options[:6]
    if transposed:
        return conv_transpose(c, x, weight, bias, stride, padding, output_padding, groups, dilation)
    return conv(c, x, weight, bias, stride, padding, dilation, groups)


@aten("convolution_backward")
def convolution_backward(
    c: Call, grad: Value, x: Value, weight: Value, bias_sizes: Any, *options: Any
) -> list[Value | None]:
    stride, padding, dilation, transposed, _, groups, wanted = options
    count = rank(weight) - 2
    strides, pads, dilations = (per_axis(sizes, count) for sizes in (stride, padding, dilation))
    window = {"strides": strides, "pads": pads * 2, "dilations": dilations, "group": groups}
    results: list[Value | None] = [None] * 3
    if wanted[0] and transposed:
        results[0] = _leading(c, c.op("Conv", grad, weight, **window), shape(x))
    elif wanted[0]:
        # Leaving the far edges uncropped, and padding them, restores what a stride skipped.
        spread = c.op("ConvTranspose", grad, weight, **{**window, "pads": [*pads, *[0] * count]})
        padded = c.op("Pad", spread, [*[0] * (count + 4), *strides])
        results[0] = _leading(c, padded, shape(x))
    if wanted[1]:
        signal, kernel = (grad, x) if transposed else (x, grad)
        window |= {"strides": dilations, "dilations": strides}
        results[1] = _correlate(c, signal, kernel, shape(weight), window)
    if wanted[2]:
        results[2] = c.reduce("ReduceSum", grad, [0, *range(2, count + 2)], keep=False)
    return results


def _leading(c: Call, x: Value, sizes: Sequence[Dim]) -> Value:
    return c.typed("Slice", [x, [0] * len(sizes), sizes], dtype_of(x), sizes)


def _correlate(
    c: Call, x: Value, grad: Value, sizes: Sequence[Dim], window: dict[str, Any]
) -> Value:
    """A kernel's gradient: a convolution in which batch and channels change places."""
    (batch, channels, *space), groups = shape(x), window["group"]
    grouped = c.move(c.move(c.reshape(x, [batch, groups, channels // groups, *space]), 2, 0), 1, 2)
    signal = c.reshape(grouped, [channels // groups, groups * batch, *space])
    return _leading(c, c.move(c.op("Conv", signal, c.move(grad, 0, 1), **window), 0, 1), sizes)


@aten("im2col")
def im2col(
    c: Call, x: Value, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes
) -> Value:
    x = c.op("Pad", x, per_axis(padding, 2) * 2, None, [-2, -1])
    lead = rank(x) - 2
    widths, gaps, steps = (per_axis(sizes, 2) for sizes in (kernel, dilation, stride))
    for axis, width, gap, step in zip((lead, lead + 2), widths, gaps, steps, strict=True):
        starts = c.scaled(c.iota((shape(x)[axis] - gap * (width - 1) - 1) // step + 1), step)
        offsets = c.unsqueeze(c.scaled(c.iota(width), gap), 1)
        x = c.op("Gather", x, c.add(offsets, starts), axis=axis)
    return c.reshape(c.move(x, lead + 2, lead + 1), c.shape)


@aten("col2im")
def col2im(c: Call, x: Value, output_size: Any, kernel: Sizes, *options: Sizes) -> Value:
    dilations, pads, strides = (per_axis(sizes, 2) for sizes in options)
    inputs = [c.unsqueeze(x, *range(3 - rank(x))), c.shape[-2:], per_axis(kernel, 2)]
    window = {"dilations": dilations, "pads": pads * 2, "strides": strides}
    return c.reshape(c.typed("Col2Im", inputs, c.dtype, (1, *c.shape)[-4:], **window), c.shape)
