"""The row for TensorRT Edge-LLM's AttentionPlugin.

Its operands change between releases, so the form is told by where the cache, of rank 5, stands:

    packed     qkv [B, S, (H + 2 Hkv) D],  cache [B, 2, Hkv, capacity, D], ...
    separate   q, k, v [B, S, heads D],    cache [B, 2, Hkv, capacity, D], ...
    paged      qkv [T, (H + 2 Hkv) D],     pool [2, pages, page, Hkv, D], ...
"""

from __future__ import annotations

from ....base import dims
from ....ir.factors import (
    Axis,
    Factor,
    FactorMap,
    Layout,
    NoFactorsError,
    Role,
    Sum,
    factors_for,
    fresh,
    size_of,
    unify,
)
from ....ir.op import Op
from ....ir.types import dtype_of, shape_of
from .attention import quotient
from .contrib import required
from .contrib_attention import head_count, of_rank


@factors_for("trt::AttentionPlugin", "trt_edgellm::AttentionPlugin", "::AttentionPlugin")
def _attention_plugin(op: Op) -> FactorMap:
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
