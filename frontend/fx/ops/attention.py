"""Scaled dot-product attention, kept whole."""

from __future__ import annotations

import numpy as np

from ....base.dims import Dim, product
from ....base.dtypes import DType
from ....ir.types import dtype_of
from ..call import Call, Value, limits, rank, shape
from ..registry import aten


def _four_dims(c: Call, x: Value, batch: tuple[Dim, ...], *, spread: bool) -> Value:
    """`[..., heads, rows, columns]` with one batch axis. Without `spread` that may stay 1."""
    x = c.unsqueeze(x, *range(max(len(batch), 1) + 3 - rank(x)))
    if spread or len(batch) > 1:
        x = c.expand(x, [*(batch or [1]), *shape(x)[-3:]])
    return c.reshape(x, [product(shape(x)[:-3]), *shape(x)[-3:]])


def _mask(c: Call, mask: Value, batch: tuple[Dim, ...], rows: Dim, columns: Dim) -> Value:
    if dtype_of(mask) is not DType.BOOL:
        # A row that is wholly at the lowest finite value gives the mean of V in torch, but zeros
        # in onnxruntime. One step higher both give the mean.
        mask = c.cast(mask, c.dtype)
        lowest = np.array(limits(c.dtype)[0], c.dtype.numpy)
        above = c.constant(np.nextafter(lowest, np.zeros_like(lowest)))
        mask = c.choose(c.op("Equal", mask, c.constant(lowest)), above, mask)
    mask = _four_dims(c, mask, batch, spread=False)
    # onnxruntime broadcasts a mask over batch and heads only.
    return c.expand(mask, [*shape(mask)[:2], rows, columns])


@aten("scaled_dot_product_attention")
def attention(
    c: Call,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | Value | None = None,
    enable_gqa: bool = False,
) -> Value:
    if dropout_p:
        raise c.refuse("dropout is random in training mode; call eval() on the module, or set p=0")
    batch, heads = c.shape[:-3], (1, *c.shape)[-3]
    q, k, v = (_four_dims(c, c.cast(x, c.dtype), batch, spread=True) for x in (query, key, value))
    q = c.expand(q, [shape(q)[0], heads, *shape(q)[2:]])
    if shape(k)[1] != shape(v)[1]:
        k, v = (_repeat_heads(c, x, heads) for x in (k, v))
    if isinstance(scale, Value) or (scale is not None and scale <= 0):
        q, scale = c.mul(q, scale), 1.0  # ONNX takes the scale's square root.
    mask = attn_mask and _mask(c, attn_mask, batch, shape(q)[2], shape(k)[2])
    options = {"is_causal": int(is_causal) or None, "scale": scale and float(scale)}
    return c.reshape(c.op("Attention", q, k, v, mask, **options), c.shape)


def _repeat_heads(c: Call, x: Value, heads: Dim) -> Value:
    batch, own, *rest = shape(x)
    repeated = c.expand(c.unsqueeze(x, 2), [batch, own, heads // own, *rest])
    return c.reshape(repeated, [batch, heads, *rest])


@aten("_scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    c: Call,
    query: Value,
    key: Value,
    value: Value,
    dropout_p: float = 0,
    is_causal: bool = False,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> list[Value]:
    """The second result, which only the backward op reads, is each row's log-sum-exp."""
    y = attention(c, query, key, value, attn_mask, dropout_p, is_causal, scale)
    logits = _scores(c, query, key, attn_mask, is_causal, scale)
    total = c.reduce("ReduceLogSumExp", logits, [-1], keep=False)
    hidden = c.apply("Equal", c.reduce("ReduceMax", logits, [-1], keep=False), float("-inf"))
    return [y, c.choose(hidden, 0, total)]


def _scale(c: Call, query: Value, scale: float | None) -> Value | float:
    return c.apply("Pow", shape(query)[-1], -0.5, dtype=DType.F32) if scale is None else scale


def _scores(
    c: Call, query: Value, key: Value, mask: Value | None, is_causal: bool, scale: float | None
) -> Value:
    keys = c.transpose(c.wide(_repeat_heads(c, key, shape(query)[1])), [0, 1, 3, 2])
    logits = c.mul(c.op("MatMul", c.wide(query), keys), _scale(c, query, scale))
    if is_causal:
        rows, columns = c.unsqueeze(c.iota(shape(query)[2]), 1), c.iota(shape(key)[2])
        logits = c.choose(c.op("LessOrEqual", columns, rows), logits, float("-inf"))
    return logits if mask is None else c.add(logits, mask)


@aten("_scaled_dot_product_flash_attention_for_cpu_backward")
def flash_attention_backward(
    c: Call,
    grad: Value,
    query: Value,
    key: Value,
    value: Value,
    out: Value,
    logsumexp: Value,
    dropout_p: float,
    is_causal: bool,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> list[Value]:
    def times(a: Value, b: Value) -> Value:
        return c.op("MatMul", c.wide(a), c.wide(b))

    def flipped(x: Value) -> Value:
        return c.transpose(x, [0, 1, 3, 2])

    def per_own_head(x: Value, like: Value) -> Value:
        batch, own, *rest = shape(like)
        grouped = c.reshape(x, [batch, own, heads // own, *rest])
        return x if own == heads else c.reduce("ReduceSum", grouped, [2], keep=False)

    heads = shape(query)[1]
    logits = _scores(c, query, key, attn_mask, is_causal, scale)
    weights = c.op("Exp", c.sub(logits, c.unsqueeze(logsumexp, -1)))
    expected = c.reduce("ReduceSum", c.mul(c.wide(grad), c.wide(out)), [-1])
    excess = c.sub(times(grad, flipped(_repeat_heads(c, value, heads))), expected)
    logits_grad = c.mul(c.mul(weights, excess), _scale(c, query, scale))
    return [
        times(logits_grad, _repeat_heads(c, key, heads)),
        per_own_head(times(flipped(logits_grad), query), key),
        per_own_head(times(flipped(weights), grad), value),
    ]
