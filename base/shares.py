"""Unequal parts: the option `shares` of the sharding passes, and whole units shared out by it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

from .errors import MeshwrightError

Shares: TypeAlias = tuple[float, ...]
"""A positive number for each position on a mesh axis. Only their ratios count."""


def ranks_for(name: str, shares: Shares, ranks: int | None) -> int | None:
    """The size of the axis, given the options `shares` and `ranks` of the pass called `name`."""
    if not all(0 < share < math.inf for share in shares) or sum(shares) == math.inf:
        raise MeshwrightError(f"{name}: shares must be positive numbers, as in shares=2,1,1")
    if shares and ranks not in (None, len(shares)):
        raise MeshwrightError(f"{name}: {ranks} ranks need {ranks} shares, not {len(shares)}")
    return len(shares) or ranks


def fractions(shares: Sequence[float]) -> list[float]:
    total = math.fsum(shares)
    return [share / total for share in shares]


def apportion(count: int, shares: Sequence[float]) -> list[int]:
    """Share out `count` units so that the largest ratio of a part to its share is smallest.

    Each gets at least one, if there are enough. Of equal shares, the first get the spare units.
    """
    least = int(count >= len(shares))
    spare = count - least * len(shares)
    parts = [max(int(spare * fraction) - 1, least) for fraction in fractions(shares)]
    for _ in range(count - sum(parts)):
        parts[min(range(len(parts)), key=lambda i: (parts[i] + 1) / shares[i])] += 1
    return parts
