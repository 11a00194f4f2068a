"""The layers that compute, other than over windows."""

import math

import numpy as np
from meshwright.base.quant_formats import LIMITS

from .layers import DTYPES, Undefined, Unjudged, along, array_of, axes_of, evaluates, wide

_erf = np.vectorize(math.erf, otypes=[np.float64])

_UNARY = {"ERF": _erf, "NEG": np.negative, "NOT": np.logical_not, "RECIP": np.reciprocal}
_BINARY = {
    "AND": np.logical_and, "EQUAL": np.equal, "GREATER": np.greater, "LESS": np.less,
    "MAX": np.maximum, "MIN": np.minimum, "OR": np.logical_or, "POW": np.power,
    "PROD": np.multiply, "SUB": np.subtract, "SUM": np.add, "XOR": np.logical_xor,
    "DIV": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "FLOOR_DIV": lambda a, b: np.floor(a / b) if a.dtype.kind == "f" else a // b,
}  # fmt: skip
_ACTIVATIONS = {
    "CLIP": lambda x, alpha, beta: np.maximum(alpha, np.minimum(beta, x)),
    "ELU": lambda x, alpha, _: np.where(x < 0, alpha * np.expm1(x), x),
    "GELU_ERF": lambda x, *_: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "GELU_TANH": lambda x, *_: x / (1 + np.exp(-math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))),
    "HARD_SIGMOID": lambda x, alpha, beta: (alpha * x + beta).clip(0, 1),
    "LEAKY_RELU": lambda x, alpha, _: np.where(x < 0, alpha * x, x),
    "RELU": lambda x, *_: x.clip(min=0),
    "SCALED_TANH": lambda x, alpha, beta: alpha * np.tanh(beta * x),
    "SELU": lambda x, alpha, beta: beta * np.where(x > 0, x, alpha * np.expm1(x)),
    "SIGMOID": lambda x, *_: 1 / (1 + np.exp(-x)),
    "SOFTPLUS": lambda x, alpha, beta: alpha * np.logaddexp(0, beta * x),
    "SOFTSIGN": lambda x, *_: x / (1 + abs(x)),
    "TANH": lambda x, *_: np.tanh(x),
    "THRESHOLDED_RELU": lambda x, alpha, _: np.where(x > alpha, x, 0),
}


@evaluates("UNARY")
def _unary(layer, x):
    return (_UNARY.get(layer.op.name) or getattr(np, layer.op.name.lower()))(wide(x))


@evaluates("ELEMENTWISE", "ElementWise")
def _elementwise(layer, a, b):
    return _BINARY[layer.op.name](wide(a), wide(b))


@evaluates("ACTIVATION")
def _activation(layer, x):
    return _ACTIVATIONS[layer.type.name](wide(x), layer.alpha, layer.beta)


@evaluates("PARAMETRIC_RELU", "ParametricReLU")
def _parametric_relu(_, x, slopes):
    return np.where(x < 0, wide(x) * wide(slopes), wide(x))


@evaluates("SCALE")
def _scale(layer, x):
    def parameter(weights, default):
        if not (values := wide(array_of(weights))).size:
            return default
        if layer.mode.name == "ELEMENTWISE":
            return values.reshape(x.shape[layer.channel_axis :])
        return along(values, layer.channel_axis, x.ndim)

    scaled = wide(x) * parameter(layer.scale, 1) + parameter(layer.shift, 0)
    return scaled ** parameter(layer.power, 1)


@evaluates("REDUCE")
def _reduce(layer, x):
    """The maximum and minimum of nothing are the ends of the type, as `ReduceOperation` lists."""
    name, x, where = layer.op.name, wide(x), {"axis": axes_of(layer.axes)}
    if name in ("MAX", "MIN"):
        is_float = x.dtype.kind == "f"
        ends = (-np.inf, np.inf) if is_float else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        where["initial"] = ends[name == "MIN"]
    return getattr(x, "mean" if name == "AVG" else name.lower())(keepdims=layer.keep_dims, **where)


@evaluates("CUMULATIVE")
def _cumulative(layer, x, axis):
    x = np.moveaxis(wide(x), axis.item(), 0)[:: -1 if layer.reverse else 1]
    sums = np.concatenate([np.zeros_like(x[:1]), x.cumsum(0)])
    sums = sums[:-1] if layer.exclusive else sums[1:]
    return np.moveaxis(sums[:: -1 if layer.reverse else 1], 0, axis.item())


