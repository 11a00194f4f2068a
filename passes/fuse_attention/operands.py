"""Builds the four operands of Attention."""

from __future__ import annotations

from xdsl.ir import SSAValue

from ...base import dims
from ...ir.builder import Builder
from ...ir.declined import Declined
from ...ir.query import known_dims, path_to
from .layout import Dims, HeadLayout, regrouped, total
from .masks import combined_mask, finished_mask, queries_for
from .numbers import VIEWS
from .scores import Scores


def attention_operands(
    b: Builder, scores: Scores, q: SSAValue, k: SSAValue, v: SSAValue
) -> list[SSAValue | None]:
    """From `q [..., S, D]`, `k [..., T, D]` and `v [..., T, Dv]`, as the products take them."""
    grouped = _is_grouped(scores, k, v)
    layout = HeadLayout.choose(scores.rows, _hints(scores, q), grouped)
    if not dims.is_nonnegative(layout.heads - 1) and not dims.symbols(layout.heads):
        raise Declined("a rank has no heads")
    k, v = _keys_and_values(b, scores, layout, k, v, grouped)

    q = b.cast(layout.place(b, q, scores.rows), scores.dtype)
    q = b.expand(q, (layout.batch, layout.heads, layout.queries, known_dims(q)[-1]))
    for step in scores.row_factors:
        q = b.op(step.op.kind, q, b.cast(layout.place(b, step.other, step.rows), scores.dtype))
    if (mask := combined_mask(b, scores, layout)) is None:
        return [q, k, v, None]
    q = queries_for(b, scores, q, mask)
    return [q, k, v, finished_mask(b, scores, mask, layout.queries, known_dims(k)[2])]


def _is_grouped(scores: Scores, k: SSAValue, v: SSAValue) -> bool:
    """Whether the heads are [kv_heads, group], with keys and values broadcast over the group."""
    has_group_axis = len(scores.rows) > 3 and scores.rows == scores.result_rows
    return has_group_axis and all(known_dims(x)[-3:-2] in ((), (1,)) for x in (k, v))


def _hints(scores: Scores, q: SSAValue) -> list[Dims]:
    """Shapes that may show how a merged axis divides into batch and heads."""
    masks = [(*step.rows, 1) for step in scores.masks]
    earlier = [known_dims(view.operands[0]) for view in reversed(path_to(q, *VIEWS))]
    return [*masks, (*scores.result_rows, 1), *earlier]


def _keys_and_values(
    b: Builder, scores: Scores, layout: HeadLayout, k: SSAValue, v: SSAValue, grouped: bool
) -> tuple[SSAValue, SSAValue]:
    def placed(x: SSAValue, rows: Dims) -> SSAValue:
        outer = (*rows[:-2], 1) if grouped else rows[:-1]
        heads = rows[-3] if grouped else layout.heads
        if total(outer) != layout.batch * heads:
            raise Declined("the two products divide the scores into different matrices")
        return b.cast(regrouped(b, x, outer, (layout.batch, heads), kept=2), scores.dtype)

    k, v = placed(k, scores.rows), placed(v, scores.result_rows)
    heads = dims.broadcast(known_dims(k)[1], known_dims(v)[1])
    k, v = (b.expand(x, (layout.batch, heads, *known_dims(x)[2:])) for x in (k, v))
    return k, v
