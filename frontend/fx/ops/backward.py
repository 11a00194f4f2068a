"""The backward ops of activations, norms, embeddings and slices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ....base.dims import Dim, product
from ..call import Call, Value, rank, shape
from ..registry import aten
from .indexing import flatten
from .normalisation import last_axes, per_channel
from .scatter import index_add
from .slicing import select_scatter, slice_scatter
from .unary import rsqrt


@aten("threshold_backward")
def threshold_backward(c: Call, grad: Value, x: Value, threshold: float) -> Value:
    return c.choose(c.apply("LessOrEqual", x, threshold), 0, grad)


@aten("hardtanh_backward")
def hardtanh_backward(c: Call, grad: Value, x: Value, low: float, high: float) -> Value:
    return c.choose(c.op("And", c.apply("Greater", x, low), c.apply("Less", x, high)), grad, 0)


@aten("leaky_relu_backward")
def leaky_relu_backward(c: Call, grad: Value, x: Value, slope: float, is_result: bool) -> Value:
    return c.choose(c.apply("Greater", x, 0), grad, c.mul(grad, slope))


@aten("sigmoid_backward")
def sigmoid_backward(c: Call, grad: Value, y: Value) -> Value:
    return c.mul(grad, c.mul(y, c.sub(1, y)))


@aten("tanh_backward")
def tanh_backward(c: Call, grad: Value, y: Value) -> Value:
    return c.mul(grad, c.sub(1, c.mul(y, y)))


@aten("silu_backward")
def silu_backward(c: Call, grad: Value, x: Value) -> Value:
    gate = c.op("Sigmoid", x)
    return c.mul(grad, c.mul(gate, c.add(1, c.mul(x, c.sub(1, gate)))))


@aten("softplus_backward")
def softplus_backward(c: Call, grad: Value, x: Value, beta: float, threshold: float) -> Value:
    x = c.scaled(x, beta)
    return c.choose(c.apply("Greater", x, threshold), grad, c.mul(grad, c.op("Sigmoid", x)))


@aten("gelu_backward")
def gelu_backward(c: Call, grad: Value, x: Value, approximate: str = "none") -> Value:
    x = c.wide(x)
    square, root = c.mul(x, x), math.sqrt(2 / math.pi)
    if approximate == "tanh":
        odd = c.op("Tanh", c.mul(x, c.add(root, c.mul(square, 0.044715 * root))))
        slope = tanh_backward(c, c.add(root, c.mul(square, 3 * 0.044715 * root)), odd)
    else:
        odd = c.op("Erf", c.mul(x, math.sqrt(0.5)))
        slope = c.mul(c.op("Exp", c.mul(square, -0.5)), root)
    return c.mul(grad, c.mul(c.add(c.add(odd, 1), c.mul(x, slope)), 0.5))


@aten("native_dropout_backward")
def dropout_backward(c: Call, grad: Value, mask: Value, scale: float) -> Value:
    return c.choose(mask, c.scaled(grad, scale), 0)


@aten("_softmax_backward_data")
def softmax_backward(c: Call, grad: Value, y: Value, dim: int, dtype: Any) -> Value:
    grad = c.wide(grad)
    return c.mul(y, c.sub(grad, c.reduce("ReduceSum", c.mul(grad, y), [dim])))


@aten("_log_softmax_backward_data")
def log_softmax_backward(c: Call, grad: Value, y: Value, dim: int, dtype: Any) -> Value:
    grad = c.wide(grad)
    return c.sub(grad, c.mul(c.op("Exp", c.wide(y)), c.reduce("ReduceSum", grad, [dim])))


def _through_norm(c: Call, grad: Value, normal: Value, scale: Value, axes: Sequence[int]) -> Value:
    """The gradient of `x`, given that of `normal = (x - mean(x)) * scale`."""
    along = c.mul(normal, c.reduce("ReduceMean", c.mul(grad, normal), axes))
    return c.mul(c.sub(c.sub(grad, c.reduce("ReduceMean", grad, axes)), along), scale)


def _affine_grads(c: Call, grad: Value, normal: Value, axes: Sequence[int]) -> list[Value]:
    return [c.reduce("ReduceSum", term, axes, keep=False) for term in (c.mul(grad, normal), grad)]


@aten("native_layer_norm_backward")
def layer_norm_backward(
    c: Call, grad: Value, x: Value, sizes: Sequence[Dim], mean: Value, scale: Value, *rest: Any
) -> list[Value]:
    grad, weight = c.wide(grad), rest[0]
    normal = c.mul(c.sub(c.wide(x), mean), scale)
    inner = grad if weight is None else c.mul(grad, weight)
    x_grad = _through_norm(c, inner, normal, scale, last_axes(x, len(sizes)))
    return [x_grad, *_affine_grads(c, grad, normal, range(rank(x) - len(sizes)))]


@aten("native_group_norm_backward")
def group_norm_backward(
    c: Call, grad: Value, x: Value, mean: Value, scale: Value, weight: Value | None, *sizes: Any
) -> list[Value]:
    grouped = [*shape(mean), (product(shape(x)[1:]) or 0) // shape(mean)[1]]
    grad, mean, scale = c.wide(grad), c.unsqueeze(mean, 2), c.unsqueeze(scale, 2)
    normal = c.mul(c.sub(c.reshape(c.wide(x), grouped), mean), scale)
    inner = grad if weight is None else c.mul(grad, per_channel(c, weight, x))
    x_grad = c.reshape(_through_norm(c, c.reshape(inner, grouped), normal, scale, [2]), shape(x))
    return [x_grad, *_affine_grads(c, grad, c.reshape(normal, shape(x)), [0, *range(2, rank(x))])]


@aten("native_batch_norm_backward")
def batch_norm_backward(
    c: Call, grad: Value, x: Value, weight: Value | None, *rest: Any
) -> list[Value]:
    running_mean, running_variance, mean, scale, training, eps, _ = rest
    if not training:
        mean, scale = running_mean, rsqrt(c, c.add(running_variance, eps))
    grad, axes, scale = c.wide(grad), [0, *range(2, rank(x))], per_channel(c, scale, x)
    normal = c.mul(c.sub(c.wide(x), per_channel(c, mean, x)), scale)
    inner = grad if weight is None else c.mul(grad, per_channel(c, weight, x))
    x_grad = _through_norm(c, inner, normal, scale, axes) if training else c.mul(inner, scale)
    return [x_grad, *_affine_grads(c, grad, normal, axes)]


@aten("embedding_dense_backward")
def embedding_backward(
    c: Call, grad: Value, indices: Value, count: Dim, padding_idx: int, by_frequency: bool
) -> Value:
    if by_frequency:
        raise c.refuse("scale_grad_by_freq is not supported")
    indices = flatten(c, indices)
    rows = c.reshape(grad, [*shape(indices), c.shape[1]])
    if padding_idx >= 0:
        rows = c.choose(c.unsqueeze(c.apply("Equal", indices, padding_idx), 1), 0, rows)
    return index_add(c, c.full(c.shape, 0, c.dtype), 0, indices, rows)


@aten("slice_backward")
def slice_backward(c: Call, grad: Value, sizes: Any, *bounds: Any) -> Value:
    return slice_scatter(c, c.full(c.shape, 0, c.dtype), grad, *bounds)


@aten("select_backward")
def select_backward(c: Call, grad: Value, sizes: Any, dim: int, index: Dim) -> Value:
    return select_scatter(c, c.full(c.shape, 0, c.dtype), grad, dim, index)
