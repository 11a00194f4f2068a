"""Finds the reference's value that one without a name stands for, from the numbers themselves."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, Final

import numpy as np

from ..base.dtypes import Array
from ..lowering.program import is_made_up
from .comparison import as_numbers, is_inexact
from .trace import Key, Trace

_SAMPLED: Final = 128
_FEWEST: Final = 16
"""Smaller values would resemble one another by chance."""
_ALIKE: Final = 0.1


class Likeness:
    """It looks among the reference's floats that have no name either."""

    def __init__(self, reference: Trace) -> None:
        self._reference = reference
        self._unnamed: dict[Any, list[Key]] = defaultdict(list)
        for key, shape in reference.shapes.items():
            if is_made_up(key[1]):
                self._unnamed[reference.dtypes[key], shape].append(key)
        self._samples: dict[Any, Array] = {}

    def closest(self, value: Array) -> Key | None:
        kind = value.dtype, value.shape
        if kind not in self._unnamed or value.size < _FEWEST or not is_inexact(value):
            return None
        keys = self._unnamed[kind]
        places = np.random.default_rng(0).choice(value.size, min(value.size, _SAMPLED), False)
        if kind not in self._samples:
            self._samples[kind] = np.stack([_sample(self._reference[k], places) for k in keys])
        mine, others = _sample(value, places), self._samples[kind]
        sizes = np.maximum(np.abs(others) + np.abs(mine), np.finfo(mine.dtype).tiny)
        gaps = (np.abs(others - mine) / sizes).sum(axis=1)
        best = int(gaps.argmin())
        return keys[best] if gaps[best] < _ALIKE * np.count_nonzero(mine) else None


def _sample(value: Array, places: Array) -> Array:
    """They are scaled down so that their sums cannot overflow."""
    return np.nan_to_num(np.real(as_numbers(value.reshape(-1)[places]))) / 4
