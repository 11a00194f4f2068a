"""The row for Slice, and what a Slice's operands mean."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Final

from ....base import dims
from ....base.dims import Dim
from ....ir.factors import Axis, Factor, FactorMap, Role, Sum, axis_of, factors_for, fresh, ranked
from ....ir.op import Op
from ....ir.query import dims_of, ints_of
from ....ir.types import shape_of

FAR: Final = (1 << 31) - 1
"""Slice bounds from here on mean "to the end"; exporters write INT32_MAX or INT64_MAX."""


@dataclass(frozen=True)
class SliceSpan:
    """What a Slice keeps of one axis. `start` is clamped; None is unknown."""

    start: Dim | None
    length: Dim | None
    step: int


def _clamp(bound: Dim, size: Dim | None, low: int, margin: int) -> Dim | None:
    """A slice bound counted from the front and held within `low .. size - margin`."""
    if size is None:
        return 0 if bound == 0 and margin == 0 else None
    if isinstance(bound, int) and abs(bound) >= FAR:
        return size - margin if bound > 0 else low
    if dims.is_nonnegative(bound):
        return dims.minimum(bound, size - margin)
    return dims.maximum(bound + size, low) if dims.is_nonnegative(-1 - bound) else None


def slice_spans(op: Op) -> dict[int, SliceSpan] | None:
    """The span on each axis that a Slice names, or None if the axes are not constant."""
    shape = shape_of(op.operands[0])
    starts, ends = dims_of(op.input("starts")), dims_of(op.input("ends"))
    count = listed[0] if (listed := shape_of(op.operands[1])) else None
    if shape is None or not isinstance(count, int):
        return None
    axes = range(count) if op.input("axes") is None else ints_of(op.input("axes"))
    steps = [1] * count if op.input("steps") is None else ints_of(op.input("steps"))
    if axes is None or steps is None:
        return None
    if 0 in steps or any(v is not None and len(v) != count for v in (ends, axes, steps)):
        raise op.error("needs as many starts as ends, axes and steps, and no step of 0")
    spans: dict[int, SliceSpan] = {}
    for index, (written, step) in enumerate(zip(axes, steps, strict=True)):
        axis = axis_of(op, written, len(shape))
        margin = int(step < 0)
        start = None if starts is None else _clamp(starts[index], shape[axis], 0, margin)
        stop = None if ends is None else _clamp(ends[index], shape[axis], -margin, margin)
        length = None
        if start is not None and stop is not None and (step > 0 or isinstance(shape[axis], int)):
            gap = dims.maximum(stop - start if step > 0 else start - stop, 0)
            length = 0 if shape[axis] == 0 else dims.ceil_div(gap, abs(step))
        elif start is not None and (start + 1, stop, step) == (shape[axis], -1, -1):
            length = shape[axis]
        spans[axis] = SliceSpan(start, length, step)
    return spans


@factors_for("Slice")
def _slice(op: Op) -> FactorMap:
    shape, spans = ranked(op.operands[0]), slice_spans(op)
    if spans is None:
        return FactorMap([], [fresh([None] * len(shape), Role.WHOLE)])
    source: list[Axis] = list(fresh(shape))
    result, written = list(source), dims_of(op.input("starts")) or ()
    for axis, span in spans.items():
        size, start, length = shape[axis], span.start, span.length
        if size is None or start is None or length is None or length == 0:
            source[axis], result[axis] = fresh([size, length], Role.WHOLE)
            continue
        result[axis] = kept = Factor(length, Role.POSITIONAL)
        if span.step == 1:
            before, after = fresh([start, size - start - length], Role.UNUSED)
            source[axis] = kept if length == size else Sum((before, kept, after))
        elif size == length * span.step and written == (start,) and start in range(span.step):
            source[axis] = (kept, Factor(span.step, Role.WHOLE))
        else:
            source[axis], result[axis] = fresh([size, length], Role.WHOLE)
    return FactorMap([source], [result], linear=((0,),))
