"""Prices every layout of one style from a single copy of the graph, divided over two ranks.

The real passes divide that copy, so it has their collectives and shows what they leave whole. For
another mesh, each divided value is resized to the part that a rank would then hold.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache, cached_property, partial
from itertools import pairwise

import numpy as np
from xdsl.ir import SSAValue

from ...base.dims import on_rank
from ...base.dtypes import Array
from ...base.load import Load
from ...base.shares import Shares, apportion
from ...dialects.collective.ops import communicates
from ...ir.graph import GraphOp, walk
from ...ir.query import weight_of
from ...ir.types import stated_dims
from ...rewrite.passes import Session
from ...rewrite.pipeline import parse_pipeline
from ..estimate import ledgers_of
from ..estimate.demand import Demand, Resizing
from ..estimate.points import Point
from ..estimate.stage import Stage
from ..pp_shard.backbone import Backbone
from ..pp_shard.balance import choose_cuts
from ..pp_shard.profile import Profile
from ..sharding.shard_collectives import ShardCollectives
from ..sharding.stage import cuts_of
from .layout import TENSOR_AXIS, Layout, Style
from .parts import Held, TensorParts, fractions_of


class Probe:
    def __init__(
        self, whole: GraphOp, parts: TensorParts, style: Style, load: Load, session: Session
    ) -> None:
        self._parts, self._given = parts, session.sizes
        self._graph = whole if style == Style() else whole.clone()
        self._seen: dict[str, dict[SSAValue, Held | None]] = {}
        """For each mesh axis, how each value was held just before the shapes became local."""
        scratch = session.settings()
        scratch.on_stage = self._note
        passes = style.passes(1 + style.tensor, 1 + bool(style.context))
        for instance in parse_pipeline(",".join(passes)):
            instance.run_if_able(self._graph, scratch)
        [self.ledger] = ledgers_of([self._graph], load, session.sizes)
        self._groups = {axis: self._grouped(axis) for axis in self._seen}
        self._demand, self._spans = cache(self._demand_for), cache(self._spans_for)

    @property
    def divided(self) -> set[str]:
        return {*self._graph.divided}

    def stages(self, layout: Layout) -> list[Stage]:
        """It raises an error where `pp-shard` would."""
        shape = Layout(
            layout.style,
            (0,) * layout.mesh.ranks,
            layout.tensor,
            layout.context,
            layout.tensor_shares,
        )
        count, demand = len(layout.stages), self._demand(shape)
        spans = self._spans(layout.shares if layout.shares and count > 1 else (1,) * count)
        return [
            Stage(self.ledger, demand, layout.mesh, span, sends, seats)
            for (span, sends), seats in zip(spans, layout.stages, strict=True)
        ]

    def _values(self) -> Iterable[SSAValue]:
        yield from self._graph.block.args
        for op in walk(self._graph.block):
            yield from (*op.results, *(v for region in op.regions for v in region.block.args))

    def _note(self, stage: str, graph: GraphOp) -> None:
        if stage == ShardCollectives.name:
            cuts = ((value, cuts_of(value)) for value in self._values())
            self._seen[[*graph.axes][-1]] = {v: Held.of(v, c) if c else None for v, c in cuts}

    def _grouped(self, axis: str) -> tuple[list[Held | None], Array, Array]:
        """The ways in which values are held, and the way of each value and of each product.

        A value that was made later is held as its operands are, unless a collective or a
        lookup made it.
        """
        held = self._seen[axis]

        def first(values: Iterable[SSAValue]) -> Held | None:
            return next(filter(None, map(held.get, values)), None)

        for op in walk(self._graph.block):
            if op.results and op.results[0] not in held:
                unites = communicates(op) and op.attr("over") == axis
                is_lookup = op.kind == "Gather" and weight_of(op.operands[0]) is not None
                way = None if unites or is_lookup else first(op.operands)
                held.update(dict.fromkeys(op.results, way))
        products = [first((*op.results, *op.operands)) for op in self.ledger.products]
        values = [*map(held.get, self.ledger.values)]
        ways = {way: index for index, way in enumerate(dict.fromkeys([None, *values, *products]))}
        of_values, of_products = (np.array([ways[w] for w in e], int) for e in (values, products))
        return [*ways], of_values, of_products

    def _demand_for(self, layout: Layout) -> Callable[[Point], Demand]:
        ledger, mesh = self.ledger, layout.mesh
        values, products, experts = (
            np.ones((count, mesh.ranks)) for count in (len(ledger.values), len(ledger.products), 1)
        )

        def spread(axis: str) -> list[int]:
            return [mesh.position(rank)[axis] for rank in range(mesh.ranks)]

        for axis, (ways, of_values, of_products) in self._groups.items():
            factors = np.array([self._factors(way, axis, layout) for way in ways])[:, spread(axis)]
            values *= factors[of_values]
            products *= factors[of_products]
        for op in ledger.placed:
            counts = [on_rank(stated_dims(op.w)[0] or 0, {TENSOR_AXIS: rank}) for rank in (0, 1)]
            first, second = map(ledger.sizes_at(Point(1, 1)).dim, counts)
            parts = apportion(first + second, layout.shares or (1,) * layout.tensor)
            experts = np.array([parts])[:, spread(TENSOR_AXIS)] / first
            kernel = ledger.kernels.all[ledger.kernels.place[op]]
            values[[ledger.values[weight] for weight in kernel.weights]] = experts
        pieces = layout.context if layout.style.context == "tokens" else 1
        pieces *= layout.tensor if layout.style.sequence else 1
        resizing = Resizing(mesh, values, products, experts[0], pieces)
        return cache(partial(ledger.demand, resizing=resizing))

    def _factors(self, held: Held | None, axis: str, layout: Layout) -> Array:
        ranks = layout.mesh.axes[axis]
        if held is None:
            return np.ones(ranks)
        is_tensor = axis == TENSOR_AXIS
        parts = self._parts.of(held, ranks, layout.shares) if is_tensor else np.ones(ranks) / ranks
        return parts / fractions_of(held.cuts, 2)[0]

    @cached_property
    def _profile(self) -> Profile:
        return Profile(Backbone(self._graph), self._given)

    def _spans_for(self, shares: Shares) -> list[tuple[range, list[SSAValue]]]:
        """The kernels of each stage, and what it passes on."""
        place, count = self.ledger.kernels.place, len(self.ledger.kernels.all)
        edges, sends = [0], list[list[SSAValue]]()
        for cut in choose_cuts(self._profile, shares) if len(shares) > 1 else ():
            backbone = self._profile.backbone
            later = (
                place[op] for op in backbone.ops[cut:] if op in backbone.products and op in place
            )
            edges.append(max(next(later, count), edges[-1] + 1))
            sends.append(self._profile.passing(cut))
        spans = [range(min(start, count - 1), stop) for start, stop in pairwise([*edges, count])]
        return list(zip(spans, [*sends, []], strict=True))
