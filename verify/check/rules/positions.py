"""Ops that pick or add positions along an axis."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

from ....base.parts import PADDING, Parts, Ranges, joined, ranges_of, select
from ....base.reshaping import could_be_one, is_unit
from ..indices import follow, need_whole, trailing
from ..sizes import sliced
from ..step import Step, rule
from ..terms import FIRST, NOT_LINEAR, opaque, typed, unreduced
from ..values import REPEATED, UNKNOWN, Value, Zeros, own_values, related


def picked(x: Value, kind: Value, picks: Mapping[int, Sequence[Ranges]]) -> Value:
    """The result of picking, along some axes, some ranges on each rank."""
    axes, loose = list(x.axes), list[Parts]()
    for axis, each in picks.items():
        before = axes[axis]
        if before is REPEATED or (before is None and len(set(each)) == 1):
            continue
        parts = select(before or Parts.whole(x.known_sizes[axis]), tuple(each))
        if before is None and any(related(parts, own) for own in x.own):
            # The axis may be what the ranks differ in, so these are no positions of a whole.
            loose.append(own_values(parts.classes))
            continue
        is_shared = not any(parts.classes) and parts.kind != "gathered"
        axes[axis] = None if is_shared else parts
    units = [a for a in picks if is_unit(kind.known_sizes[a]) and not is_unit(x.known_sizes[a])]
    for axis in range(min(units, default=x.ndim) + 1, x.ndim):
        # What is left of heads that were packed by kind may be the rank's one head.
        if (parts := axes[axis]) and axis not in picks and could_be_one(parts):
            axes[axis] = None
            loose.append(parts)
    zeros = Zeros.NOWHERE if x.zeros is Zeros.FIRST_ROW else x.zeros
    return typed(x._replace(zeros=zeros), kind, tuple(axes), *loose)


def _by_unknown(step: Step, axes: Sequence[int]) -> list[Value]:
    """Positions that only the data decides, which may be each rank's own."""
    x, bounds = step[0], [*step.operands.values()][1:]
    own = [parts for value in bounds if not value.numbers for parts in value.own]
    if not own:
        own = [parts for axis in axes for parts in need_whole(step, x, axis)]
    own += filter(None, map(x.parts, axes))
    kept = tuple(None if axis in axes else parts for axis, parts in enumerate(x.axes))
    facts = x._replace(stored=False, zeros=Zeros.NOWHERE)
    unknown = (UNKNOWN,) * step.ranks
    sizes = tuple(unknown if axis in axes else each for axis, each in enumerate(x.known_sizes))
    return [typed(facts, Value.whole(x.dtype, sizes), kept, *own)] * len(step.results)


@rule("Slice")
def _slice(step: Step) -> list[Value]:
    x = step[0]
    if step.get(3) and not step.ints(3):
        return opaque(step, "its axes are not known")
    axes = [axis % x.ndim for axis in step.ints(3) or range(step[1].shape(0)[0])]
    if not all(value.numbers for value in [*step.operands.values()][1:]):
        return _by_unknown(step, axes)
    picks: dict[int, list[Ranges]] = {axis: [] for axis in axes}
    for rank in range(step.ranks):
        starts, ends, strides = (step.ints(i, rank) or [1] * len(axes) for i in (1, 2, 4))
        for axis, *bounds in zip(axes, starts, ends, strides, strict=True):
            span = sliced(x.known_sizes[axis][rank], *bounds)
            ranges = joined([(span.start, span.stop)]) if span.step == 1 else ranges_of(span)
            picks[axis].append(ranges)
    return [picked(x, step.results[0], picks)]


@rule("Split")
def _split(step: Step) -> list[Value]:
    x, axis = step[0], step.axis(0)
    if step.get(1) and not step[1].numbers:
        return _by_unknown(step, [axis])
    if axis == 0 and [piece.sizes for piece in x.pieces] == [kind.sizes for kind in step.results]:
        return list(x.pieces)
    lengths = zip(*(kind.known_sizes[axis] for kind in step.results), strict=True)
    spans = zip(*(pairwise([0, *accumulate(each)]) for each in lengths), strict=True)
    return [
        picked(x, kind, {axis: [joined([span]) for span in each]})
        for kind, each in zip(step.results, spans, strict=True)
    ]


@rule("Pad")
def _pad(step: Step) -> list[Value]:
    x, fill = step[0], step.get(2)
    if not step[1].numbers or (step.get(3) and not step.ints(3)):
        return _by_unknown(step, range(x.ndim))
    if x.partial and fill and fill.zeros is not Zeros.EVERYWHERE:
        raise unreduced(x, "each rank pads it with a number other than 0")
    axes = [axis % x.ndim for axis in step.ints(3) or range(x.ndim)]
    picks: dict[int, list[Ranges]] = {axis: [] for axis in axes}
    for rank in range(step.ranks):
        pads = step.ints(1, rank) or []
        for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
            kept = max(-before, 0), x.known_sizes[axis][rank] + min(after, 0)
            front, back = ((PADDING, PADDING + count) for count in (before, after))
            picks[axis].append(joined([front, kept, back]))
    if fill and fill.zeros is not Zeros.EVERYWHERE:
        x = x._replace(zeros=Zeros.NOWHERE)
    return [picked(x, step.results[0], picks)]


@rule("CumSum CumProd TopK")
def _along_an_axis(step: Step) -> list[Value]:
    x = step[0]
    if (axes := [step.axis(-1)] if step.kind == "TopK" else step.ints(1)) is None:
        return opaque(step, "its axis is not known")
    indices = [None if axis == axes[0] % x.ndim else axis for axis in range(x.ndim)]
    return follow(step, {0: indices}, [indices] * 2, FIRST if step.kind == "CumSum" else NOT_LINEAR)


@rule("Trilu")
def _triangle(step: Step) -> list[Value]:
    """Where the ranks have diagonals of their own, those may make up for their parts' offsets."""
    x, diagonal = step[0], step.get(1)
    is_shifted = diagonal is not None and bool(diagonal.own)
    indices = [axis if is_shifted or axis < x.ndim - 2 else None for axis in range(x.ndim)]
    operands = {0: indices} | ({1: trailing(diagonal, [])} if diagonal else {})
    return follow(step, operands, [indices], FIRST)
