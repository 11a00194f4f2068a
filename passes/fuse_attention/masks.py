"""Builds the one additive mask, such that rows with nothing to attend to keep their results.

On such a row plain ops give the mean of the values if it holds the lowest finite number, and NaN
if it holds -inf. Attention gives zeros for -inf, and in onnxruntime for the lowest number too.

float16 is a case apart. Its lowest number is small enough that scores survive being added to it
in float32, which is how onnxruntime's CPU provider runs the plain ops, and how the sum is defined.

So the lowest number is raised by one step, a row of -inf that has no guard is set to NaN, and the
query is zeroed where a modest value replaces all its scores. In float16 each row of an added mask
is shifted to a maximum of 0.
"""

from __future__ import annotations

import math
from typing import Final

from xdsl.ir import SSAValue

from ...base.dims import Dim
from ...base.dtypes import DType
from ...ir.builder import Builder
from ...ir.declined import Declined
from ...ir.query import known_dims, producer
from ...ir.types import dtype_of
from .layout import HeadLayout
from .numbers import above_lowest, lowest, number, possible_values, resolution
from .scores import Scores, ScoreStep, factor_of

_HIDES: Final = -5e3
"""A fill this low leaves a key no weight beside one that is visible."""
_SWALLOWS_SMALL_SCORES: Final = 32.0
_SWALLOWS_ALL_SCORES: Final = 1e8
"""Resolutions at which adding a score to a fill value changes nothing."""


def combined_mask(b: Builder, scores: Scores, layout: HeadLayout) -> SSAValue | None:
    """What the masking ops make of scores that are all zero."""
    dtype = _summing_type(scores.dtype) if len(scores.masks) > 1 else scores.dtype
    mask = None
    for step in scores.masks:
        mask = _apply(b, step, mask, layout, dtype)
    return mask


def _summing_type(dtype: DType) -> DType:
    return DType.F32 if dtype is DType.F16 else dtype


def _apply(
    b: Builder, step: ScoreStep, mask: SSAValue | None, layout: HeadLayout, dtype: DType
) -> SSAValue:
    def operand(value: SSAValue) -> SSAValue:
        if value is step.scores:
            return b.constant(0, dtype) if mask is None else mask
        if not dtype_of(value).is_float:
            return layout.place(b, value, step.rows)
        if (constant := number(value)) is not None:
            return b.constant(constant, dtype)
        return b.cast(layout.place(b, value, step.rows), dtype)

    if mask is None and step.op.kind == "Add":
        return operand(step.other)
    return b.op(step.op.kind, *map(operand, step.op.operands))


def queries_for(b: Builder, scores: Scores, q: SSAValue, mask: SSAValue) -> SSAValue:
    """The queries, zeroed in rows whose scores the source replaces by a modest fill value.

    Adding such a value would leave the scores showing where the whole row is masked.
    """
    dtype = _summing_type(scores.dtype)
    fills = [fill for fill in _fills(scores) if resolution(dtype, fill) < _SWALLOWS_ALL_SCORES]
    if not fills:
        return q
    has_bias = any(step.op.kind in ("Add", "Sub") for step in scores.masks)
    if has_bias and resolution(dtype, max(fills)) < _SWALLOWS_SMALL_SCORES:
        raise Declined(
            f"some scores are replaced by {max(fills):g} and others have a mask added, which one "
            "mask cannot reproduce on padded rows; fill with -inf, or add both masks"
        )
    is_hidden = b.op("Less", _row_maximum(b, mask), b.like(max(fills) / 2, mask))
    return b.op("Where", is_hidden, b.like(0, q), q)


def _fills(scores: Scores) -> list[float]:
    """The values that selections put in place of scores, as the softmax sees them."""
    fills: list[float] = []
    for step in scores.masks:
        if step.op.kind in ("Where", "Max") and (fill := number(step.other)) is not None:
            fills.append(fill)
        elif step.op.kind in ("Mul", "Div"):
            fills = [fill * (factor_of(step.op, step.other) or 0) for fill in fills]
    for fill in fills:
        if not fill <= _HIDES:
            raise Declined(f"some scores are replaced by {fill:g}, which does not hide them")
    return fills


def finished_mask(b: Builder, scores: Scores, mask: SSAValue, queries: Dim, keys: Dim) -> SSAValue:
    """The mask as Attention needs it. Layers that share a mask share these ops too."""
    values = possible_values(mask)
    if scores.dtype is DType.F16 and (values is None or any(-math.inf < v < -1 for v in values)):
        mask = _from_row_maximum(b, mask, scores.nan_guard)
    else:
        if values is None or lowest(dtype_of(mask)) in values:
            mask = _off_lowest(b, mask)
        if not scores.nan_guard and (values is None or -math.inf in values):
            mask = _nan_in_empty_rows(b, mask)
    mask = b.cast(mask, scores.dtype)
    # onnxruntime broadcasts a mask over batch and heads only.
    return b.expand(mask, (*(1, 1, *known_dims(mask)[:-2])[-2:], queries, keys))


def _from_row_maximum(b: Builder, mask: SSAValue, nan_guard: bool) -> SSAValue:
    """Shift each row to a maximum of 0, which a softmax does not notice. -inf less -inf is NaN."""
    maximum = _row_maximum(b, mask)
    if nan_guard:
        maximum = b.op("Max", maximum, b.like(lowest(dtype_of(mask)), mask))
    return b.op("Sub", mask, maximum)


def _nan_in_empty_rows(b: Builder, mask: SSAValue) -> SSAValue:
    is_empty = b.op("Equal", _row_maximum(b, mask), b.like(-math.inf, mask))
    return b.op("Where", is_empty, b.like(math.nan, mask), mask)


def _off_lowest(b: Builder, mask: SSAValue) -> SSAValue:
    """Raise the lowest finite number by one step, so that no runtime takes it for -inf."""
    floor, raised = lowest(dtype_of(mask)), b.like(above_lowest(dtype_of(mask)), mask)
    choice = producer(mask, "Where")
    if choice is not None and None not in map(number, choice.operands[1:]):
        condition, *options = choice.operands
        chosen = b.op("Where", condition, *(raised if number(x) == floor else x for x in options))
        return b.reshape(chosen, known_dims(mask))
    return b.op("Where", b.op("Equal", mask, b.like(floor, mask)), raised, mask)


def _row_maximum(b: Builder, mask: SSAValue) -> SSAValue:
    return b.op("ReduceMax", mask, [-1], keepdims=1) if known_dims(mask) else mask
