"""Activations, softmax and dropout."""

from __future__ import annotations

from functools import partial

from ....base.dtypes import DType
from ..call import Call, Value, rank, shape
from ..registry import Alias, aten
from .arithmetic import clamp


@aten("relu")
def relu(c: Call, x: Value) -> Value:
    return c.op("Relu", x) if c.dtype.is_float else clamp(c, x, 0)


@aten("silu")
def silu(c: Call, x: Value) -> Value:
    return c.mul(x, c.op("Sigmoid", x))


@aten("gelu")
def gelu(c: Call, x: Value, approximate: str = "none") -> Value:
    return c.op("Gelu", x, approximate=approximate)


@aten("leaky_relu")
def leaky_relu(c: Call, x: Value, negative_slope: float = 0.01) -> Value:
    return c.op("LeakyRelu", x, alpha=float(negative_slope))


@aten("prelu")
def prelu(c: Call, x: Value, weight: Value) -> Value:
    channels = [*shape(weight), *[1] * (rank(x) - 2)] if rank(x) > 1 else []
    return c.op("PRelu", x, c.reshape(weight, channels))


@aten("elu")
def elu(c: Call, x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    negative = c.op("Elu", c.scaled(x, input_scale), alpha=float(alpha))
    y = negative if input_scale == 1 else c.choose(c.apply("Greater", x, 0), x, negative)
    return c.scaled(y, scale)


@aten("celu")
def celu(c: Call, x: Value, alpha: float = 1) -> Value:
    return elu(c, x, alpha, 1, 1 / alpha)


@aten("hardtanh")
def hardtanh(c: Call, x: Value, min_val: float = -1, max_val: float = 1) -> Value:
    return c.apply("Clip", x, min_val, max_val, dtype=c.dtype)


aten("relu6")(partial(hardtanh, min_val=0, max_val=6))


@aten("hardsigmoid")
def hardsigmoid(c: Call, x: Value) -> Value:
    return c.op("HardSigmoid", x, alpha=1 / 6)


@aten("hardswish")
def hardswish(c: Call, x: Value) -> Value:
    return c.mul(x, hardsigmoid(c, x))


@aten("softplus")
def softplus(c: Call, x: Value, beta: float = 1, threshold: float = 20) -> Value:
    scaled = c.scaled(x, beta)
    smooth = c.scaled(c.op("Softplus", scaled), 1 / beta)
    return c.choose(c.apply("Greater", scaled, threshold), x, smooth)


@aten("log_sigmoid")
def log_sigmoid(c: Call, x: Value) -> Value:
    return c.op("Neg", c.op("Softplus", c.op("Neg", x)))


@aten("threshold")
def threshold(c: Call, x: Value, threshold: float, value: float) -> Value:
    return c.choose(c.apply("LessOrEqual", x, threshold), value, x, c.dtype)


@aten("glu")
def glu(c: Call, x: Value, dim: int = -1) -> Value:
    value, gate = c.split(x, dim, [c.shape[dim]] * 2)
    return c.mul(value, c.op("Sigmoid", gate))


def _softmax(kind: str, c: Call, x: Value, dim: int, dtype: DType | bool | None = None) -> Value:
    return c.op(kind, c.cast(x, c.dtype), axis=dim)


aten("softmax", "_softmax", "special_softmax")(partial(_softmax, "Softmax"))
aten("log_softmax", "_log_softmax")(partial(_softmax, "LogSoftmax"))


@aten("_safe_softmax")
def safe_softmax(c: Call, x: Value, dim: int, dtype: DType | None = None) -> Value:
    hidden = c.apply("Equal", c.reduce("ReduceMax", x, [dim]), float("-inf"))
    return c.choose(hidden, 0, _softmax("Softmax", c, x, dim))


@aten("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout", alias=Alias.ALWAYS)
def dropout(c: Call, x: Value, p: float, train: bool | None) -> Value:
    if train is not False and p:
        raise c.refuse("dropout is random in training mode; call eval() on the module, or set p=0")
    return x


@aten("native_dropout")
def native_dropout(c: Call, x: Value, p: float, train: bool | None) -> list[Value]:
    return [dropout(c, x, p, train), c.full(c.shape, True, DType.BOOL)]


@aten("bernoulli.p", "bernoulli.float")
def bernoulli(c: Call, x: Value, p: float = 0.5) -> Value:
    """The mask of a dropout in training. It has torch's distribution, but not its numbers.

    Dropout is the one random op that onnxruntime has at this opset.
    """
    if p in (0, 1):
        return c.full(c.shape, p, c.dtype)
    inputs = [c.full(c.shape, 1, DType.F32), c.tensor(1 - p, DType.F32), c.constant(True)]
    return c.create("Dropout", inputs, results=2).results[1]
