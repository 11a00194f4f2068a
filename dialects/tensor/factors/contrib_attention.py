"""Rows for onnxruntime's attention and rotary embedding ops, and TensorRT's attention plugin."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue

from ....base import dims
from ....base.dims import Dim, Expr, Shape
from ....ir.factors import (
    Axis,
    Factor,
    FactorMap,
    Layout,
    NoFactorsError,
    Role,
    Sum,
    aligned,
    broadcast_operand,
    factors_for,
    fresh,
    ranked,
    size_of,
    unify,
)
from ....ir.op import Op
from ....ir.query import dims_of
from ....ir.types import dtype_of, shape_of, type_of
from .attention import joined_length, quotient
from .contrib import contrib, required


def head_count(op: Op, name: str) -> Dim:
    count = op.attr(name)
    if not isinstance(count, Expr) and not (isinstance(count, int) and count > 0):
        raise op.error(f'needs the positive integer attribute "{name}"')
    return count


def of_rank(op: Op, operand: int | str, *ranks: int) -> Shape:
    shape = ranked(required(op, operand))
    if len(shape) not in ranks:
        allowed = " or ".join(map(str, ranks))
        raise op.error(f"operand {op.position_of(operand)} must have rank {allowed}")
    return shape


def given(op: Op, layouts: Sequence[Layout | None]) -> list[Layout | None]:
    """`layouts` for the operands that the op has."""
    return [None if v is None else layout for v, layout in zip(op.inputs, layouts, strict=False)]


def _padding_mask(mask: SSAValue | None, batch: Factor, rows: Factor) -> Layout | None:
    """A mask is the same for all heads. Forms that are not one row a sequence stay whole."""
    if mask is None:
        return None
    layout = fresh(ranked(mask), Role.WHOLE)
    if len(layout) in (1, 2) and dims.same(layout[0].size, batch.size):
        return [batch, *layout[1:]]
    batch.role = rows.role = Role.WHOLE
    return None


@factors_for(*contrib("MultiHeadAttention"))
def _multi_head_attention(op: Op) -> FactorMap:
    q, count = of_rank(op, "query", 3, 5), head_count(op, "num_heads")
    k = None if len(q) == 5 else of_rank(op, "key", 3, 4, 5)
    v = None if k is None or len(k) == 5 else of_rank(op, "value", len(k))
    size = q[4] if len(q) == 5 else quotient(q[2], count)
    value_size = size if v is None else v[3] if len(v) == 4 else quotient(v[2], count)
    new_length = q[1] if k is None else k[2 if len(k) == 4 else 1]
    past_length = 0 if op.input("past_key") is None else of_rank(op, "past_key", 4)[2]
    shares_buffer = op.input("past_sequence_length") is not None
    total_length = past_length if shares_buffer else joined_length(past_length, new_length)
    batch, heads, rows = fresh([q[0], count, q[1]])
    new, past, total, depth, value_depth, packed = fresh(
        [new_length, past_length, total_length, size, value_size, 3 if k is None else 2], Role.WHOLE
    )
    if k is None or op.attr("unidirectional") or op.input("past_key") is not None:
        rows.role = Role.WHOLE
    if op.input("cache_indirection") is not None:
        batch.role = Role.WHOLE

    def arranged(shape: Shape | None, length: Factor, width: Factor) -> Layout | None:
        by_rank: dict[int, Layout] = {
            3: [batch, length, (heads, width)],
            4: [batch, heads, length, width],
            5: [batch, length, heads, packed, width],
        }
        return None if shape is None else by_rank[len(shape)]

    scores = [batch, heads, rows, Factor(None, Role.WHOLE) if shares_buffer else total]
    operands: list[Layout | None] = [
        arranged(q, rows, depth),
        arranged(k, new, depth),
        arranged(v, new, value_depth),
        [Sum(((heads, depth), (heads, depth), (heads, value_depth)))],
        _padding_mask(op.input("key_padding_mask"), batch, rows),
        broadcast_operand(op.input("attention_bias"), scores),
        [batch, heads, past, depth],
        [batch, heads, past, value_depth],
    ]
    results: list[Layout] = [
        [batch, rows, (heads, value_depth)],
        [batch, heads, total, depth],
        [batch, heads, total, value_depth],
        scores,
    ]
    return FactorMap(given(op, operands), results, counts={"num_heads": heads})


@factors_for(*contrib("Attention"))
def _attention(op: Op) -> FactorMap:
    """The op holds its own projection: one weight of all query, then key, then value heads."""
    x, weight = of_rank(op, "input", 3), of_rank(op, "weights", 2)
    count = head_count(op, "num_heads")
    match op.attr("qkv_hidden_sizes"):
        case None:
            key_width = value_width = quotient(weight[1], 3)
        case (int(), int(key_width), int(value_width)):
            pass
        case _:
            raise op.error("qkv_hidden_sizes must list three sizes")
    past_length = 0 if op.input("past") is None else of_rank(op, "past", 5)[3]
    shares_buffer = op.attr("past_present_share_buffer")
    total_length = past_length if shares_buffer else joined_length(past_length, x[1])
    batch, heads = fresh([x[0], count])
    sizes = [quotient(key_width, count), quotient(value_width, count)]
    rows, inner, pair, past, total, depth, value_depth = fresh(
        [x[1], x[2], 2, past_length, total_length, *sizes], Role.WHOLE
    )
    # Import leaves the attribute only where the three differ, and a count is one number.
    if "qkv_hidden_sizes" in op.attributes:
        heads.role = Role.WHOLE
    scores = [batch, heads, rows, Factor(None, Role.WHOLE)]
    columns = Sum(((heads, depth), (heads, depth), (heads, value_depth)))
    operands: list[Layout | None] = [
        [batch, rows, inner],
        [inner, columns],
        [columns],
        _padding_mask(op.input("mask_index"), batch, rows),
        [pair, batch, heads, past, depth],
        broadcast_operand(op.input("attention_bias"), scores),
    ]
    results: list[Layout] = [
        [batch, rows, (heads, value_depth)],
        [pair, batch, heads, total, depth],
    ]
    return FactorMap(given(op, operands), results, counts={"num_heads": heads}, is_matmul=True)


@factors_for(*contrib("GroupQueryAttention"))
def _group_query_attention(op: Op) -> FactorMap:
    q, is_packed = of_rank(op, "query", 3), op.input("key") is None
    count, kv_count = head_count(op, "num_heads"), head_count(op, "kv_num_heads")
    size = quotient(q[2], count + 2 * kv_count if is_packed else count)
    cache = (None, None, 0, size) if op.input("past_key") is None else of_rank(op, "past_key", 4)
    # A cache that is longer than the sequence so far is updated in place, and keeps its length.
    length = dims_of(required(op, "total_sequence_length"))
    total_length = dims.maximum(cache[2], length[0]) if length and cache[2] is not None else None
    if op.attr("sliding_window_cache"):
        total_length = cache[2]
    batch, kv, group = fresh([q[0], kv_count, quotient(count, kv_count)])
    new_length = None if is_packed else of_rank(op, "key", 3)[1]
    rows, new, past, total, depth, stored, keys = fresh(
        [q[1], new_length, cache[2], total_length, size, cache[3], None], Role.WHOLE
    )
    # Whether this is a first prompt is decided for the whole batch.
    batch.role = Role.WHOLE
    if any(type_of(scale).size != 1 for scale in map(op.input, ("k_scale", "v_scale")) if scale):
        kv.role = group.role = Role.WHOLE
    query, key = (kv, group, depth), (kv, depth)
    scores: list[Axis] = [batch, (kv, group), rows, keys]
    operands: list[Layout | None] = [
        [batch, rows, Sum((query, key, key)) if is_packed else query],
        *[[batch, new, key]] * 2,
        *[[batch, kv, past, stored]] * 2,
        *[None] * 5,
        broadcast_operand(op.input("attention_bias"), scores),
        [(kv, group)],
    ]
    cache_dtype = dtype_of(op.input("past_key") or op.operands[0])
    return FactorMap(
        given(op, operands),
        [[batch, rows, query], *[[batch, kv, total, stored]] * 2, scores],
        [None, cache_dtype, cache_dtype],
        counts={"num_heads": (kv, group), "kv_num_heads": (kv,)},
    )


def rotary_heads(op: Op) -> tuple[Dim | None, Dim | None]:
    """The number of heads and their size. Without `num_heads`, the tables give the size."""
    shape = of_rank(op, 0, 3, 4)
    if len(shape) == 4:
        return shape[1], shape[3]
    if op.attr("num_heads") and op.attr("rotary_embedding_dim"):
        count = head_count(op, "num_heads")
        return count, quotient(shape[2], count)
    size = dims.product([2, of_rank(op, 2, 2)[1]])
    return quotient(shape[2], size), size


@factors_for(*contrib("RotaryEmbedding"))
def _rotary_embedding(op: Op) -> FactorMap:
    shape, (count, size) = of_rank(op, 0, 3, 4), rotary_heads(op)
    if op.attr("num_heads") and not dims.same(op.attr("num_heads"), count):
        raise NoFactorsError
    batch, heads, rows = fresh([shape[0], count, shape[-2]])
    depth, positions = Factor(size, Role.WHOLE), ranked(required(op, 1))
    x: Layout = [batch, heads, rows, depth] if len(shape) == 4 else [batch, rows, (heads, depth)]
    counts = {"num_heads": heads} if op.attr("num_heads") else {}
    if len(positions) == 2 and not op.attr("is_packed_batching"):
        return FactorMap([x, aligned(positions, [batch, rows])], [x], counts=counts)
    return FactorMap([x], [x], counts=counts).mark(Role.WHOLE, [batch, rows])


@factors_for("trt::AttentionPlugin", "trt_edgellm::AttentionPlugin", "::AttentionPlugin")
def _attention_plugin(op: Op) -> FactorMap:
    """TensorRT Edge-LLM's AttentionPlugin.

    Its operands change between releases, so the place of the cache, of rank 5, tells the form:

        packed     qkv [B, S, (H + 2 Hkv) D],  cache [B, 2, Hkv, capacity, D], ...
        separate   q, k, v [B, S, heads D],    cache [B, 2, Hkv, capacity, D], ...
        paged      qkv [T, (H + 2 Hkv) D],     pool [2, pages, page, Hkv, D], ...
    """
    shapes = [value and shape_of(value) for value in op.inputs]
    ranks = [None if shape is None else len(shape) for shape in shapes]
    position = ranks.index(5) if 5 in ranks else None
    if position not in (1, 3):
        raise NoFactorsError
    first, cache = of_rank(op, 0, 2, 3), of_rank(op, position, 5)
    count, kv_count = head_count(op, "num_q_heads"), head_count(op, "num_kv_heads")
    kv, group = fresh([kv_count, quotient(count, kv_count)])
    depth = Factor(head_count(op, "head_size"), Role.WHOLE)
    tokens, is_paged = fresh(first[:-1], Role.WHOLE), len(first) == 2
    query, key = (kv, group, depth), (kv, depth)
    widths: list[Axis] = [Sum((query, key, key))] if position == 1 else [query, key, key]
    for index, width in enumerate(widths):
        unify(op, of_rank(op, index, len(first))[-1], size_of(width))
    stored: list[Axis] = list(fresh(cache, Role.WHOLE))
    unify(op, cache[3 if is_paged else 2], kv_count)
    stored[3 if is_paged else 2] = kv
    operands: list[Layout | None] = [*([*tokens, width] for width in widths), stored]
    if is_paged:
        operands += [None] * 4 + _optional_groups(op, kv, group)
    return FactorMap(
        operands[: len(op.inputs)],
        [[*tokens, (kv, group), depth], stored],
        [None, dtype_of(required(op, position))],
        counts={"num_q_heads": (kv, group), "num_kv_heads": (kv,)},
    )


def _optional_groups(op: Op, kv: Factor, group: Factor) -> list[Layout | None]:
    """The paged form's later operands: norm weights, masks, sinks and facts about tokens."""
    layouts: list[Layout | None] = [None, None] if op.attr("enable_qk_norm") else []
    for value in op.inputs[6 + len(layouts) :]:
        shape = () if value is None else shape_of(value)
        if value is None or not dtype_of(value).is_float:
            layouts.append(None)
        elif shape and len(shape) == 1 and dims.same(shape[0], op.attr("num_q_heads")):
            layouts.append([(kv, group)])
        else:
            # It may hold something for each head, so the heads are not divided behind its back.
            kv.role = group.role = Role.WHOLE
            layouts.append(None)
    return layouts
