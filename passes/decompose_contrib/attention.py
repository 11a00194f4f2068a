"""onnxruntime's MultiHeadAttention and Attention, around the standard Attention op."""

from __future__ import annotations

import math
from typing import Final

from xdsl.ir import SSAValue

from ...base.dims import Dim
from ...base.dtypes import DType
from ...dialects.tensor.factors.contrib import required
from ...dialects.tensor.masks import position_tests, restricted
from ...ir.builder import Builder
from ...ir.declined import Declined
from ...ir.op import Op
from ...ir.query import known_dims
from ...ir.types import dtype_of
from .builders import RULES, plus

_LOWEST: Final = {DType.F16: -65504.0, DType.BF16: -3.38e38}
"""A fill that overflowed to minus infinity would change rows that are wholly masked."""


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
    y, *cache = _attend(b, op, qkv, past, op.input("mask_index"), op.input("attention_bias"))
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
    mask = bias
    if padding is not None:
        lowest = _LOWEST.get(dtype_of(q), -math.inf)
        fill = b.like(max(op.attr("mask_filter_value", -10000.0), lowest), q)
        visible = _unpadded(b, padding, batch, columns)
        mask = plus(b, b.op("Where", visible, b.like(0, q), fill), bias)
    if op.attr("unidirectional"):
        places = b.reshape(b.range(past_length, past_length + rows), [rows, 1])
        mask = restricted(b, mask, *position_tests(b, b.range(0, columns), places, causal=True))
    if mask is not None:
        mask = b.expand(mask, [*known_dims(mask)[:-2], rows, columns])
    y = b.op("Attention", q, k, v, mask, scale=op.attr("scale") or None)
    return [merge_heads(b, y), k, v]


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
