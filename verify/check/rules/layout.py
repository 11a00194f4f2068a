"""Ops that rearrange, repeat or join whole axes."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import chain

from onnx import numpy_helper

from ....base.parts import Parts, concatenate, in_order, joined
from ....base.reshaping import Sizes, reshape, runs
from ..indices import follow, need_whole
from ..step import Step, rule
from ..terms import FIRST, Linear, facts_of, typed
from ..values import REPEATED, UNKNOWN, Value, Zeros


@rule("Flatten Reshape Squeeze Unsqueeze")
def _reshape(step: Step) -> list[Value]:
    x, new = step[0], step.results[0].known_sizes
    old = _solved(x.known_sizes, new)
    new = _solved(new, old)
    axes, loose = reshape(tuple(map(x.parts, range(x.ndim))), old, new)
    for parts in loose:
        if not any(parts.classes):
            step.doubt("gathered parts that are out of order are reshaped across their ends")
    result = list(axes)
    for before, after in runs(old, new) if REPEATED in x.axes else ():
        if any(x.axes[axis] is REPEATED for axis in before):
            result[after[0] : after[-1] + 1] = [
                each or REPEATED for each in result[after[0] : after[-1] + 1]
            ]
    return [typed(x, step.results[0]._replace(sizes=new), tuple(result), *loose)]


def _solved(sizes: Sizes, other: Sizes) -> Sizes:
    """With one size that only the data decides, that size follows from the other shape."""
    unknown = [axis for axis, lengths in enumerate(sizes) if lengths[0] == UNKNOWN]
    if len(unknown) != 1:
        return sizes
    [axis], ranks = unknown, range(len(sizes[0]))
    counts = [math.prod(lengths[r] for lengths in other) * UNKNOWN for r in ranks]
    given = [max(math.prod(lengths[r] for lengths in sizes), 1) for r in ranks]
    if any(count % each for count, each in zip(counts, given, strict=True)):
        return sizes
    return (*sizes[:axis], tuple(counts[r] // given[r] for r in ranks), *sizes[axis + 1 :])


@rule("Transpose")
def _transpose(step: Step) -> list[Value]:
    x = step[0]
    order = step.attr("perm") or reversed(range(x.ndim))
    return [typed(x, step.results[0], tuple(x.axes[axis] for axis in order))]


@rule("Expand Tile")
def _repeat(step: Step) -> list[Value]:
    x, kind = step[0], step.results[0]
    added = kind.ndim - x.ndim
    axes: list[Parts | None] = [*[REPEATED] * added, *x.axes]
    loose = list(_unknown_sizes(step[1]))
    for axis, lengths in enumerate(x.known_sizes):
        if lengths != kind.known_sizes[added + axis]:
            loose += filter(None, [x.parts(axis)])
            axes[added + axis] = REPEATED
    return [typed(x, kind, tuple(axes), *loose)]


def _unknown_sizes(shape: Value) -> tuple[Parts, ...]:
    return () if shape.numbers else shape.own


@rule("ConstantOfShape")
def _constant_of_shape(step: Step) -> list[Value]:
    kind, fill = step.results[0], step.attr("value")
    is_zero = fill is None or not numpy_helper.to_array(fill).any()
    facts = kind._replace(zeros=Zeros.EVERYWHERE if is_zero else Zeros.NOWHERE, stored=True)
    return [typed(facts, kind, (REPEATED,) * kind.ndim, *_unknown_sizes(step[0]))]


@rule("Shape Size")
def _shape(step: Step) -> list[Value]:
    """Sizes that are known never come here. The others may differ wherever the values do."""
    return [typed(step.results[0], step.results[0], None, *step[0].own)]


@rule("Concat")
def _concat(step: Step) -> list[Value]:
    axis, kind, values = step.axis(0), step.results[0], step.operands
    across = {i: [(i, a) if a == axis else a for a in range(kind.ndim)] for i in values}
    flat = [_without(value, axis) for value in values.values()]
    [y] = follow(replace(step, inputs=flat), across, [range(kind.ndim)], Linear(adds=values))
    every = [value.parts(axis) for value in values.values()]
    placed = [parts for parts in every if parts]
    if len(placed) == len(every) and (whole := _rejoined(placed)):
        pass
    elif any(any(parts.classes) for parts in placed):
        lengths = (value.known_sizes[axis] for value in values.values())
        whole = concatenate(
            [p.compact if p else Parts.whole(n) for p, n in zip(every, lengths, strict=True)]
        )
    else:
        whole = REPEATED if all(value.axes[axis] is REPEATED for value in values.values()) else None
        for value in values.values():
            need_whole(step, value, axis)
    is_padded = axis == 0 and step[0].zeros in (Zeros.EVERYWHERE, Zeros.FIRST_ROW)
    if is_padded and y.zeros is Zeros.NOWHERE:
        y = y._replace(zeros=Zeros.FIRST_ROW)
    return [typed(y, kind, (*y.axes[:axis], whole, *y.axes[axis + 1 :]))]


def _rejoined(pieces: list[Parts]) -> Parts | None:
    """The parts of one axis that these are pieces of, if they can be."""
    size, kind = pieces[0].size, pieces[0].kind
    held = tuple(joined(chain(*each)) for each in zip(*(p.held for p in pieces), strict=True))
    is_one_axis = kind == "gathered" or all(map(in_order, held))
    is_alike = all((each.size, each.kind) == (size, kind) for each in pieces)
    return Parts(size, held, kind) if is_alike and is_one_axis else None


def _without(value: Value, axis: int) -> Value:
    return value._replace(axes=(*value.axes[:axis], None, *value.axes[axis + 1 :]))


@rule("SequenceConstruct SequenceInsert")
def _sequence(step: Step) -> list[Value]:
    """A sequence is known by what holds for all its tensors, as if they were concatenated."""
    items = step.inputs if step.kind == "SequenceConstruct" else step.inputs[:2]
    sizes = step[len(items) - 1].known_sizes
    kind = Value.whole(step[0].dtype, ((UNKNOWN,) * step.ranks, *sizes[1:]))
    return [*_concat(replace(step, inputs=items, results=[kind]))]


@rule("ConcatFromSequence")
def _concat_from_sequence(step: Step) -> list[Value]:
    if step.attr("axis") == 0 and not step.attr("new_axis"):
        return [step[0]]
    return [typed(facts_of(step, {0: step[0]}, FIRST), step.results[0], None, *step[0].placed)]
