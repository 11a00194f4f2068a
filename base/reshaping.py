"""Carries the ranks' parts of a tensor's axes through a reshape."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import TypeAlias

from .parts import Lengths, Parts, is_whole, merge, separate

Axes: TypeAlias = tuple[Parts | None, ...]
"""The parts of each axis of a tensor; None where every rank has all of it."""
Sizes: TypeAlias = tuple[Lengths, ...]
"""For each axis of a tensor, its length on each rank."""


def is_unit(lengths: Lengths) -> bool:
    return lengths.count(1) == len(lengths)


def _product(sizes: Sequence[Lengths]) -> Lengths:
    return tuple(map(prod, zip(*sizes, strict=True)))


def runs(old: Sizes, new: Sizes) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of old and new axes with as many elements, leaving out axes of 1."""
    before, after = ([i for i, each in enumerate(s) if not is_unit(each)] for s in (old, new))
    while before and after:
        i = j = 1
        while (a := _product([old[k] for k in before[:i]])) != (
            b := _product([new[k] for k in after[:j]])
        ):
            takes_old = j == len(after) or (sum(a) < sum(b) and i < len(before))
            if takes_old and i == len(before):
                return
            i, j = i + takes_old, j + (not takes_old)
        yield before[:i], after[:j]
        before, after = before[i:], after[j:]


def _regroup(pieces: Sequence[Parts], sizes: Sequence[Lengths]) -> list[Parts] | None:
    rest: Parts | None = pieces[0]
    for piece in pieces[1:]:
        rest = rest and merge(rest, piece)
    found: list[Parts] = []
    for index, lengths in enumerate(sizes[:-1], 1):
        if rest is None or not (pair := separate(rest, lengths, _product(sizes[index:]))):
            return None
        found.append(pair[0])
        rest = pair[1]
    return rest and [*found, rest]


@lru_cache(maxsize=1 << 12)
def reshape(axes: Axes, old: Sizes, new: Sizes) -> tuple[Axes, tuple[Parts, ...]]:
    """The new axes' parts, and those parts that belong to no axis any more.

    A rank's shape does not say whether `[16] -> [1, 16]` makes one head of several, or only adds
    an axis. Such parts are left without an axis too.
    """
    result: list[Parts | None] = [None] * len(new)
    placed, unordered = set[int](), set[int]()
    for before, after in runs(old, new):
        if not any(axes[i] for i in before):
            continue
        pieces = [axes[i] or Parts.whole(old[i]) for i in before]
        sizes = [new[j] for j in after]
        exact = len(before) == len(after) == 1
        found = pieces if exact else _regroup([piece.compact for piece in pieces], sizes)
        units = sum(map(is_unit, old[: before[0]]))
        if found is None or any(
            sum(map(is_unit, new[:j])) > units and could_be_one(parts)
            for j, parts in zip(after, found, strict=True)
        ):
            continue
        later = sum(map(is_unit, new[after[0] :])) > sum(map(is_unit, old[before[0] :]))
        if later and any(map(_is_strided, found)):
            unordered.update(before)
            continue
        placed.update(before)
        for j, parts in zip(after, found, strict=True):
            result[j] = None if is_whole(parts) else parts
    loose = (
        replace(parts, kind="own") if axis in unordered else parts
        for axis, parts in enumerate(axes)
        if parts and axis not in placed
    )
    return tuple(result), tuple(loose)


def _is_strided(parts: Parts) -> bool:
    """Whether a rank could have one position of an inner axis, as in `[4] -> [4, 1]`."""
    return any(parts.classes) and tuple(map(len, parts.held)) == parts.lengths


def could_be_one(parts: Parts) -> bool:
    """Whether each rank's part could be one position of an outer axis, as one head is."""
    is_even = len(set(parts.lengths)) == 1 and set(map(len, parts.held)) == {1}
    return is_even and any(parts.classes)
