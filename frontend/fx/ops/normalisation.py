"""Layer, RMS, group, instance and batch normalisation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ....base.dims import Dim, product
from ....base.dtypes import DType
from ....ir.types import dtype_of
from ..call import Call, Value, rank, shape
from ..importer import ImporterCall
from ..registry import aten
from .reduction import moments
from .unary import rsqrt


def last_axes(x: Value, count: int) -> list[int]:
    return list(range(rank(x) - count, rank(x)))


def per_channel(c: Call, vector: Value, x: Value) -> Value:
    return c.unsqueeze(vector, *range(1, rank(x) - 1))


def _affine(c: Call, y: Value, weight: Value | None, bias: Value | None) -> Value:
    y = y if weight is None else c.mul(y, per_channel(c, weight, y))
    return y if bias is None else c.add(y, per_channel(c, bias, y))


@aten("layer_norm")
def layer_norm(
    c: Call,
    x: Value,
    normalized_shape: Sequence[Dim],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Value:
    dtype = c.promote(*filter(None, (x, weight, bias)))
    weight = weight or c.full(normalized_shape, 1, dtype)
    operands = filter(None, (x, weight, bias))
    options = {"axis": -len(normalized_shape), "epsilon": float(eps)}
    return c.apply("LayerNormalization", *operands, dtype=dtype, **options)


@aten("native_layer_norm")
def native_layer_norm(
    c: Call, x: Value, sizes: Sequence[Dim], weight: Value | None, bias: Value | None, eps: float
) -> list[Value]:
    mean, _, spread = moments(c, x, last_axes(x, len(sizes)))
    return [layer_norm(c, x, sizes, weight, bias, eps), mean, rsqrt(c, c.add(spread, eps))]


@aten("rms_norm")
def rms_norm(
    c: Call,
    x: Value,
    normalized_shape: Sequence[Dim],
    weight: Value | None = None,
    eps: float | None = None,
) -> Value:
    default = 2.0**-52 if dtype_of(x) is DType.F64 else 2.0**-23  # The machine epsilon.
    options = {"axis": -len(normalized_shape), "epsilon": float(default if eps is None else eps)}
    weight = weight or c.full(normalized_shape, 1, dtype_of(x))
    return c.apply("RMSNormalization", x, weight, dtype=c.promote(x, weight), **options)


def _group_statistics(c: Call, x: Value, groups: Dim, eps: float) -> list[Value]:
    batch, channels, *rest = shape(x)
    grouped = c.reshape(x, [batch, groups, product([channels // groups, *rest])])
    mean, centred, spread = moments(c, grouped, [2])
    scale = rsqrt(c, c.add(spread, eps))
    return [c.reshape(c.mul(centred, scale), shape(x)), mean, scale]


@aten("group_norm")
def group_norm(
    c: Call,
    x: Value,
    num_groups: int,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Value:
    return _affine(c, _group_statistics(c, x, num_groups, eps)[0], weight, bias)


@aten("native_group_norm")
def native_group_norm(
    c: Call, x: Value, weight: Value | None, bias: Value | None, *sizes: Any
) -> list[Value]:
    *_, groups, eps = sizes
    y, *statistics = _group_statistics(c, x, groups, eps)
    return [_affine(c, y, weight, bias), *(c.reshape(s, c.shape_at(1)) for s in statistics)]


@aten("instance_norm")
def instance_norm(
    c: ImporterCall,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value | None,
    variance: Value | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool = True,
) -> Value:
    if not use_input_stats:
        return batch_norm(c, x, weight, bias, mean, variance, False, momentum, eps)[0]
    if mean is not None:
        raise c.refuse("it updates running statistics; call eval() on the module")
    return _affine(c, _group_statistics(c, x, shape(x)[1], eps)[0], weight, bias)


@aten("batch_norm", "native_batch_norm", "_native_batch_norm_legit.default")
@aten("_native_batch_norm_legit_functional")
def batch_norm(
    c: ImporterCall,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value | None,
    variance: Value | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool = True,
) -> list[Value]:
    """The result, the batch's mean and inverse deviation, and the new running statistics."""
    channels = [shape(x)[1]]
    if not training and mean is not None and variance is not None:
        dtype = c.promote(x, mean)
        weight, bias = weight or c.full(channels, 1, dtype), bias or c.full(channels, 0, dtype)
        operands = (x, weight, bias, mean, variance)
        y = c.apply("BatchNormalization", *operands, dtype=dtype, epsilon=float(eps))
        unused = [c.full(c.shape_at(index), 0, dtype) for index in range(1, len(c.types))[:2]]
        return [y, *unused, mean, variance]
    axes = [0, *range(2, rank(x))]
    centre, centred, spread = moments(c, x, axes)
    scale = rsqrt(c, c.add(spread, eps))
    results = [_affine(c, c.mul(centred, scale), weight, bias)]
    results += [c.reshape(statistic, channels) for statistic in (centre, scale)]
    count = product(shape(x)[axis] for axis in axes) or 0
    unbiased = c.div(c.mul(spread, count), count - 1)
    for argument, old, new in ((3, mean, centre), (4, variance, unbiased)):
        if old is not None:
            kept = c.mul(old, 1 - momentum)
            results.append(c.add(kept, c.mul(c.reshape(new, channels), momentum)))
            if "functional" not in c.node.target:
                c.importer.write(c, argument, results[-1])
    return results


@aten("_native_batch_norm_legit_no_training")
def frozen_batch_norm(c: ImporterCall, x: Value, *arguments: Any) -> list[Value]:
    weight, bias, mean, variance, momentum, eps = arguments
    return batch_norm(c, x, weight, bias, mean, variance, False, momentum, eps)


@aten("_native_batch_norm_legit.no_stats")
def stateless_batch_norm(c: ImporterCall, x: Value, *arguments: Any) -> list[Value]:
    weight, bias, training, momentum, eps = arguments
    return batch_norm(c, x, weight, bias, None, None, training, momentum, eps)


@aten("_weight_norm", "_weight_norm_interface")
def weight_norm(c: Call, v: Value, g: Value, dim: int = 0) -> list[Value]:
    """The norm is over every axis but `dim`, and for -1 over all of them."""
    axes = [axis for axis in range(rank(v)) if axis != dim]
    norms = c.op("Sqrt", c.reduce("ReduceSum", c.mul(v, v), axes))
    return [c.mul(v, c.div(g, norms)), norms]
