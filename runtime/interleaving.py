"""Inputs and outputs whose positions the ranks hold in turns, as a divided cache's are."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..base.conditions import Shapes, read_size
from ..base.dtypes import Array
from ..base.errors import MeshwrightError
from ..base.plan import RankInterleave


def turns_of(turns: RankInterleave, whole: Array, rank: int) -> Array:
    positions = turns.positions(rank, whole.shape[turns.axis])
    return np.take(whole, np.array(positions, np.intp), turns.axis)


def joined_turns(turns: RankInterleave, shares: Sequence[Array]) -> Array | None:
    """The whole, from the share of each start. None if they cannot be shares of one tensor."""
    lengths = [share.shape[turns.axis] for share in shares]
    places = [np.arange(start, sum(lengths), turns.step) for start in range(turns.step)]
    if lengths != [*map(len, places)]:
        return None
    order = np.argsort(np.concatenate(places))
    return np.take(np.concatenate(shares, turns.axis), order, turns.axis)


def stated_length(turns: RankInterleave, shapes: Shapes) -> int | None:
    """The length of the whole axis as the ranks will take it, if `shapes` has what tells it."""
    size = read_size(turns.length) if turns.length else None
    if size is None or not all(name in shapes for name, _ in size.axes):
        return None
    try:
        return int(size.value(shapes))
    except ZeroDivisionError:
        return None


def check_length(name: str, turns: RankInterleave, length: int, found: int, wanted: int) -> None:
    """A part of another length could broadcast against the mask, and be silently wrong."""
    if found != wanted or length < 0:
        raise MeshwrightError(
            f"{name} is divided by position, so its length must be {turns.length}, "
            f"which is {length}; the feeds do not fit the cache"
        )
