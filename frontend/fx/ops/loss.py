"""Losses, with the backward ops that autograd records for them."""

from __future__ import annotations

from typing import Final

from ....base.dims import product
from ....base.dtypes import DType
from ....ir.types import dtype_of
from ..call import Call, Value, rank, shape
from ..registry import aten
from .activation import log_sigmoid

_NONE: Final = 0
_MEAN: Final = 1


def _total(c: Call, x: Value) -> Value:
    return c.reduce("ReduceSum", x, range(rank(x)), keep=False)


def _reduced(c: Call, losses: Value, reduction: int) -> Value:
    axes = () if reduction == _NONE else range(rank(losses))
    return c.reduce("ReduceMean" if reduction == _MEAN else "ReduceSum", losses, axes, keep=False)


def _targets(
    c: Call, x: Value, target: Value, weight: Value | None, ignore_index: int
) -> tuple[Value, Value, Value]:
    """Whether each target counts, its class, and its weight."""
    counts = c.op("Not", c.apply("Equal", target, ignore_index))
    classes = c.choose(counts, target, 0, DType.I64)
    weights = 1 if weight is None else c.op("Gather", weight, classes)
    return counts, classes, c.choose(counts, weights, 0, dtype_of(x))


def _class_axis(x: Value) -> int:
    return int(rank(x) > 1)


@aten("nll_loss", "nll_loss_nd", "nll_loss2d", "nll_loss_forward", "nll_loss2d_forward")
def nll_loss(
    c: Call,
    x: Value,
    target: Value,
    weight: Value | None = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
) -> list[Value]:
    counts, classes, weights = _targets(c, x, target, weight, ignore_index)
    picked = c.op("GatherElements", x, c.unsqueeze(classes, _class_axis(x)), axis=_class_axis(x))
    losses = c.choose(counts, c.mul(c.op("Neg", c.reshape(picked, shape(target))), weights), 0)
    if reduction == _NONE:
        return [losses, c.tensor(0, c.dtype) if rank(x) > 1 else weights]
    loss, total_weight = _total(c, losses), _total(c, weights)
    return [c.div(loss, total_weight) if reduction == _MEAN else loss, total_weight]


@aten("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(
    c: Call,
    grad: Value,
    x: Value,
    target: Value,
    weight: Value | None,
    reduction: int,
    ignore_index: int,
    total_weight: Value,
) -> Value:
    counts, classes, weights = _targets(c, x, target, weight, ignore_index)
    grad = c.div(grad, total_weight) if reduction == _MEAN else grad
    each, axis = c.choose(counts, c.op("Neg", c.mul(weights, grad)), 0), _class_axis(x)
    columns = c.unsqueeze(c.iota(shape(x)[axis]), *range(1, rank(x) - 1))
    return c.choose(c.op("Equal", c.unsqueeze(classes, axis), columns), c.unsqueeze(each, axis), 0)


@aten("cross_entropy_loss")
def cross_entropy(
    c: Call,
    x: Value,
    target: Value,
    weight: Value | None = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0,
) -> Value:
    axis = _class_axis(x)
    logs, spread = c.op("LogSoftmax", x, axis=axis), c.div(label_smoothing, shape(x)[axis])
    weighted = logs if weight is None else c.mul(logs, c.unsqueeze(weight, *range(1, rank(x) - 1)))
    if dtype_of(target).is_float:
        wanted = c.add(c.scaled(target, 1 - label_smoothing), spread)
        losses = c.reduce("ReduceSum", c.mul(weighted, wanted), [axis], keep=False)
        return _reduced(c, c.op("Neg", losses), reduction)
    loss, total_weight = nll_loss(c, logs, target, weight, reduction, ignore_index)
    if not label_smoothing:
        return loss
    counts = _targets(c, x, target, weight, ignore_index)[0]
    uniform = c.choose(counts, c.reduce("ReduceSum", weighted, [axis], keep=False), 0)
    uniform = uniform if reduction == _NONE else _total(c, uniform)
    uniform = c.div(uniform, total_weight) if reduction == _MEAN else uniform
    return c.sub(c.mul(loss, 1 - label_smoothing), c.mul(uniform, spread))


@aten("mse_loss")
def mse_loss(c: Call, x: Value, target: Value, reduction: int = _MEAN) -> Value:
    error = c.sub(x, target)
    return _reduced(c, c.mul(error, error), reduction)


@aten("mse_loss_backward")
def mse_loss_backward(c: Call, grad: Value, x: Value, target: Value, reduction: int) -> Value:
    error = c.sub(x, target)
    share = c.div(grad, product(shape(x)) or 0) if reduction == _MEAN else grad
    return c.mul(error, c.mul(share, 2))


@aten("l1_loss")
def l1_loss(c: Call, x: Value, target: Value, reduction: int = _MEAN) -> Value:
    return _reduced(c, c.op("Abs", c.sub(x, target)), reduction)


@aten("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    c: Call,
    x: Value,
    target: Value,
    weight: Value | None = None,
    pos_weight: Value | None = None,
    reduction: int = _MEAN,
) -> Value:
    positive = c.mul(target if pos_weight is None else c.mul(target, pos_weight), log_sigmoid(c, x))
    negative = c.mul(c.sub(1, target), log_sigmoid(c, c.op("Neg", x)))
    losses = c.op("Neg", c.add(positive, negative))
    return _reduced(c, losses if weight is None else c.mul(losses, weight), reduction)
