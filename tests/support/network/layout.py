"""The layers that make, pick and move elements."""

import numpy as np

from .layers import Undefined, Unjudged, along, array_of, axes_of, evaluates, setting, wide


@evaluates("IDENTITY")
@evaluates("CONDITIONAL_INPUT", "IfConditionalInput")
def _identity(_, x):
    return x


@evaluates("CAST")
def _cast(_, x):
    return wide(x)


@evaluates("CONSTANT")
def _constant(layer):
    return array_of(layer.weights).reshape(setting(layer.shape))


@evaluates("SHAPE")
def _shape(_, x):
    return np.int64(x.shape)


@evaluates("FILL")
def _fill(layer, shape=None, start=None, steps=None):
    if layer.operation.name != "LINSPACE":
        raise Unjudged("random numbers")
    shape = setting(layer.shape) if shape is None else shape.tolist()
    start, steps = (layer.alpha, [layer.beta]) if start is None else (wide(start), wide(steps))
    return start + np.tensordot(steps, np.indices(shape), 1)


@evaluates("SHUFFLE")
def _shuffle(layer, x, shape=None):
    x = x.transpose([layer.first_transpose[axis] for axis in range(x.ndim)])
    shape = setting(layer.reshape_dims) if shape is None else shape.tolist()
    if shape is not None:
        copies = layer.zero_is_placeholder
        x = x.reshape([x.shape[i] if copies and not n else n for i, n in enumerate(shape)])
    return x.transpose([layer.second_transpose[axis] for axis in range(x.ndim)])


@evaluates("SQUEEZE")
def _squeeze(_, x, axes=None):
    return x.squeeze(None if axes is None else tuple(axes.flat))


@evaluates("UNSQUEEZE")
def _unsqueeze(_, x, axes):
    return np.expand_dims(x, tuple(axes.flat))


@evaluates("CONCATENATION")
def _concatenation(layer, *pieces):
    return np.concatenate(pieces, layer.axis)


@evaluates("SELECT")
def _select(_, condition, chosen, other):
    return np.where(condition, chosen, other)


@evaluates("SLICE")
def _slice(layer, x, starts=None, sizes=None, strides=None, fill=None, axes=None):
    given = {"start": starts, "shape": sizes, "stride": strides, "axes": axes}
    *columns, axes = (
        setting(getattr(layer, k)) if v is None else list(v) for k, v in given.items()
    )
    mode = layer.mode.name
    for axis, start, size, stride in zip(axes or range(x.ndim), *columns, strict=True):
        if size < 0:
            raise Undefined("a slice of negative size")
        places, length = start + stride * np.arange(size), x.shape[axis]
        inside = (places >= 0) & (places < length)
        if mode == "FILL":
            edge = np.full((*x.shape[:axis], 1, *x.shape[axis:][1:]), 0 if fill is None else fill)
            x, places = (
                np.concatenate([x, edge.astype(x.dtype)], axis),
                np.where(inside, places, -1),
            )
        elif mode == "CLAMP":
            places = places.clip(0, length - 1)
        elif mode == "WRAP":
            places %= length
        elif mode == "REFLECT":
            places = length - 1 - abs(places % max(2 * length - 2, 1) - length + 1)
        elif not inside.all():
            raise Undefined("a slice out of bounds")
        x = x.take(places, axis)
    return x


def _by_elements(indices, axis):
    places = list(np.indices(indices.shape, sparse=True))
    places[axis] = indices
    return tuple(places)


@evaluates("GATHER")
def _gather(layer, x, indices):
    mode, batch, stated = layer.mode.name, layer.num_elementwise_dims, layer.get_input(0).shape
    axes = range(batch, batch + indices.shape[-1]) if mode == "ND" else [layer.axis]
    if (indices < 0).any() and any(stated[axis] < 0 for axis in axes):
        raise Undefined("a negative index into a dynamic axis")
    if mode == "ND":
        outer = np.indices(indices.shape[:-1], sparse=True)[:batch]
        return x[(*outer, *np.moveaxis(indices, -1, 0))]
    return (
        x[_by_elements(indices, layer.axis)] if mode == "ELEMENT" else x.take(indices, layer.axis)
    )


@evaluates("SCATTER")
def _scatter(layer, x, indices, updates):
    if (indices < 0).any():
        raise Undefined("a negative index in a scatter")
    y, is_nd = x.copy(), layer.mode.name == "ND"
    y[tuple(np.moveaxis(indices, -1, 0)) if is_nd else _by_elements(indices, layer.axis)] = updates
    return y


@evaluates("KV_CACHE_UPDATE", "KVCacheUpdate")
def _cache_update(_, cache, update, starts):
    cache = cache.copy()
    for row, new, start in zip(cache, update, starts, strict=True):
        row[:, start : start + new.shape[1]] = new[:, : row.shape[1] - start]
    return cache


@evaluates("ONE_HOT")
def _one_hot(layer, indices, values, depth):
    indices = np.expand_dims(np.where(indices < 0, indices + depth, indices), layer.axis)
    return np.where(indices == along(np.arange(depth), layer.axis, indices.ndim), *values[::-1])


@evaluates("NON_ZERO")
def _non_zero(_, x):
    return np.argwhere(x).T


@evaluates("TOPK", "TopK")
def _top_k(layer, x, count=None):
    """TensorRT does not say which of equal elements comes first; here the first does."""
    [axis], count = axes_of(layer.axes), layer.k if count is None else count.item()
    ranks = np.unique(wide(x), return_inverse=True)[1].reshape(x.shape)
    order = np.argsort(-ranks if layer.op.name == "MAX" else ranks, axis, kind="stable")
    order = order.take(range(count), axis)
    return [np.take_along_axis(x, order, axis), order]


@evaluates("REVERSE_SEQUENCE")
def _reverse_sequence(layer, x, lengths):
    y = x.copy()
    rows = np.moveaxis(y, (layer.batch_axis, layer.sequence_axis), (0, 1))
    for row, length in zip(rows, lengths, strict=True):
        row[:length] = row[:length][::-1].copy()
    return y
