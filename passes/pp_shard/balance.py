"""Chooses the places at which to cut: for even stages, and for few bytes between them.

It is a dynamic program, in which half the bytes are worth a stage that is a fifth heavier.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Final

import numpy as np

from ...base.dtypes import Array
from ...base.shares import Shares, fractions
from ...base.wording import counted
from .profile import Profile

_STEPS: Final = 768
"""The model's cost is seen in so many steps, each with the narrowest place that it has."""
_TRAFFIC_POWER: Final = 0.25
"""Halving the widest cut is worth a heaviest stage that is a fifth heavier."""
_SLACK: Final = 1.3
"""No saving of bytes is worth more. The narrowest places of most models are at their very ends."""


def choose_cuts(profile: Profile, wanted: Shares) -> list[int]:
    """The places at which the stages after the first begin. `wanted` has a share for each stage."""
    places, count = _candidates(profile), len(wanted)
    if (most := len(places) - 1) < count:
        obstacle = profile.worst_obstacle()
        has_branches = any(op.kind == "If" for op in profile.backbone.graph.ops)
        raise profile.backbone.graph.error(
            f"pp-shard cannot make {count} stages of @{profile.backbone.graph.sym_name}: it can "
            f"be cut at {counted(most - 1, 'place')}"
            + (f", since {obstacle}" if obstacle else "")
            + (f"; use ranks={most} or fewer" if most > 1 else "")
            + ("; an If is never cut, so choose a branch with --input-values" * has_branches)
        )
    shares, widths = profile.shares(places), profile.widths[places]
    shares[np.tril_indices(len(places))] = np.inf
    scaled = {part: shares / (part * count) for part in set(fractions(wanted))}
    loads = [scaled[part] for part in fractions(wanted)]

    def heaviest(width: float) -> float:
        usable = np.flatnonzero(widths <= width)
        return _best_path([each[np.ix_(usable, usable)] for each in loads], np.maximum)[0]

    least, options = heaviest(np.inf), list[tuple[float, float, float]]()
    for width in np.unique(widths[1:-1]).tolist():
        if (load := heaviest(width)) <= least * _SLACK:
            options.append((load * (width + 1) ** _TRAFFIC_POWER, load, width))
        if load <= least:
            break
    _, load, width = min(options)
    # Within those bounds: the fewest bytes in all, and then the most even stages.
    evenness = 2 * count * load**2 or 1
    prices = [
        np.where((each <= load) & (widths <= width), widths + each**2 / evenness, np.inf)
        for each in loads
    ]
    return places[_best_path(prices, np.add)[1]].tolist()


def _candidates(profile: Profile) -> Array:
    """Both ends, and the narrowest place of each step between. Of equals, it is the last."""
    progress, widths = profile.progress(), profile.widths
    narrowest: dict[int, int] = {}
    for place in np.flatnonzero(np.isfinite(widths) & (progress > 0) & (progress < progress[-1])):
        step = int(progress[place] * _STEPS)
        if widths[place] <= widths[narrowest.get(step, place)]:
            narrowest[step] = int(place)
    return np.array([0, *narrowest.values(), len(widths) - 1])


def _best_path(
    prices: Sequence[Array], combine: Callable[[Array, Array], Array]
) -> tuple[float, list[int]]:
    """The price and stops of the cheapest way from first index to last, a hop by each table."""
    best, origins = prices[0][0], list[Array]()
    for hop in prices[1:]:
        totals = combine(best[:, None], hop)
        origins.append(totals.argmin(0))
        best = totals.min(0)
    stops = [len(best) - 1]
    for origin in reversed(origins):
        stops.append(int(origin[stops[-1]]))
    return float(best[-1]), stops[:0:-1]
