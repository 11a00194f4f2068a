"""Rows for ops that read or write at given positions, and what a Slice's operands mean."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Final

from ....base import dims
from ....base.dims import Dim, same
from ....ir.factors import (
    Axis,
    Factor,
    FactorMap,
    NoFactorsError,
    Role,
    Sum,
    axis_of,
    factors_for,
    fresh,
    ranked,
)
from ....ir.op import Op
from ....ir.query import dims_of, ints_of
from ....ir.types import dtype_of, shape_of

FAR: Final = (1 << 31) - 1
"""Slice bounds from here on mean "to the end"; exporters write INT32_MAX or INT64_MAX."""

_AMBIGUOUS_ENDS: Final = (FAR, (1 << 63) - 1)
"""With a negative step, ONNX keeps nothing up to these ends, but onnxruntime goes to the front."""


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
        if step < 0 and ends is not None and ends[index] in _AMBIGUOUS_ENDS:
            stop = None
        length = None
        if start is not None and stop is not None and (step > 0 or isinstance(shape[axis], int)):
            gap = dims.maximum(stop - start if step > 0 else start - stop, 0)
            # The formula is written into the model, where rounding up by such a step overflows.
            kept = dims.minimum(gap, 1) if abs(step) >= FAR else dims.ceil_div(gap, abs(step))
            length = 0 if shape[axis] == 0 else kept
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


@factors_for("Gather")
def _gather(op: Op) -> FactorMap:
    data, indices = fresh(ranked(op.operands[0])), fresh(ranked(op.operands[1]))
    axis = axis_of(op, op.attr("axis"), len(data))
    dtype = dtype_of(op.operands[0])
    data[axis].role = Role.LOOKUP if dtype.is_float or dtype.is_integer else Role.WHOLE
    layout: list[Axis] = list(data)
    size, index = data[axis].size, ints_of(op.operands[1]) or ()
    if isinstance(size, int) and len(index) == 1 and -size <= index[0] < size:
        before, after = fresh([index[0] % size, size - index[0] % size - 1], Role.UNUSED)
        layout[axis] = Sum((before, Factor(1, Role.WHOLE), after))
    return FactorMap(
        [layout, indices], [[*data[:axis], *indices, *data[axis + 1 :]]], linear=((0,),)
    )


def _index_depth(op: Op, rank: int) -> int:
    shape = ranked(op.operands[1])
    if not shape or not isinstance(shape[-1], int):
        raise NoFactorsError
    if shape[-1] > rank:
        raise op.error(f"indices of length {shape[-1]} do not fit {op.operands[0].type}")
    return shape[-1]


@factors_for("GatherND")
def _gather_nd(op: Op) -> FactorMap:
    data, indices = fresh(ranked(op.operands[0])), fresh(ranked(op.operands[1]))
    batch = op.attr("batch_dims")
    end = batch + _index_depth(op, len(data) - batch)
    data[:batch] = indices[:batch]
    factors = FactorMap([data, indices], [[*indices[:-1], *data[end:]]], linear=((0,),))
    return factors.mark(Role.WHOLE, [*data[batch:end], indices[-1]])


@factors_for("ScatterND")
def _scatter_nd(op: Op) -> FactorMap:
    data, indices = fresh(ranked(op.operands[0])), fresh(ranked(op.operands[1]), Role.WHOLE)
    depth = _index_depth(op, len(data))
    linear = ((0, 2),) if op.attr("reduction") in ("none", "add") else ()
    factors = FactorMap([data, indices, [*indices[:-1], *data[depth:]]], [data], linear=linear)
    return factors.mark(Role.WHOLE, data[:depth])


def _along_axis(op: Op) -> tuple[list[Factor], list[Factor]]:
    """Layouts of data and indices that line up on every axis but one, where their sizes agree."""
    data, indices = fresh(ranked(op.operands[0])), fresh(ranked(op.operands[1]))
    if len(data) != len(indices):
        raise op.error("needs data and indices of one rank")
    indexed = axis_of(op, op.attr("axis"), len(data))
    for axis, (a, b) in enumerate(zip(data, indices, strict=True)):
        if axis != indexed and same(a.size, b.size):
            indices[axis] = a
        else:
            a.role = Role.WHOLE
            b.role = Role.PARALLEL if (axis, op.kind) == (indexed, "GatherElements") else Role.WHOLE
    return data, indices


@factors_for("GatherElements")
def _gather_elements(op: Op) -> FactorMap:
    data, indices = _along_axis(op)
    return FactorMap([data, indices], [indices], linear=((0,),))


@factors_for("ScatterElements")
def _scatter_elements(op: Op) -> FactorMap:
    data, indices = _along_axis(op)
    linear = ((0, 2),) if op.attr("reduction") in ("none", "add") else ()
    return FactorMap([data, indices, indices], [data], linear=linear)


@factors_for("TensorScatter")
def _tensor_scatter(op: Op) -> FactorMap:
    cache = fresh(ranked(op.operands[0]))
    axis, update = axis_of(op, op.attr("axis"), len(cache)), list(cache)
    update[axis] = Factor(None, Role.WHOLE)
    return FactorMap([cache, update, cache[:1]], [cache]).whole(axis)


@factors_for("TopK")
def _top_k(op: Op) -> FactorMap:
    data, count = fresh(ranked(op.operands[0])), dims_of(op.input("K"))
    axis, result = axis_of(op, op.attr("axis"), len(data)), list(data)
    result[axis] = Factor(count[0] if count else None, Role.WHOLE)
    return FactorMap([data], [result, result]).whole(axis)


@factors_for("OneHot")
def _one_hot(op: Op) -> FactorMap:
    indices, depth = fresh(ranked(op.operands[0])), dims_of(op.input("depth"))
    if not depth:
        raise NoFactorsError
    result: list[Axis] = list(indices)
    result.insert(axis_of(op, op.attr("axis"), len(indices) + 1), Factor(depth[0], Role.WHOLE))
    return FactorMap([indices], [result])


@factors_for("Trilu")
def _trilu(op: Op) -> FactorMap:
    layout = fresh(ranked(op.operands[0]))
    return FactorMap([layout], [layout]).mark(Role.WHOLE, layout[-2:])
