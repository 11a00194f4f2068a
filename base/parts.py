"""Which positions of a whole axis each rank holds, and what becomes of them when data moves.

The writer follows a weight's views with this, and the check of a plan follows the graphs.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, chain, pairwise
from typing import Final, Literal, TypeAlias

import numpy as np

from .dtypes import Array

Ranges: TypeAlias = tuple[tuple[int, int], ...]
Lengths: TypeAlias = tuple[int, ...]
"""An axis's length on each rank."""
Classes: TypeAlias = tuple[int, ...]
"""A number for each rank. Ranks with the same number hold the same thing."""

PADDING: Final = -(1 << 50)
"""A range that starts here stands for no positions of the whole."""
_MOST_LABELS: Final = 1 << 22
_MOST_RANGES: Final = 1 << 14


def joined(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """Without empty ranges, and with neighbours merged."""
    found: list[tuple[int, int]] = []
    for start, stop in ranges:
        if found and found[-1][1] == start:
            found[-1] = found[-1][0], stop
        elif start < stop:
            found.append((start, stop))
    return tuple(found)


def ranges_of(labels: Iterable[int]) -> Ranges:
    return joined((label, label + 1) for label in labels)


def union(ranges: Iterable[tuple[int, int]]) -> Ranges:
    found: list[tuple[int, int]] = []
    for start, stop in sorted(span for span in ranges if span[0] >= 0):
        end = found[-1][1] if found else 0
        found.append((max(start, end), max(stop, end)))
    return joined(found)


def length_of(ranges: Ranges) -> int:
    return sum(stop - start for start, stop in ranges)


def classes_of(things: Iterable[Hashable]) -> Classes:
    numbers: dict[Hashable, int] = {}
    return tuple(numbers.setdefault(thing, len(numbers)) for thing in things)


@dataclass(frozen=True)
class Parts:
    """For each rank, its ranges of an axis of `size`, in the order in which it holds them.

    The kinds other than `part` are those of the check:
    - `gathered`: a collective has joined the parts, perhaps with padding or out of order;
    - `slots`: a collective has dealt an axis out, which may have been rearranged for that;
    - `route`: the ids that each rank answers for, as in a divided table;
    - `own`: the ranks' values differ, and the ranges say no more than which are alike.
    """

    size: int
    held: tuple[Ranges, ...]
    kind: Literal["part", "gathered", "slots", "route", "own"] = "part"

    @staticmethod
    def whole(lengths: Lengths) -> Parts:
        return Parts(max(lengths), tuple(joined([(0, length)]) for length in lengths))

    @cached_property
    def _hash(self) -> int:
        return hash((self.size, self.held, self.kind))

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def lengths(self) -> Lengths:
        return tuple(map(length_of, self.held))

    @cached_property
    def classes(self) -> Classes:
        return classes_of(self.held)

    @cached_property
    def order(self) -> Classes:
        """Like `classes`, but numbered by the first position in which the parts differ."""
        keys = [tuple((start, -stop) for start, stop in ranges) for ranges in self.held]
        return tuple(map(sorted(set(keys)).index, keys))

    @cached_property
    def covered(self) -> Ranges:
        return union(chain(*self.held))

    @cached_property
    def compact(self) -> Parts:
        """The same parts of an axis from which all that no rank holds is taken out."""
        starts = [start for start, _ in self.covered]
        ends = [0, *accumulate(stop - start for start, stop in self.covered)]

        def moved(start: int, stop: int) -> tuple[int, int]:
            index = bisect_right(starts, start) - 1
            shift = 0 if start < 0 else ends[index] - starts[index]
            return start + shift, stop + shift

        held = tuple(joined(moved(*span) for span in ranges) for ranges in self.held)
        return Parts(ends[-1], held, self.kind)


@lru_cache(maxsize=1 << 12)
def select(parts: Parts, picks: tuple[Ranges, ...]) -> Parts:
    """What each rank holds once it has picked some ranges of its own part."""

    def pick(ranges: Ranges, wanted: Ranges) -> Iterable[tuple[int, int]]:
        ends = [0, *accumulate(stop - start for start, stop in ranges)]
        for low, high in wanted:
            if low < 0:
                yield low, high
            while 0 <= low < high:
                index = bisect_right(ends, low) - 1
                stop, shift = min(high, ends[index + 1]), ranges[index][0] - ends[index]
                yield low + shift, stop + shift
                low = stop

    held = (joined(pick(*each)) for each in zip(parts.held, picks, strict=True))
    return Parts(parts.size, tuple(held), parts.kind)


def concatenate(pieces: Sequence[Parts]) -> Parts:
    """The parts of several axes that are laid end to end."""
    offsets = [0, *accumulate(piece.size for piece in pieces)]
    held = (
        joined(
            (start + offset * (start >= 0), stop + offset * (start >= 0))
            for ranges, offset in zip(column, offsets, strict=False)
            for start, stop in ranges
        )
        for column in zip(*(piece.held for piece in pieces), strict=True)
    )
    return Parts(offsets[-1], tuple(held))


def rescale(parts: Parts, times: int, over: int = 1) -> Parts | None:
    """The parts where `over` positions have become `times`, if none then ends within a position."""

    def scaled(start: int, stop: int) -> tuple[int, int]:
        if start < 0:
            return PADDING, PADDING + (stop - start) * times // over
        return start * times // over, stop * times // over

    spans = chain([(0, parts.size)], *parts.held)
    if any(max(a, 0) * times % over or (b - a) * times % over for a, b in spans):
        return None
    held = tuple(joined(scaled(*span) for span in ranges) for ranges in parts.held)
    return Parts(parts.size * times // over, held, parts.kind)


def merge(outer: Parts, inner: Parts) -> Parts | None:
    """The parts of two neighbouring axes as one."""
    kind = "gathered" if "gathered" in (outer.kind, inner.kind) else "part"
    if set(inner.held) == {((0, inner.size),)}:
        return rescale(outer, inner.size)
    if max(outer.lengths) * max(map(len, inner.held)) > _MOST_RANGES:
        return None
    held = (
        joined(
            (PADDING, PADDING + stop - start)
            if min(row, start) < 0
            else (row * inner.size + start, row * inner.size + stop)
            for row in chain(*(range(*span) for span in rows))
            for start, stop in columns
        )
        for rows, columns in zip(outer.held, inner.held, strict=True)
    )
    return Parts(outer.size * inner.size, tuple(held), kind)


def _labels(ranges: Ranges) -> Array:
    return np.concatenate([np.arange(*span) for span in ((0, 0), *ranges)])


def separate(parts: Parts, outer: Lengths, inner: Lengths) -> tuple[Parts, Parts] | None:
    """The inverse of `merge`. Of several, it is the one with the fewest ranges."""
    rows = rescale(parts, 1, inner[0]) if len(set(inner)) == 1 else None
    found = [(rows, Parts.whole(inner))] if rows else []
    is_plain = rows and max(map(len, rows.held)) == 1
    if not is_plain and parts.size <= _MOST_LABELS and 0 not in parts.lengths:
        found += _factorings(parts, outer, inner)
    return min(found, key=lambda pair: sum(map(len, pair[0].held + pair[1].held)), default=None)


def _factorings(parts: Parts, outer: Lengths, inner: Lengths) -> Iterator[tuple[Parts, Parts]]:
    tables = [_labels(r).reshape(a, b) for r, a, b in zip(parts.held, outer, inner, strict=True)]
    small = [n for n in range(1, math.isqrt(parts.size) + 1) if parts.size % n == 0]
    for width in sorted({*small, *(parts.size // n for n in small)}):
        edges = [(table[:, 0] // width, table[0] % width) for table in tables]
        products = (row[:, None] * width + column for row, column in edges)
        if all(map(np.array_equal, products, tables)):
            down, across = (
                tuple(ranges_of(each.tolist()) for each in side)
                for side in zip(*edges, strict=True)
            )
            yield Parts(parts.size // width, down, parts.kind), Parts(width, across, parts.kind)


def is_whole(parts: Parts) -> bool:
    """Whether all ranks hold the same positions, in order."""
    return not any(parts.classes) and in_order(parts.held[0])


def in_order(ranges: Ranges) -> bool:
    """Whether the positions ascend, without padding and repeats."""
    return all(stop <= start for (_, stop), (start, _) in pairwise(((0, 0), *ranges)))
