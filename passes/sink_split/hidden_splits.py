"""Recognises Slices that between them split a tensor, and Gathers that unstack one.

The Gathers take experts whose rows are stacked along an axis of their own, as `[experts, rows, K]`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from xdsl.ir import SSAValue

from ...base.dims import Dim, is_nonnegative
from ...dialects.tensor.factors.indexing import slice_spans
from ...dialects.tensor.stacking import stored_source
from ...ir.builder import Builder
from ...ir.op import Op
from ...ir.query import known_shape, producer, users, weight_of
from ...ir.types import shape_of
from ...rewrite.rules.builtins import dim, scalar
from .pieces import RULES, axis_from_front


class _Range(NamedTuple):
    axis: int
    start: Dim
    stop: Dim


def _range_of(op: Op) -> _Range | None:
    """What a Slice keeps, if it is one range along one axis."""
    if not (spans := slice_spans(op)):
        return None
    shape = known_shape(op.operands[0])
    cuts = [
        (axis, span)
        for axis, span in spans.items()
        if span.step != 1 or span.length is None or span.length != shape[axis]
    ]
    if len(cuts) != 1:
        return None
    [(axis, span)] = cuts
    if span.step != 1 or span.start is None or span.length in (None, 0) or shape[axis] is None:
        return None
    return _Range(axis, span.start, span.start + span.length)


@RULES.function
def sibling_slices(first: SSAValue) -> list[Any] | None:
    """The axis, and then `first` with the Slices that continue where it ends."""
    root = cast("Op", producer(first))
    source, own = root.operands[0], _range_of(root)
    if own is None or weight_of(source) is not None or source.has_one_use():
        return None
    size = known_shape(source)[own.axis]
    ranges: dict[SSAValue, _Range] = {
        op.results[0]: kept
        for op in users(source)
        if op.kind == "Slice" and op.parent is root.parent and op.operands[0] is source
        if (kept := _range_of(op)) and kept.axis == own.axis
    }
    if own.start != 0 and any(other.stop == own.start for other in ranges.values()):
        return None
    by_start = {kept.start: value for value, kept in ranges.items()}
    chain = [first]
    while (following := by_start.pop(ranges[chain[-1]].stop, None)) is not None:
        chain.append(following)
    if len(chain) < 2 or size is None or not is_nonnegative(size - ranges[chain[-1]].stop):
        return None
    if own.start != 0 or ranges[chain[-1]].stop != size:
        # A Split copies the rest too, which pays only if it can then sink.
        kinds = [{user.kind for user in users(value)} for value in chain]
        if not kinds[0].intersection(*kinds) - {"return"}:
            return None
    return [own.axis, *chain]


@RULES.builder
def split_like(
    builder: Builder, source: SSAValue, axis: int, slices: Sequence[SSAValue]
) -> list[SSAValue]:
    ranges = [cast("_Range", _range_of(cast("Op", producer(value)))) for value in slices]
    size = cast("Dim", known_shape(source)[axis])
    before, after = ([gap] if gap != 0 else [] for gap in (ranges[0].start, size - ranges[-1].stop))
    lengths = [each.stop - each.start for each in ranges]
    return builder.split(source, axis, [*before, *lengths, *after])[len(before) :][: len(slices)]


@RULES.function
def sibling_gathers(first: SSAValue, source: SSAValue, axis: int) -> list[SSAValue] | None:
    """`source[0]`, which is `first`, then `source[1]` and so on to the end of the axis."""
    count = dim(source, axis)
    if not isinstance(count, int) or count < 2 or weight_of(source) is not None:
        return None
    items = {
        scalar(op.operands[1]): op.results[0]
        for op in users(source)
        if op.kind == "Gather" and op.parent is first.owner.parent and op.operands[0] is source
        if axis_from_front(op) == axis and shape_of(op.operands[1]) == ()
    }
    if len(items) < count or not all(index in items for index in range(count)):
        return None
    return [first, *(items[index] for index in range(1, count))]


@RULES.function
def are_expert_rows(items: Sequence[SSAValue], axis: int) -> bool:
    """Whether each item has rows along `axis`, and is multiplied by a weight.

    Q, K and V are unstacked too, and merging their axes would gain nothing.
    """
    shape = shape_of(items[0])
    if shape is None or None in shape or axis >= len(shape) - 1:
        return False
    return all(map(_is_projected, items))


def _is_projected(item: SSAValue) -> bool:
    return any(
        op.operands[0] is item and weight_of(stored_source(op.operands[1])) is not None
        for op in users(item)
        if op.kind in ("MatMul", "Gemm")
    )


@RULES.builder
def end_to_end(builder: Builder, stack: SSAValue, items: Sequence[SSAValue], axis: int) -> SSAValue:
    """The stack with its `axis` merged into the next one."""
    shape = list(cast("Sequence[Dim]", shape_of(items[0])))
    shape[axis] *= len(items)
    return builder.reshape(stack, shape)
