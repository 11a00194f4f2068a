"""What is kept of the activations at one site, in memory that does not grow with their number."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass
from typing import Final, Literal, TypeAlias

import numpy as np

from ...base.dtypes import Array

Extra: TypeAlias = Literal["products", "histogram"]
"""The statistics that cost enough to be taken only where they are needed."""

_KEPT_ROWS: Final = 128
_SHIFT: Final = 21
"""The bits of an f32 above this one number its bin: four for each power of two."""
_FIRST_BIN, _BINS = (127 - 20) * 4, 160
BIN_CENTRES: Final = (
    (np.arange(_FIRST_BIN, _FIRST_BIN + _BINS, dtype=np.uint32) << _SHIFT) | 1 << _SHIFT - 1
).view(np.float32)


@dataclass
class Statistics:
    """A *row* is one token's activation, with an element for each channel."""

    counts: Array
    """The number of rows that each expert saw, `[experts]`. Most sites count as one expert."""
    peaks: Array
    """The largest magnitudes, `[inputs, channels]`."""
    magnitudes: Array
    squares: Array
    """The sums of magnitudes and of squares, `[channels]`."""
    rows: Array
    """Some rows, drawn evenly from all."""
    products: Array | None = None
    """The sums of the rows' outer products, `[experts, channels, channels]`."""
    histogram: Array | None = None
    """How many magnitudes are nearest each of `BIN_CENTRES`, `[channels, bins]`."""


class Observer:
    def __init__(self, channels: int, inputs: int, experts: int, extras: Set[Extra]) -> None:
        self.statistics = Statistics(
            np.zeros(experts, np.int64),
            np.zeros((inputs, channels), np.float32),
            np.zeros(channels),
            np.zeros(channels),
            np.zeros((0, channels), np.float32),
            np.zeros((experts, channels, channels), np.float32) if "products" in extras else None,
            np.zeros((channels, _BINS), np.int32) if "histogram" in extras else None,
        )
        self._random, self._lots = np.random.default_rng(0), np.zeros(0)

    def add(self, index: int, rows: Array, experts: Array | None = None) -> None:
        """Note some f32 rows of the input `index`. Those that go to no expert are left out."""
        found = self.statistics
        if experts is not None:
            is_routed = (experts >= 0) & (experts < len(found.counts))
            rows, experts = rows[is_routed], experts[is_routed]
        sizes = np.abs(rows)
        np.maximum(found.peaks[index], sizes.max(0, initial=0), out=found.peaks[index])
        if not np.isfinite(found.peaks[index]).all():
            return
        found.magnitudes += sizes.sum(0, np.float64)
        found.squares += np.einsum("rc,rc->c", rows, rows, dtype=np.float64)
        for expert in range(len(found.counts)):
            own = rows if experts is None else rows[experts == expert]
            found.counts[expert] += len(own)
            if found.products is not None and len(own):
                found.products[expert] += own.T @ own
        if (histogram := found.histogram) is not None:
            bins = np.clip((sizes.view(np.int32) >> _SHIFT) - _FIRST_BIN, 0, _BINS - 1)
            places = (bins + np.arange(len(histogram)) * _BINS).reshape(-1)
            histogram += np.bincount(places, minlength=histogram.size).reshape(histogram.shape)
        self._draw(rows)

    def _draw(self, rows: Array) -> None:
        """Each row draws a lot, and those with the lowest are kept."""
        lots = np.concatenate([self._lots, self._random.random(len(rows))])
        kept, old = np.sort(np.argsort(lots)[:_KEPT_ROWS]), len(self._lots)
        parts = [self.statistics.rows[kept[kept < old]], rows[kept[kept >= old] - old]]
        self.statistics.rows, self._lots = np.concatenate(parts), lots[kept]
