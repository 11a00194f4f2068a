"""Finds the figures with which a formula comes nearest to measurements."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Final

import numpy as np

from .dtypes import Array

_PULL: Final = 0.05
"""How strongly a figure is drawn to its start, so that it stays there if no measurement tells."""
_PROBE: Final = 0.05
_LONGEST_STEP: Final = 0.5
_SETTLED: Final = 0.005
"""These three are changes of a logarithm."""
_MOST_STEPS: Final = 25


def fit(errors: Callable[..., Array], start: Mapping[str, float]) -> dict[str, float]:
    """The positive figures that make the squares of `errors(**figures)` least, by Gauss-Newton."""
    logs = first = np.log([*start.values()])

    def figures(logs: Array) -> dict[str, float]:
        return dict(zip(start, np.exp(logs).tolist(), strict=True))

    def residuals(logs: Array) -> Array:
        return np.append(errors(**figures(logs)), _PULL * (logs - first))

    for _ in range(_MOST_STEPS):
        here = residuals(logs)
        slopes = [(residuals(logs + step) - here) / _PROBE for step in _PROBE * np.eye(len(logs))]
        change: Array = np.linalg.lstsq(np.transpose(slopes), -here)[0]
        longest = float(np.abs(change).max())
        logs = logs + change * _LONGEST_STEP / max(longest, _LONGEST_STEP)
        if longest < _SETTLED:
            break
    return figures(logs)
