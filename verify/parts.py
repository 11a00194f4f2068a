"""Finds which part of a reference's value a rank holds, from the numbers themselves.

Nothing is taken from the sharder. A wrong guess cannot pass a fault, since a value is replaced
only by one that it agrees with.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Final, TypeAlias

import numpy as np

from ..base.dtypes import Array
from .comparison import as_numbers

Part: TypeAlias = dict[int, Array]
"""For each axis of which a rank holds a part, the positions that it holds."""

_SAMPLED: Final = 128
"""Slices are told apart by this many of their elements."""
_MOST_RUNS: Final = 64
_REMEMBERED: Final = 4
_UNLIKE: Final = 0.5


def take(whole: Array, part: Part) -> Array:
    for axis, positions in part.items():
        whole = whole.take(positions, axis)
    return whole


def resolution(array: Array) -> float:
    """The relative gap up to which two slices count as the same one."""
    return 2.0 ** -(4 * array.itemsize)


class PartFinder:
    """For one rank. Layers repeat their layouts, so earlier answers are offered first."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, int], list[Array]] = defaultdict(list)

    def guesses(self, local: Array, whole: Array) -> Iterator[Part]:
        sizes = enumerate(zip(local.shape, whole.shape, strict=True))
        axes = {axis: pair for axis, pair in sizes if pair[0] != pair[1]}
        yield from self._combinations(axes)
        for axis in axes:
            for rest in self._combinations({a: pair for a, pair in axes.items() if a != axis}):
                if (positions := _locate(local, take(whole, rest), axis)) is not None:
                    yield rest | {axis: positions}

    def remember(self, part: Part, whole: Array) -> None:
        for axis, positions in part.items():
            known = self._known[len(positions), whole.shape[axis]]
            others = (each for each in known if not np.array_equal(each, positions))
            known[:] = [positions, *others][:_REMEMBERED]

    def _combinations(self, axes: dict[int, tuple[int, int]]) -> list[Part]:
        choices = itertools.product(*(self._known[pair] for pair in axes.values()))
        return [dict(zip(axes, choice, strict=True)) for choice in choices]


def _locate(local: Array, whole: Array, axis: int) -> Array | None:
    """The position in `whole` of each slice of `local`, found run by run."""
    mine, all_slices = _slices(local, axis), _slices(whole, axis)
    positions: list[int] = []
    for _ in range(_MOST_RUNS):
        rest = mine[len(positions) :]
        gaps = np.abs(all_slices - rest[0]).sum(axis=1)
        start, size = int(gaps.argmin()), float(np.abs(rest[0]).sum())
        if gaps[start] > _UNLIKE * size:
            return None
        share = 2 * max(resolution(local), gaps[start] / (size or 1))
        following = all_slices[start : start + len(rest)]
        rest = rest[: len(following)]
        goes_on = np.abs(following - rest).sum(axis=1) <= share * np.abs(rest).sum(axis=1)
        length = 1 + int(np.append(goes_on[1:], False).argmin())
        positions += range(start, start + length)
        if len(positions) == len(mine):
            return np.array(positions)
    return None


def _slices(array: Array, axis: int) -> Array:
    """A row for each position along `axis`. Huge values are tamed, so that the others count."""
    rows = np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)
    picked = np.random.default_rng(0).permutation(rows.shape[1])[:_SAMPLED]
    return np.arcsinh(np.nan_to_num(np.real(as_numbers(rows[:, picked]))))