@evaluates("MATRIX_MULTIPLY")
def _matrix_multiply(layer, a, b):
    sides, lost = [], []
    for x, how, axis in ((a, layer.op0.name, -2), (b, layer.op1.name, -1)):
        if how == "VECTOR":
            x = np.expand_dims(x, axis)
            lost.append(axis)
        sides.append(wide(x.mT if how == "TRANSPOSE" else x))
    return np.matmul(*sides).squeeze(tuple(lost))


@evaluates("EINSUM")
def _einsum(layer, *operands):
    return np.einsum(layer.equation, *map(wide, operands))


def _softmax_over(x, axes):
    powers = np.exp(x - x.max(axes, keepdims=True, initial=-np.inf))
    return powers / powers.sum(axes, keepdims=True)


@evaluates("SOFTMAX", "SoftMax")
def _softmax(layer, x):
    return _softmax_over(wide(x), axes_of(layer.axes))


@evaluates("NORMALIZATION")
def _normalization(layer, x, scale, bias):
    groups, axes, rows = layer.num_groups, axes_of(layer.axes), wide(x)
    if groups != 1:
        rows, axes = rows.reshape(len(x), groups, -1), 2
        if not layer.is_v2:
            scale, bias = (each.repeat(x.shape[1] // groups, 1) for each in (scale, bias))
    spread = np.sqrt(rows.var(axes, keepdims=True) + layer.epsilon)
    normal = (rows - rows.mean(axes, keepdims=True)) / spread
    return normal.reshape(x.shape) * wide(scale) + wide(bias)


@evaluates("LRN", "LRN")
def _local_response(layer, x):
    channels = np.arange(x.shape[-3])
    near = abs(channels[:, None] - channels) <= layer.window_size // 2
    sums = np.einsum("cd,...dhw->...chw", near, wide(x) ** 2)
    return wide(x) / (layer.k + layer.alpha / layer.window_size * sums) ** layer.beta


def _spread(layer, x, scales):
    """One scale for each element."""
    if scales.ndim < x.ndim or scales.size == 1:
        return wide(scales).item() if scales.size == 1 else along(wide(scales), layer.axis, x.ndim)
    for axis, (size, blocks) in enumerate(zip(x.shape, scales.shape, strict=True)):
        scales = scales.repeat(size // blocks, axis)
    return wide(scales)


def _check_symmetric(zero):
    if zero is not None and wide(zero).any():
        raise Undefined("a zero point other than 0")


@evaluates("QUANTIZE")
def _quantize(layer, x, scales, zero=None):
    _check_symmetric(zero)
    to = DTYPES[layer.get_output(0).dtype.name]
    steps = (wide(x) / _spread(layer, x, scales)).astype(np.float32).clip(*LIMITS[to])
    return steps if to.is_float else steps.round()


@evaluates("DEQUANTIZE")
def _dequantize(layer, x, scales, zero=None):
    _check_symmetric(zero)
    return wide(x) * _spread(layer, x, scales)


@evaluates("ROTARY_EMBEDDING")
def _rotary_embedding(layer, x, cos, sin, positions=None):
    cos, sin = (wide(t if positions is None else t[positions])[:, None] for t in (cos, sin))
    y, half = wide(x), (layer.rotary_embedding_dim or x.shape[-1]) // 2
    halves = (slice(0, half), slice(half, 2 * half))
    first, second = [slice(n, 2 * half, 2) for n in (0, 1)] if layer.interleaved else halves
    turned = (y[..., first] + 1j * y[..., second]) * (cos + 1j * sin)
    y[..., first], y[..., second] = turned.real, turned.imag
    return y


@evaluates("ATTENTION_INPUT")
def _attention_input(_, *operands):
    return operands


@evaluates("ATTENTION_OUTPUT")
def _attention(layer, operands):
    """TensorRT does not say what a wholly masked row gives, so here it gives NaN."""
    q, k, v, mask, *others = (*(x if x is None else wide(x) for x in operands), None)
    if any(x is not None for x in others):
        raise Unjudged("attention with lengths or quantization")
    k, v = (x.repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT
    if mask is not None:
        if mask.shape[2:] != scores.shape[2:]:
            raise Undefined("a mask that broadcasts over queries or keys")
        scores = scores + (np.where(mask, 0, -np.inf) if mask.dtype == bool else mask)
    if (kind := layer.attention.causal_kind.name) != "NONE":
        rows, columns = scores.shape[2:]
        visible = np.tri(rows, columns, 0 if kind == "UPPER_LEFT" else columns - rows, bool)
        scores = np.where(visible, scores, -np.inf)
    return _softmax_over(scores, -1) @ v
