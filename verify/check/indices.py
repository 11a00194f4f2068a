"""Follows the ranks' parts through an op that is written as an einsum is, with indices."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import reduce
from typing import TypeAlias

from ...base.parts import Parts, in_order, length_of
from ...base.reshaping import is_unit
from .findings import Fault
from .step import Step
from .terms import NOT_LINEAR, Linear, facts_of, typed, unreduced
from .values import REPEATED, Value, Zeros, check_orders, describe, product, related

Indices: TypeAlias = Sequence[Hashable]
"""An index for each axis of a value. None stands for an axis that must be whole."""


def trailing(value: Value, indices: Indices) -> Indices:
    """The indices of a value that is broadcast against `indices`."""
    return [*[None] * value.ndim, *indices][len(indices) :]


def follow(
    step: Step,
    operands: Mapping[int, Indices],
    results: Sequence[Indices],
    linear: Linear = NOT_LINEAR,
    summed: Collection[Hashable] = (),
) -> list[Value]:
    """Operands that are not listed only say how the op works, as sizes do.

    An index that no result has is `summed`, or else each rank is left with a result of its own.
    """
    values = {index: value for index in operands if (value := step.get(index))}
    holders: dict[Hashable, list[tuple[Value, Parts | None]]] = {}
    loose: list[Parts] = []
    for position, value in values.items():
        for axis, index in zip(range(value.ndim), operands[position], strict=True):
            if index is None:
                loose += need_whole(step, value, axis)
            elif not is_unit(value.known_sizes[axis]):
                holders.setdefault(index, []).append((value, value.axes[axis]))
    facts = facts_of(step, values, linear)
    found = {index: _meet(step, each) for index, each in holders.items()}
    kept = {index for indices in results for index in indices}
    for index, parts in found.items():
        if index in kept or parts is None or parts is REPEATED:
            continue
        if index in summed and any(parts.classes):
            weights = [held for value, held in holders[index] if value.stored and held]
            facts = _summed_over(step, facts, parts, weights)
        elif index in summed and not in_order(parts.held[0]):
            step.doubt("it sums over gathered parts that are padded or out of order")
        else:
            loose.append(parts)
    return [
        typed(facts, kind, tuple(found.get(index) for index in indices), *loose)
        for kind, indices in zip(step.results, results, strict=False)
    ]


def _summed_over(step: Step, facts: Value, parts: Parts, weights: Sequence[Parts]) -> Value:
    is_weight = bool(weights)
    if facts.partial and product(facts.partial, parts.classes) == facts.partial:
        raise unreduced(facts, "each rank takes only a part of it")
    check_orders(facts.own, parts, certain=is_weight)
    if any(map(_overlaps, weights)):
        raise Fault("sums over parts of a weight that overlap, so some terms count twice")
    if _overlaps(parts):
        step.doubt("it sums over parts that overlap or are padded")
    partial = product(facts.partial, parts.classes)
    return facts._replace(partial=partial, of_weights=facts.of_weights or is_weight)


def _overlaps(parts: Parts) -> bool:
    spans = [span for ranges in set(parts.held) for span in ranges if span[0] >= 0]
    return length_of(tuple(spans)) > length_of(parts.covered)


def need_whole(step: Step, value: Value, axis: int) -> list[Parts]:
    """Return the parts by which results differ if an op that needs all of an axis has less."""
    if (parts := value.parts(axis)) is None:
        return []
    if not (_is_bookkeeping(value) or any(other.route for other in step.operands.values())):
        if any(parts.classes):
            held = f"{describe(parts.held[0])} of {parts.size}"
            message = f"{step.kind} needs all of axis {axis}, but the rank holds {held}"
            raise Fault(message, certain=False)
        check_gathered(parts)
        if not in_order(parts.held[0]):
            step.doubt(f"axis {axis} still has the padding of its parts")
    return [parts]


def _is_bookkeeping(value: Value) -> bool:
    """Each rank counts and sorts its own rows, and has them in an order of its own."""
    return not value.dtype.is_float or value.route is not None


def check_gathered(parts: Parts) -> None:
    """Parts that have been joined must be in order, though they may end in padding."""
    for rank, ranges in enumerate(parts.held):
        starts = [start for start, _ in ranges if start >= 0]
        if starts != sorted(starts):
            message = f"reads parts that were gathered out of order: {describe(ranges)}"
            raise Fault(message, rank, certain=False)


def _meet(step: Step, holders: Sequence[tuple[Value, Parts | None]]) -> Parts | None:
    """The parts of an index, which all the axes that have it must agree on."""
    placed = [(value, parts) for value, parts in holders if parts and parts is not REPEATED]
    if not placed:
        return REPEATED if all(parts for _, parts in holders) else None
    certain = any(value.stored for value, _ in placed)
    own = [parts for value, _ in holders for parts in value.own]
    parts = reduce(lambda a, b: _agree(step, a, b, own, certain), (parts for _, parts in placed))
    for value in (value for value, held in holders if held is None):
        if value.zeros is Zeros.EVERYWHERE or any(related(own, parts) for own in value.own):
            continue
        if any(parts.classes):
            step.doubt("each rank's part of an axis meets a value that is the same on all ranks")
        elif not any(_is_bookkeeping(each) for each, _ in holders):
            check_gathered(parts)
    return parts


def _agree(step: Step, a: Parts, b: Parts, own: Sequence[Parts], certain: bool) -> Parts:
    """Axes of different lengths, such as those of heads and of KV heads, must be in one order."""
    x, y = a.compact, b.compact
    if x.held == y.held:
        return a
    if not any(a.classes) or not any(b.classes):
        for parts in (a, b):
            if not any(parts.classes):
                check_gathered(parts)
        return a if any(a.classes) else b
    if not related(a, b):
        raise Fault("its operands are divided along one axis over different ranks", certain=certain)
    coarse, fine = sorted((a, b), key=lambda parts: (max(parts.classes), parts.compact.size))
    check_orders([coarse, *own], fine, certain=certain)
    if (a.kind == "slots") != (b.kind == "slots"):
        return b if a.kind == "slots" else a
    if x.size == y.size and x.lengths == y.lengths:
        step.doubt(f"the parts {describe(x.held[0])} and {describe(y.held[0])} may not be alike")
    return fine
