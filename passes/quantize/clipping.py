"""Searches for ranges that are narrower than the values, and so lose less on the whole."""

from __future__ import annotations

from typing import Final

import numpy as np

from ...base.dtypes import Array, DType
from ...base.quant_formats import LIMITS
from ...base.weights import Box, Weight
from ...base.weights.quantized import check_representable
from ...base.weights.scratch import Scratch
from ..calibrate.observers import BIN_CENTRES
from .grid import Grid, as_matrix, by_columns, whole_box

_WEIGHT_SHARES: Final = np.linspace(1, 0.6, 17, dtype=np.float32)
_ACTIVATION_SHARES: Final = np.geomspace(1, 1 / 64, 49)
_CACHED_ELEMENTS: Final = 1 << 17


def best_ends(
    weight: Weight, axis: int, grid: Grid, importance: Array, scratch: Scratch
) -> tuple[Weight, ...]:
    """The range of each block, or column, that has the least squared error by `importance`."""
    weights = grid.blocks((importance / (importance.max() or 1)).astype(np.float32)[:, None])[
        ..., 0
    ]

    def search(matrix: Array) -> list[Array]:
        blocks = grid.blocks(matrix)
        ends = grid.ends_of(blocks)
        check_representable(np.stack(ends), weight)
        tried = (grid.errors(blocks, [end * share for end in ends]) for share in _WEIGHT_SHARES)
        best = np.argmin([weights[:, None] @ errors for errors in tried], 0)
        return [(end * _WEIGHT_SHARES[best])[:, 0] for end in ends]

    def compute(box: Box) -> list[Array]:
        matrix = as_matrix(weight.read(box), axis)
        count = min(matrix.size // _CACHED_ELEMENTS + 1, matrix.shape[1])
        parts = map(search, np.array_split(matrix, count, 1))
        return [np.hstack(each) for each in zip(*parts, strict=True)]

    return by_columns(whole_box(weight), axis, scratch, compute)


def best_range(peak: float, histogram: Array, divisors: Array, to: DType) -> float:
    """The largest magnitude to keep of activations whose channels are divided by `divisors`."""
    channels, bins = np.nonzero(histogram)
    counts, sizes = histogram[channels, bins], BIN_CENTRES[bins] / divisors[channels]
    sizes = np.minimum(sizes.astype(np.float64), peak)

    def error(limit: float) -> float:
        rounding = np.minimum(sizes**2, (limit / LIMITS[to][1]) ** 2 / 12)
        return float(counts @ np.where(sizes > limit, (sizes - limit) ** 2, rounding))

    return min((peak * float(share) for share in _ACTIVATION_SHARES), key=error)
