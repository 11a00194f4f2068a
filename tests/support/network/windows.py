"""Convolutions, pools and resampling."""

import math

import numpy as np
from onnx import helper
from onnx.reference import ReferenceEvaluator

from .layers import along, array_of, evaluates, setting, wide


def _paddings(layer, totals):
    """For each spatial axis, the padding before and after. `totals` are for the SAME modes."""
    mode = layer.padding_mode.name
    if not mode.startswith("SAME"):
        return list(zip(layer.pre_padding, layer.post_padding, strict=True))
    return [(n // 2, n - n // 2)[:: 1 if mode == "SAME_UPPER" else -1] for n in totals]


def _taps(layer, x, kernel, dilations, padding=0.0, beyond=0.0):
    """For each place in the kernel, what it covers in all windows. `beyond` follows the padding."""
    lengths, strides = np.array(x.shape[-len(kernel) :]), np.array(layer.stride_nd)
    reach = (np.array(kernel) - 1) * dilations + 1
    pads = _paddings(layer, ((-(-lengths // strides) - 1) * strides + reach - lengths).clip(0))
    rounded = np.ceil if layer.padding_mode.name == "EXPLICIT_ROUND_UP" else np.floor
    counts = rounded((lengths + np.sum(pads, 1) - reach) / strides).astype(int) + 1
    outer = [(0, 0)] * (x.ndim - len(kernel))
    x = np.pad(x, [*outer, *pads], constant_values=padding)
    x = np.pad(x, [*outer, *((0, stride) for stride in strides)], constant_values=beyond)
    for place in np.ndindex(*kernel):
        starts = np.multiply(place, dilations)
        yield place, x[..., *map(slice, starts, starts + (counts - 1) * strides + 1, strides)]


def _with_bias(layer, y, bias):
    bias = wide(array_of(layer.bias) if bias is None else bias)
    return y + along(bias, 1, y.ndim) if bias.size else y


@evaluates("CONVOLUTION")
def _convolution(layer, x, weights=None, bias=None):
    kernel, groups = setting(layer.kernel_size_nd), layer.num_groups
    weights = wide(array_of(layer.kernel) if weights is None else weights)
    weights = weights.reshape(groups, layer.num_output_maps // groups, -1, *kernel)
    x = wide(x).reshape(len(x), groups, -1, *x.shape[2:])
    taps = _taps(layer, x, kernel, setting(layer.dilation_nd))
    y = sum(np.einsum("goc,ngc...->ngo...", weights[..., *place], tap) for place, tap in taps)
    return _with_bias(layer, y.reshape(len(y), -1, *y.shape[3:]), bias)


@evaluates("DECONVOLUTION")
def _deconvolution(layer, x, weights=None, bias=None):
    kernel, groups = setting(layer.kernel_size_nd), layer.num_groups
    weights = wide(array_of(layer.kernel) if weights is None else weights)
    weights = weights.reshape(groups, -1, layer.num_output_maps // groups, *kernel)
    strides, dilations = np.array(layer.stride_nd), np.array(layer.dilation_nd)
    spans, reach = (np.array(x.shape[2:]) - 1) * strides + 1, (np.array(kernel) - 1) * dilations + 1
    x = wide(x).reshape(len(x), groups, -1, *x.shape[2:])
    y = np.zeros((len(x), groups, weights.shape[2], *(spans + reach - 1)))
    for place in np.ndindex(*kernel):
        starts, part = place * dilations, np.einsum("gco,ngc...->ngo...", weights[..., *place], x)
        y[..., *map(slice, starts, starts + spans, strides)] += part
    y = _cropped(y, _paddings(layer, (reach - strides).clip(0)))
    return _with_bias(layer, y.reshape(len(y), -1, *y.shape[3:]), bias)


def _cropped(x, amounts):
    """`x` less some elements at both ends of its last axes. A negative amount adds zeros."""
    amounts = np.array([(0, 0)] * (x.ndim - len(amounts)) + list(amounts))
    x, cuts = np.pad(x, (-amounts).clip(0)), amounts.clip(0)
    return x[*map(slice, cuts[:, 0], x.shape - cuts[:, 1])]


@evaluates("PADDING")
def _padding(layer, x):
    return _cropped(x, -np.transpose([list(layer.pre_padding_nd), list(layer.post_padding_nd)]))


@evaluates("POOLING")
def _pooling(layer, x):
    def windows(values, *fills):
        return [tap for _, tap in _taps(layer, values, setting(layer.window_size_nd), 1, *fills)]

    if layer.type.name == "MAX":
        return np.max(windows(x.astype(np.float64), -np.inf, -np.inf), 0)
    counted = windows(np.ones(x.shape), 0 if layer.average_count_excludes_padding else 1)
    return sum(windows(wide(x))) / sum(counted)


_ROUNDINGS = {
    "CEIL": np.ceil,
    "FLOOR": np.floor,
    "HALF_DOWN": lambda x: np.ceil(x - 0.5),
    "HALF_UP": lambda x: np.floor(x + 0.5),
}


def _origins(layer, length, count):
    """Where each result lies in the input. Lengths decide that, and the scales do not."""
    places, how = np.arange(count), layer.coordinate_transformation.name
    if count == 1 and layer.selector_for_single_pixel.name == "UPPER":
        return np.zeros(1)
    if how == "ALIGN_CORNERS":
        return places * (length - 1) / max(count - 1, 1)
    return (places + 0.5) * length / count - 0.5 if how == "HALF_PIXEL" else places * length / count


def _interpolation(layer, length, count):
    """The weight of each input in each result."""
    origins, places = _origins(layer, length, count)[:, None], np.arange(-2, length + 3)
    gap, a = abs(origins - places), layer.cubic_coeff
    if layer.resize_mode.name == "NEAREST":
        weights = 1.0 * (_ROUNDINGS[layer.nearest_rounding.name](origins) == places)
    elif layer.resize_mode.name == "LINEAR":
        weights = (1 - gap).clip(0)
    else:
        near, far = np.polyval([a + 2, -a - 3, 0, 1], gap), a * np.polyval([1, -5, 8, -4], gap)
        weights = np.select([gap <= 1, gap < 2], [near, far])
        if layer.exclude_outside:
            weights *= (places >= 0) & (places < length)
            weights /= weights.sum(1, keepdims=True)
    return weights @ np.eye(length)[places.clip(0, length - 1)]


@evaluates("RESIZE")
def _resize(layer, x, shape=None):
    if shape is None and len(layer.scales):
        shape = [math.floor(n) for n in np.float32(layer.scales) * np.float32(x.shape)]
    for axis, count in enumerate(setting(layer.shape) if shape is None else shape):
        weights = _interpolation(layer, x.shape[axis], count)
        x = np.moveaxis(np.tensordot(weights, wide(x), (1, axis)), 0, axis)
    return x


@evaluates("GRID_SAMPLE")
def _grid_sample(layer, x, grid):
    paddings = {"CLAMP": "border", "FILL": "zeros", "REFLECT": "reflection"}
    node = helper.make_node(
        "GridSample",
        ["x", "grid"],
        ["y"],
        align_corners=int(layer.align_corners),
        mode=layer.interpolation_mode.name.lower(),
        padding_mode=paddings[layer.sample_mode.name],
    )
    return ReferenceEvaluator(node).run(None, {"x": wide(x), "grid": wide(grid)})[0]
