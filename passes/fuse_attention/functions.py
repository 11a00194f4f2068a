"""What `fuse_attention.rules` calls."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Final

from xdsl.ir import SSAValue

from ...base import dims
from ...ir.builder import Builder
from ...ir.declined import Declined
from ...ir.query import known_dims, path_to, producer
from ...ir.types import dtype_of, shape_of
from ...rewrite.rules import RuleSet
from ...rewrite.rules.builtins import rank
from .einsum import result_as_matmul, scores_as_matmul
from .layout import Dims, HeadLayout, regrouped, reshaped, total
from .masks import combined_mask, finished_mask, queries_for
from .numbers import VIEWS, lowest, number
from .scores import Scores, factor_of

RULES: Final = RuleSet(Path(__file__).with_name("fuse_attention.rules"))
RULES.builder(scores_as_matmul)
RULES.builder(result_as_matmul)


@RULES.function
def is_number(x: SSAValue) -> bool:
    return number(x) is not None


@RULES.function
def is_lowest(x: SSAValue) -> bool:
    return dtype_of(x).is_float and number(x) == lowest(dtype_of(x))


@RULES.function
def same_for_all_keys(x: SSAValue) -> bool:
    shape = shape_of(x)
    return shape is not None and shape[-1:] in ((), (1,))


@RULES.function
def swaps_last_axes(perm: Sequence[int] | None) -> bool:
    count = len(perm or ())
    return tuple(perm or ()) == (*range(count - 2), count - 1, count - 2)


@RULES.function
def is_projection(x: SSAValue) -> bool:
    """Whether `x` is a weight matrix, as in a router, which other passes must see as one."""
    if (rank(x) or 0) > 2:
        return False
    while (op := producer(x)) is not None and op.operands:
        x = op.operands[0]
        if (rank(x) or 0) > 2 or op.kind in ("MatMul", "Gemm", "Gather"):
            return False
    return op is not None


@RULES.function
def factor(top: SSAValue, bottom: SSAValue) -> float:
    """The product of the numbers by which `bottom` is multiplied on its way to `top`."""
    product = 1.0
    while top is not bottom and (op := producer(top)) is not None:
        top, other = op.operands[0], op.operands[-1]
        if op.kind == "Mul" and number(other) is None:
            top, other = other, top
        if op.kind in ("Mul", "Div"):
            product *= factor_of(op, other) or 0
    return product


@RULES.function
def read_scores(qk: SSAValue, logits: SSAValue, p: SSAValue, y: SSAValue, scale: float) -> Scores:
    for product in filter(None, map(producer, (qk, y))):
        if any(len(known_dims(operand)) < 2 for operand in product.operands):
            raise Declined(f"{product.label} multiplies a vector")
    return Scores.read(qk, logits, p, y, scale)


@RULES.function
def attributes(scores: Scores) -> dict[str, Any]:
    is_wider = scores.softmax_dtype.bits > scores.dtype.bits
    precision = int(scores.softmax_dtype) if is_wider else None
    return {"scale": scores.scale, "softcap": scores.softcap, "softmax_precision": precision}


@RULES.builder
def keys_of(b: Builder, operand: SSAValue, k: SSAValue | None, kt: SSAValue | None) -> SSAValue:
    """The product's right `operand` with keys as rows: `k`, or else the transpose of `kt`."""
    if kt is None:
        assert k is not None
        *outer, size, length = known_dims(operand)
        return reshaped(b, k, (*outer, length, size))
    perm = list(range(len(known_dims(kt))))
    if (earlier := producer(kt, "Transpose")) is not None:
        kt, perm = earlier.operands[0], list(earlier.attr("perm") or perm[::-1])
    return b.transpose(kt, [*perm[:-2], perm[-1], perm[-2]])


@RULES.builder
def shaped_like(b: Builder, x: SSAValue, original: SSAValue) -> SSAValue:
    return b.reshape(b.cast(x, dtype_of(original)), known_dims(original))


@RULES.builder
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
