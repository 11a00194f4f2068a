"""onnxruntime's GroupQueryAttention, around the standard Attention op.

Each sequence has a length of its own, and the cache may be longer than any of them.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.ir import SSAValue

from ...base.dims import Dim
from ...base.dtypes import DType
from ...dialects.tensor.factors.contrib import required
from ...dialects.tensor.masks import position_tests, restricted
from ...ir.builder import Builder
from ...ir.op import Op
from ...ir.query import dims_of, known_dims
from ...ir.types import tensor
from .attention import merge_heads, split_heads
from .builders import RULES


@dataclass(frozen=True)
class _Places:
    """Where the new tokens stand. Values broadcast against scores, `[B, H, S, slots]`."""

    lengths: SSAValue
    pasts: SSAValue
    queries: SSAValue
    slots: SSAValue
    is_append: bool
    """Whether the cache is known to grow by the new tokens, in every sequence."""


@RULES.builder
def group_query_attention(b: Builder, op: Op) -> list[SSAValue]:
    q, k, v = _heads(b, op)
    places = _places(b, op, q)
    q, k = _embedded(b, op, q, "q", places), _embedded(b, op, k, "k", places)
    keys = _cached(b, op.input("past_key"), k, places)
    values = _cached(b, op.input("past_value"), v, places)
    attributes = {"scale": op.attr("scale") or None, "softcap": op.attr("softcap") or None}
    y = b.op("Attention", q, keys, values, _mask(b, op, q, places), **attributes)
    return [merge_heads(b, y), keys, values]


def _heads(b: Builder, op: Op) -> list[SSAValue]:
    counts: list[Dim] = [op.attr(name) for name in ("num_heads", "kv_num_heads", "kv_num_heads")]
    if op.input("key") is None:
        size = known_dims(op.operands[0])[2] // sum(counts)
        qkv = b.split(op.operands[0], 2, [heads * size for heads in counts])
    else:
        qkv = [required(op, index) for index in range(3)]
    return [split_heads(b, x, heads) for x, heads in zip(qkv, counts, strict=True)]


def _places(b: Builder, op: Op, q: SSAValue) -> _Places:
    batch, _, rows, _ = known_dims(q)
    past = 0 if op.input("past_key") is None else known_dims(required(op, "past_key"))[2]
    longest, ends = required(op, "total_sequence_length"), required(op, "seqlens_k")
    total = b.reshape(b.cast(longest, DType.I64), [])
    last = b.reshape(b.cast(ends, DType.I64), [batch, 1, 1, 1])
    lengths, is_prompt = b.op("Add", last, b.dims(1)), b.op("Equal", total, b.dims(rows))
    # Only a first prompt may be padded; it starts at 0 whatever its length.
    pasts = b.op("Where", is_prompt, b.dims(0), b.op("Sub", lengths, b.dims(rows)))
    queries = b.op("Add", pasts, b.reshape(b.range(0, rows), [rows, 1]))
    # The cache's length may be a symbol that only this op defines, so it is computed afresh.
    kind = tensor(DType.I64, [known_dims(op.results[1])[2]])
    bounds = [b.dims(0), b.op("Max", total, b.dims(past)), b.dims(1)]
    [slots] = b.create("Range", bounds, results=[kind]).results
    known = {dims_of(ends), tuple(n - 1 for n in dims_of(longest) or ())}
    return _Places(lengths, pasts, queries, slots, known == {(past + rows - 1,)})


def _embedded(b: Builder, op: Op, x: SSAValue, side: str, places: _Places) -> SSAValue:
    """Queries (`side` "q") or keys ("k"), normalised and rotated."""
    if (weight := op.input(f"{side}_norm_weight")) is not None:
        epsilon = op.attr(f"{side}_norm_epsilon", op.attr("qk_norm_epsilon", 1e-6))
        x = b.op("RMSNormalization", x, weight, epsilon=epsilon)
    if not op.attr("do_rotary"):
        return x
    batch, _, rows, _ = known_dims(x)
    positions = op.input("position_ids") or b.reshape(places.queries, [batch, rows])
    cos, sin = required(op, "cos_cache"), required(op, "sin_cache")
    size = 2 * known_dims(cos)[1]
    how = {"interleaved": op.attr("rotary_interleaved"), "rotary_embedding_dim": size}
    return b.op("RotaryEmbedding", x, cos, sin, positions, **how)


def _cached(b: Builder, past: SSAValue | None, new: SSAValue, places: _Places) -> SSAValue:
    """Each sequence's own past, then its new tokens, then zeros."""
    joined = new if past is None else b.concat([past, new], 2)
    if places.is_append:
        return joined
    (batch, heads, rows, size), [length] = known_dims(new), known_dims(places.slots)
    slots, stored = b.reshape(places.slots, [length, 1]), known_dims(joined)[2]
    fresh = b.op("Sub", slots, places.pasts)
    moved = b.op("Min", b.op("Add", fresh, b.dims(stored - rows)), b.dims(stored - 1))
    source = b.op("Where", b.op("Less", slots, places.pasts), slots, moved)
    picked = b.op("GatherElements", joined, b.expand(source, [batch, heads, length, size]), axis=2)
    return b.op("Where", b.op("Less", fresh, b.dims(rows)), picked, b.like(0, new))


def _mask(b: Builder, op: Op, q: SSAValue, places: _Places) -> SSAValue:
    (batch, _, rows, _), [length] = known_dims(q), known_dims(places.slots)
    visible = b.op("Less", places.slots, places.lengths)
    limits = op.attr("causal", 1), op.attr("local_window_size", -1)
    for test in position_tests(b, places.slots, places.queries, *limits, left_is_open=True):
        visible = b.op("And", visible, test)
    visible = b.expand(visible, [batch, 1, rows, length])
    bias = op.input("attention_bias")
    if bias is not None and (width := known_dims(bias)[3]) != length:
        bias = b.op("Gather", bias, b.op("Min", places.slots, b.dims(width - 1)), axis=3)
    return restricted(b, bias, visible)
