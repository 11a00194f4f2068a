"""Builds the one additive mask, such that rows with nothing to attend to keep their results.

On such a row plain ops give the mean of the values if it holds the lowest finite number, and NaN
if it holds -inf. Attention gives zeros for -inf, and in onnxruntime for the lowest number too.
"""

from __future__ import annotations

import math
from typing import Final

from xdsl.ir import SSAValue

from ...dialects.builder import Builder
from ...dialects.dims import Dim
from ...dialects.rules import DeclineError
from ...dialects.tensor import producer
from ...dialects.types import dtype_of
from .layout import Layout, sizes
from .numbers import above_lowest, lowest, number, possible_values, resolution
from .scores import Scores, Step, factor_of

_HIDES: Final = -5e3
"""A fill this low leaves a key no weight beside one that is visible."""
_SWALLOWS_SMALL_SCORES: Final = 32.0
_SWALLOWS_ALL_SCORES: Final = 1e8
"""Resolutions at which adding a score to a fill value changes nothing."""


def combined_mask(b: Builder, scores: Scores, layout: Layout) -> SSAValue | None:
    """What the masking ops make of scores that are all zero."""
    mask = None
    for step in scores.masks:
        mask = _apply(b, step, mask, layout)
    return mask


def _apply(b: Builder, step: Step, mask: SSAValue | None, layout: Layout) -> SSAValue:
    if mask is None and step.op.kind == "Add":
        return layout.place(b, step.other, step.rows)
    so_far = b.like(0, step.scores) if mask is None else mask

    def operand(value: SSAValue) -> SSAValue:
        if value is step.scores:
            return so_far
        constant = number(value) if dtype_of(value).is_float else None
        return layout.place(b, value, step.rows) if constant is None else b.like(constant, value)

    return b.op(step.op.kind, *map(operand, step.op.operands))


def queries_for(b: Builder, scores: Scores, q: SSAValue, mask: SSAValue) -> SSAValue:
    """The queries, zeroed in rows whose scores the source replaces by a modest fill value.

    Adding such a value would leave the scores showing where the whole row is masked.
    """
    fills = [f for f in _fills(scores) if resolution(scores.dtype, f) < _SWALLOWS_ALL_SCORES]
    if not fills:
        return q
    has_bias = any(step.op.kind in ("Add", "Sub") for step in scores.masks)
    if has_bias and resolution(scores.dtype, max(fills)) < _SWALLOWS_SMALL_SCORES:
        raise DeclineError(
            f"some scores are replaced by {max(fills):g} and others have a mask added, which one "
            "mask cannot reproduce on padded rows; fill with -inf or the lowest finite value"
        )
    is_hidden = b.op("Less", _row_maximum(b, mask), b.like(max(fills) / 2, mask))
    return b.op("Where", is_hidden, b.like(0, q), q)


def _fills(scores: Scores) -> list[float]:
    """The values that selections put in place of scores, as the softmax sees them."""
    fills: list[float] = []
    for step in scores.masks:
        if step.op.kind == "Where" and (fill := number(step.other)) is not None:
            fills.append(fill)
        elif step.op.kind in ("Mul", "Div"):
            fills = [fill * (factor_of(step.op, step.other) or 0) for fill in fills]
    for fill in fills:
        if not fill <= _HIDES:
            raise DeclineError(f"some scores are replaced by {fill:g}, which does not hide them")
    return fills


def finished_mask(b: Builder, scores: Scores, mask: SSAValue, queries: Dim, keys: Dim) -> SSAValue:
    """The mask as Attention needs it. Layers that share a mask share these ops too."""
    values = possible_values(mask)
    if values is None or lowest(scores.dtype) in values:
        mask = _off_lowest(b, mask)
    if not scores.nan_guard and (values is None or -math.inf in values):
        is_empty = b.op("Equal", _row_maximum(b, mask), b.like(-math.inf, mask))
        mask = b.op("Where", is_empty, b.like(math.nan, mask), mask)
    # onnxruntime broadcasts a mask over batch and heads only.
    return b.expand(mask, (*(1, 1, *sizes(mask)[:-2])[-2:], queries, keys))


def _off_lowest(b: Builder, mask: SSAValue) -> SSAValue:
    """Raise the lowest finite number by one step, so that no runtime takes it for -inf."""
    floor, raised = lowest(dtype_of(mask)), b.like(above_lowest(dtype_of(mask)), mask)
    choice = producer(mask, "Where")
    if choice is not None and None not in map(number, choice.operands[1:]):
        condition, *options = choice.operands
        chosen = b.op("Where", condition, *(raised if number(x) == floor else x for x in options))
        return b.reshape(chosen, sizes(mask))
    return b.op("Where", b.op("Equal", mask, b.like(floor, mask)), raised, mask)


def _row_maximum(b: Builder, mask: SSAValue) -> SSAValue:
    return b.op("ReduceMax", mask, [-1], keepdims=1) if sizes(mask) else mask
