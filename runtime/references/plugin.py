"""TensorRT Edge-LLM's AttentionPlugin in numpy.

It follows the plugin's published description and has not been compared with its GPU kernels.
Feeds that `--verify` makes up may overrun the cache or the rope table: such tokens still attend
to one another, are not stored, and take the table's last row.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...base.dtypes import Array
from ...base.errors import MeshwrightError
from .registry import reference


@dataclass(frozen=True)
class _Heads:
    """Queries, keys and values as `[..., tokens, heads, size]` in f32."""

    q: Array
    k: Array
    v: Array

    def rows(self, index: Any) -> _Heads:
        return _Heads(self.q[index], self.k[index], self.v[index])


@reference("AttentionPlugin")
def attention_plugin(attributes: Mapping[str, Any], *operands: Array | None) -> list[Array]:
    arrays = [operand for operand in operands if operand is not None]
    position = next((i for i, array in enumerate(arrays) if array.ndim == 5), 0)
    if position not in (1, 3) or len(arrays) < position + 4:
        raise MeshwrightError("AttentionPlugin: its operands fit none of the known forms")
    count, kv_count, size = (attributes[n] for n in ("num_q_heads", "num_kv_heads", "head_size"))
    joined = np.concatenate(arrays[:position], axis=-1).astype(np.float32)
    joined = joined.reshape(*joined.shape[:-1], count + 2 * kv_count, size)
    heads = _Heads(*np.split(joined, [count, count + kv_count], axis=-2))
    cache = arrays[position].copy()
    run = _paged if arrays[0].ndim == 2 else _batched
    return [run(attributes, heads, cache, arrays[position + 1 :]).astype(arrays[0].dtype), cache]


def _batched(
    attributes: Mapping[str, Any], heads: _Heads, cache: Array, rest: Sequence[Array]
) -> Array:
    lengths, rope, starts = rest[:3]
    batch, count = heads.q.shape[:2]
    has_tree = bool(attributes.get("enable_tree_attention")) and len(rest) >= 5
    # A prefill ignores the tree. It has no start indices, or one position id for several tokens.
    is_tree = has_tree and starts.size > 0 and rest[-1].shape[1] == count
    scales = [1.0, 1.0]
    if cache.dtype.itemsize == 1:
        given = [array for array in rest[3:] if array.dtype == np.float32]
        scales = list(given[0] if given else attributes.get("qkv_scales", scales))[-2:]
    result = np.empty_like(heads.q)
    for row in range(batch):
        if not starts.size:
            past = 0
        else:
            past = int(lengths[row]) - count if count == 1 or is_tree else int(starts[row])
        past = min(max(past, 0), cache.shape[3])
        positions = rest[-1][row] if is_tree else past + np.arange(count)
        angles = rope[row % len(rope)].take(positions, axis=0, mode="clip")
        new = _rotated(heads.rows(row), angles)
        context: list[Array] = []
        for slots, tokens, scale in zip(cache[row], (new.k, new.v), scales, strict=True):
            stored = _store(tokens / scale, cache.dtype)
            context.append(np.concatenate([slots[:, :past].swapaxes(0, 1), stored]))
            context[-1] = context[-1].astype(np.float32) * scale
            slots[:, past : past + count] = stored[: cache.shape[3] - past].swapaxes(0, 1)
        visible = _causal(attributes, past, count)
        if is_tree:  # One bit for each pair of new tokens.
            words = np.ascontiguousarray(rest[-2][row]).view(np.uint8)
            visible[:, past:] = np.unpackbits(words, axis=-1, count=count, bitorder="little")
        result[row] = _attend(attributes, _Heads(new.q, *context), visible)
    return result


def _paged(
    attributes: Mapping[str, Any], heads: _Heads, pool: Array, rest: Sequence[Array]
) -> Array:
    counts, rope, pasts, table, *optional = rest
    if attributes.get("enable_qk_norm"):
        epsilon = attributes.get("rms_norm_eps", 1e-6)
        q, k = _normed(heads.q, optional[0], epsilon), _normed(heads.k, optional[1], epsilon)
        heads, optional = _Heads(q, k, heads.v), optional[2:]
    floats = [array for array in optional if array.dtype.kind not in "iub"]
    sinks = next((array for array in floats if array.shape == heads.q.shape[1:2]), None)
    heads, page = _rotated(heads, rope), pool.shape[2]
    result, capacity = np.zeros_like(heads.q), table.shape[2] * page
    starts = np.cumsum(counts) - counts
    for start, count, length, pages in zip(starts, counts, pasts, table, strict=True):
        new, past = heads.rows(slice(start, start + count)), min(max(int(length), 0), capacity)
        slots = np.arange(min(past + len(new.q), capacity))
        context: list[Array] = []
        for half, tokens, ids in zip(pool, (new.k, new.v), pages, strict=True):
            index, offset = ids[slots // page] % len(half), slots % page
            stored = _store(tokens, pool.dtype)
            context.append(np.concatenate([half[index[:past], offset[:past]], stored]))
            half[index[past:], offset[past:]] = stored[: len(slots) - past]
        keys, values = (array.astype(np.float32) for array in context)
        visible = _causal(attributes, past, len(new.q))
        if len(new.q):
            attended = _attend(attributes, _Heads(new.q, keys, values), visible, sinks)
            result[start : start + count] = attended
    return result


def _store(x: Array, dtype: np.dtype[Any]) -> Array:
    return (np.clip(x, -448, 448) if dtype.itemsize == 1 else x).astype(dtype)


def _normed(x: Array, weight: Array, epsilon: float) -> Array:
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + epsilon) * weight.astype(x.dtype)


def _rotated(heads: _Heads, angles: Array) -> _Heads:
    """Each row of `angles` holds cosines, then as many sines."""
    cos, sin = np.split(angles[:, None].astype(np.float32), 2, axis=-1)

    def rotate(x: Array) -> Array:
        a, b, others = np.split(x, [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin, others], axis=-1)

    return _Heads(rotate(heads.q), rotate(heads.k), heads.v)


def _causal(attributes: Mapping[str, Any], past: int, count: int) -> Array:
    behind = past + np.arange(count)[:, None] - np.arange(past + count)
    window = attributes.get("sliding_window_size", -1)
    return (behind >= 0) & (behind < window if window > 0 else True)


def _attend(
    attributes: Mapping[str, Any], heads: _Heads, visible: Array, sinks: Array | None = None
) -> Array:
    group = heads.q.shape[1] // heads.k.shape[1]
    keys, values = (np.repeat(x, group, axis=1).swapaxes(0, 1) for x in (heads.k, heads.v))
    scale = attributes.get("attention_scale") or heads.q.shape[-1] ** -0.5
    scores = heads.q.swapaxes(0, 1) @ keys.swapaxes(1, 2) * scale
    scores = np.where(visible, scores, np.finfo(np.float32).min)
    sink = -np.inf if sinks is None else sinks.astype(np.float32)[:, None, None]
    peak = np.maximum(scores.max(axis=-1, keepdims=True), sink)
    weights = np.exp(scores - peak)
    weights /= weights.sum(axis=-1, keepdims=True) + np.exp(sink - peak)
    return (weights @ values).swapaxes(0, 1)
