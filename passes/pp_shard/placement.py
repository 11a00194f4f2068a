"""Cuts where a graph's `placement` of nodes asks, and writes cuts as such a placement."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from ...ir.declined import Declined
from ...ir.graph import walk
from ...ir.names import Namer
from .backbone import Backbone
from .profile import Profile


def placed_cuts(profile: Profile, count: int) -> list[int]:
    """The places that put every product on its stage, and as many other ops as can be."""
    backbone, placement = profile.backbone, profile.backbone.graph.placement
    if count != (stages := max(placement.values()) + 1):
        raise Declined(f"it has {stages} stages, not {count}")
    ops = [(i, op) for i, op in enumerate(backbone.ops) if op.node_name in placement]
    products = {i: placement[op.node_name or ""] for i, op in ops if op in backbone.products}
    others = np.array([(i, placement[op.node_name or ""]) for i, op in ops]).reshape(-1, 2)
    cuts = [0]
    for stage in range(1, count):
        first = max([cuts[-1], *(i for i, own in products.items() if own < stage)]) + 1
        last = min([len(backbone.ops) - 1, *(i for i, own in products.items() if own >= stage)])
        options = [
            (int(((others[:, 0] < place) != (others[:, 1] < stage)).sum()), width, place)
            for place in range(first, last + 1)
            if np.isfinite(width := profile.widths[place])
        ]
        if not options:
            raise Declined(f"no cut separates stage {stage - 1} from stage {stage}")
        cuts.append(min(options)[2])
    return cuts[1:]


def place_nodes(backbone: Backbone, edges: Sequence[int]) -> None:
    """Give the ops of each stage their place. Those that every stage repeats get none."""
    graph, namer = backbone.graph, Namer()
    for op in walk(graph.block):
        if op.node_name or op in backbone.position:
            op.node_name = namer.fresh(op.label)
    spans = enumerate(pairwise(edges))
    graph.placement = {op.label: stage for stage, (a, b) in spans for op in backbone.ops[a:b]}
