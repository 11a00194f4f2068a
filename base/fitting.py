"""Finds the figures with which a formula comes nearest to measurements."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Final

import numpy as np

from .dtypes import Array

_PROBE: Final = 0.05
_LONGEST_STEP: Final = 0.5
_SETTLED: Final = 0.005
"""These three are changes of a logarithm."""
_MOST_STEPS: Final = 25


def fit(errors: Callable[..., Array], start: Mapping[str, float], pull: float) -> dict[str, float]:
    """The positive figures that make the squares of `errors(**figures)` least, by Gauss-Newton.

    Moving a figure by a factor of e counts as an error of `pull`, so one that no measurement tells
    stays at its start.
    """
    logs = first = np.log([*start.values()])

    def figures(logs: Array) -> dict[str, float]:
        return dict(zip(start, np.exp(logs).tolist(), strict=True))

    def residuals(logs: Array) -> Array:
        return np.append(errors(**figures(logs)), pull * (logs - first))

    here = residuals(logs)
    for _ in range(_MOST_STEPS):
        slopes = [(residuals(logs + step) - here) / _PROBE for step in _PROBE * np.eye(len(logs))]
        change: Array = np.linalg.lstsq(np.transpose(slopes), -here)[0]
        change *= _LONGEST_STEP / max(float(np.abs(change).max()), _LONGEST_STEP)
        while np.abs(change).max() > _SETTLED:
            if np.linalg.norm(there := residuals(logs + change)) < np.linalg.norm(here):
                logs, here = logs + change, there
                break
            change /= 2
        else:
            break
    return figures(logs)
