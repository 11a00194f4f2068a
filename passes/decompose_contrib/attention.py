"""onnxruntime's MultiHeadAttention, Attention and GroupQueryAttention, around the standard op."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Final

from xdsl.ir import SSAValue

from ...base.dims import Dim
from ...base.dtypes import DType
from ...dialects.tensor.factors.contrib import required
from ...dialects.tensor.masks import position_tests, restricted
from ...ir.builder import Builder
from ...ir.declined import Declined
from ...ir.op import Op
from ...ir.query import dims_of, known_dims
from ...ir.types import dtype_of, tensor
from .builders import RULES, plus

_LOWEST: Final = -3.38e38
"""The lowest fill that the standard op adds to a score, and does not take for minus infinity."""
_KEEPS_SCORES: Final = 65504.0
"""The largest fill beside which an f32 sum still holds a score about as well as f16 would."""


def split_heads(b: Builder, x: SSAValue, heads: Dim) -> SSAValue:
    batch, length, width = known_dims(x)
    return b.transpose(b.reshape(x, [batch, length, heads, width // heads]), [0, 2, 1, 3])


def merge_heads(b: Builder, x: SSAValue) -> SSAValue:
    batch, heads, length, size = known_dims(x)
    return b.reshape(b.transpose(x, [0, 2, 1, 3]), [batch, length, heads * size])


def _unstack(b: Builder, x: SSAValue, axis: int) -> list[SSAValue]:
    pieces = known_dims(x)[axis]
    if not isinstance(pieces, int):
        raise Declined(f"{x.type} packs an unknown number of tensors")
    return [b.op("Gather", x, b.dims(index), axis=axis) for index in range(pieces)]


@RULES.builder
def multi_head_attention(b: Builder, op: Op) -> list[SSAValue]:
    heads = op.attr("num_heads")
    qkv: list[SSAValue] = []
    for x in filter(None, op.inputs[:3]):
        rank = len(known_dims(x))
        if rank == 5:
            qkv += (b.transpose(piece, [0, 2, 1, 3]) for piece in _unstack(b, x, 3))
        else:
            qkv.append(split_heads(b, x, heads) if rank == 3 else x)
    if (bias := op.input("bias")) is not None:
        widths = [known_dims(x)[3] for x in qkv]
        biases = b.split(bias, 0, [heads * width for width in widths])
        # Keys and values that already have a head axis come from a cache, with their bias in them.
        is_cached = op.input("key") is not None and len(known_dims(required(op, "key"))) == 4
        for index in range(1 if is_cached else 3):
            column = b.reshape(biases[index], [heads, 1, widths[index]])
            qkv[index] = b.op("Add", qkv[index], column)
    past = [value for name in ("past_key", "past_value") if (value := op.input(name))]
    return _attend(b, op, qkv, past, op.input("key_padding_mask"), op.input("attention_bias"))


@RULES.builder
def projected_attention(b: Builder, op: Op) -> list[SSAValue]:
    projected = plus(b, b.op("MatMul", *op.inputs[:2]), op.input("bias"))
    widths = op.attr("qkv_hidden_sizes") or [known_dims(projected)[2] // 3] * 3
    qkv = [split_heads(b, x, op.attr("num_heads")) for x in b.split(projected, 2, widths)]
    past = [] if op.input("past") is None else _unstack(b, required(op, "past"), 0)
    padding = op.input("mask_index")
    if padding is not None and known_dims(padding)[1:] == (1,):
        padding = None  # onnxruntime ignores a mask that has one flag for all keys.
    y, *cache = _attend(b, op, qkv, past, padding, op.input("attention_bias"))
    if len(op.results) == 1:
        return [y, y]
    return [y, b.concat([b.op("Unsqueeze", x, [0]) for x in cache], 0)]


def _attend(
    b: Builder,
    op: Op,
    qkv: list[SSAValue],
    past: list[SSAValue],
    padding: SSAValue | None,
    bias: SSAValue | None,
) -> list[SSAValue]:
    """The result, and the keys and values with their past."""
    q, k, v = qkv
    past_length = known_dims(past[0])[2] if past else 0
    if past:
        k, v = (b.concat(pair, 2) for pair in zip(past, (k, v), strict=True))
    (batch, _, rows, _), columns = known_dims(q), known_dims(k)[2]
    causal = _causal(b, past_length, rows, columns) if op.attr("unidirectional") else None
    mask, dtype = bias and b.cast(bias, DType.F32), dtype_of(q)
    if padding is not None:
        fill: float = op.attr("mask_filter_value", -10000.0)
        visible = _unpadded(b, padding, batch, columns)
        if abs(fill) > _KEEPS_SCORES:  # It rounds the scores away, which only f32 does alike.
            dtype = DType.F32
        hidden = fill if math.isinf(fill) else max(fill, _LOWEST)
        filled = b.op("Where", visible, *(b.constant(end, DType.F32) for end in (0.0, hidden)))
        if causal is not None and fill < _LOWEST:  # onnxruntime gives later keys the lowest float.
            filled, causal = b.op("Where", causal, filled, b.like(_LOWEST, filled)), None
        mask = plus(b, filled, mask)
    if causal is not None:
        mask = restricted(b, mask, causal)
    if mask is not None:
        mask = b.expand(_narrowed(b, mask, dtype), [*known_dims(mask)[:-2], rows, columns])
    operands = (b.cast(x, dtype) for x in (q, k, v))
    y = b.op("Attention", *operands, mask, scale=op.attr("scale") or None)
    return [merge_heads(b, b.cast(y, dtype_of(q))), k, v]


def _causal(b: Builder, past: Dim, rows: Dim, columns: Dim) -> SSAValue:
    """onnxruntime masks nothing for the last query, however many keys there are."""
    places = b.reshape(b.range(past, past + rows), [rows, 1])
    [earlier] = position_tests(b, b.range(0, columns), places, causal=True)
    if columns == past + rows:
        return earlier
    return b.op("Or", earlier, b.op("Equal", places, b.dims(past + rows - 1)))


def _narrowed(b: Builder, mask: SSAValue, dtype: DType) -> SSAValue:
    """A mask for attention in `dtype`.

    onnxruntime adds the mask in f32. In 16 bits a fill would round away the scores of a wholly
    masked row, so each row is first moved to a maximum of 0, which the softmax does not notice.
    """
    if dtype_of(mask) is DType.BOOL:
        return mask
    if dtype.bits < 32:
        mask = b.cast(mask, DType.F32)
        peak = b.op("Max", b.op("ReduceMax", mask, [-1], keepdims=1), b.like(_LOWEST, mask))
        mask = b.op("Sub", mask, peak)
    return b.cast(mask, dtype)


def _unpadded(b: Builder, mask: SSAValue, batch: Dim, columns: Dim) -> SSAValue:
    """Which keys are real. A mask is flags, or for each sequence its end and perhaps its start."""
    shape = list(known_dims(mask))
    if len(shape) in (2, 3):
        return b.op("Unsqueeze", b.op("Greater", mask, b.like(0, mask)), [1, 2][: 4 - len(shape)])
    if shape not in ([batch], [2 * batch]):
        raise Declined(f"a mask of shape {shape} is not understood")
    keys, bounds = b.range(0, columns), b.cast(mask, DType.I64)
    parts = [bounds] if shape == [batch] else b.split(bounds, 0, [batch, batch])
    end, *start = (b.reshape(part, [batch, 1, 1, 1]) for part in parts)
    visible = b.op("Less", keys, end)
    return b.op("And", visible, b.op("GreaterOrEqual", keys, start[0])) if start else visible


@dataclass(frozen=True)
class _Places:
    """Where the new tokens stand. Values broadcast against scores, `[B, H, S, slots]`."""

    lengths: SSAValue
    pasts: SSAValue
    """How many slots of the cache are kept."""
    queries: SSAValue
    slots: SSAValue
    is_prompt: SSAValue
    is_append: bool
    """Whether the cache is known to grow by the new tokens, in every sequence."""


@RULES.builder
def group_query_attention(b: Builder, op: Op) -> list[SSAValue]:
    """Each sequence has a length of its own, and the cache may be longer than any of them."""
    q, k, v = _heads(b, op)
    places = _places(b, op, q, known_dims(k)[2])
    q, k = _embedded(b, op, q, "q", places), _embedded(b, op, k, "k", places)
    keys = _cached(b, op.input("past_key"), k, places)
    values = _cached(b, op.input("past_value"), v, places)
    cap = max(op.attr("softcap", 0.0), 0.0)  # onnxruntime ignores a negative one.
    attributes = {"scale": op.attr("scale") or None, "softcap": cap or None}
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


def _places(b: Builder, op: Op, q: SSAValue, new_keys: Dim) -> _Places:
    batch, _, rows, _ = known_dims(q)
    past = 0 if op.input("past_key") is None else known_dims(required(op, "past_key"))[2]
    longest, ends = required(op, "total_sequence_length"), required(op, "seqlens_k")
    total = b.reshape(b.cast(longest, DType.I64), [])
    last = b.reshape(b.cast(ends, DType.I64), [batch, 1, 1, 1])
    lengths, is_prompt = b.op("Add", last, b.dims(1)), b.op("Equal", total, b.dims(rows))
    # Only a first prompt may be padded; it starts at 0 whatever its length.
    pasts = b.op("Where", is_prompt, b.dims(0), b.op("Sub", lengths, b.dims(rows)))
    queries = b.op("Add", pasts, b.reshape(b.range(0, rows), [rows, 1]))
    if new_keys != rows:  # A layer that shares another's cache brings no keys, and keeps it all.
        pasts = b.op("Where", b.op("Equal", b.dims(new_keys), b.dims(0)), lengths, pasts)
    # The cache's length may be a symbol that only this op defines, so it is computed afresh.
    kind = tensor(DType.I64, [known_dims(op.results[1])[2]])
    bounds = [b.dims(0), b.op("Max", total, b.dims(past)), b.dims(1)]
    [slots] = b.create("Range", bounds, results=[kind]).results
    known = {dims_of(ends), tuple(n - 1 for n in dims_of(longest) or ())}
    return _Places(lengths, pasts, queries, slots, is_prompt, known == {(past + new_keys - 1,)})


def _embedded(b: Builder, op: Op, x: SSAValue, side: str, places: _Places) -> SSAValue:
    """Queries (`side` "q") or keys ("k"), normalised and rotated."""
    if (weight := op.input(f"{side}_norm_weight")) is not None:
        epsilon = op.attr(f"{side}_norm_epsilon", op.attr("qk_norm_epsilon", 1e-6))
        x = b.op("RMSNormalization", x, weight, epsilon=epsilon)
    if not op.attr("do_rotary"):
        return x
    batch, _, rows, _ = known_dims(x)
    queries = known_dims(places.queries)[2]
    positions = b.reshape(places.queries, [batch, queries])
    if (given := op.input("position_ids")) is not None:
        # For a first prompt onnxruntime reads only the first id, and counts on from it.
        first = b.slice(b.slice(given, 0, 0, 1), 1, 0, 1)
        positions = b.op("Where", places.is_prompt, b.op("Add", positions, first), given)
    if rows != queries:
        positions = b.slice(positions, 1, 0, rows)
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
    return _narrowed(b, restricted(b, bias, visible), dtype_of(q))
