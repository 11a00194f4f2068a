"""Finds the best way to divide one matmul or table, given what is already divided."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Final

from xdsl.ir import SSAValue

from ...ir.declined import Declined
from ...ir.factors import Axis, Factor, Role, Sum, axes_with, factors_in, size_of
from ...ir.op import Op
from ...ir.query import known_shape
from ..analysis.cost import Costs
from ..analysis.cuts import Cuts
from ..analysis.division import ANY_ROLE, layout_at
from ..sharding.annotations import annotation_of, describe, open_axis, requested
from ..sharding.axis_facts import AxisFacts
from .candidates import candidates
from .region import Region, RegionKind, Trial
from .worth import Offer, price

UNPAIRED: Final = "it pairs with no other matmul, so it would need a collective of its own"


class Search:
    def __init__(self, facts: AxisFacts) -> None:
        self.facts, self.costs = facts, Costs(facts)
        self.taken: set[Op] = set()
        """The ops of the regions that are accepted."""
        self.reasons: dict[Op, str] = {}
        """Why the last search for each op found nothing."""
        self.origins: dict[tuple[SSAValue, int], Axis] = {}

    def weight_axes(self, op: Op) -> tuple[list[int], list[int]]:
        """The weight's contracted axes, and those that only it brings to the result."""
        factors, index = self.facts.factors(op), self.facts.weight_index[op]
        assert factors is not None
        shared = {f for axis in factors.operands[1 - index] or () for f in factors_in(axis)}
        layout = factors.operands[index] or ()
        brought = {f for axis in factors.results[0] or () for f in factors_in(axis)} - shared
        own = [i for i, axis in enumerate(layout) if brought.issuperset(factors_in(axis))]
        return axes_with(layout, Role.REDUCED), own

    def block(self, op: Op) -> Offer | None:
        """Divide a matmul's contraction, and with it the columns of the matmuls behind it."""
        index, (contracted, _) = self.facts.weight_index[op], self.weight_axes(op)
        best = self.search("block", op, index, contracted, statistics=False)
        if best is None or best.region.stops:
            other = self.search("block", op, index, contracted, statistics=True)
            if other is not None and (best is None or other.reach > best.reach):
                best = other
        if best is not None and not best.region.columns:
            self.reasons[op] = str(best.region.stops[0]) if best.region.stops else UNPAIRED
            return None
        return best

    def columns(self, kind: RegionKind, op: Op) -> Offer | None:
        """Divide a matmul's columns alone, for a gather. That leaves the reason of its block."""
        reason = self.reasons.get(op)
        offer = self.search(kind, op, self.facts.weight_index[op], self.weight_axes(op)[1][-1:])
        if reason is not None:
            self.reasons[op] = reason
        return offer

    def search(
        self, kind: RegionKind, op: Op, index: int, axes: list[int], *, statistics: bool = False
    ) -> Offer | None:
        """The best balanced cut of an operand that carries back furthest.

        Reach goes before balance, since a projection that stays whole keeps its cache whole too.
        """
        facts, best = self.facts, None
        note = annotation_of(op.operands[index], facts.mesh_axis)
        small = f"its weight is too small for {facts.ranks} ranks"
        self.reasons.setdefault(op, f"an annotation asks for {describe(note)}" if note else small)
        for cuts in self.choices(op, index, axes):
            try:
                seed = facts.push(op, index, cuts, ANY_ROLE)
                region = Trial(Region(facts, kind, seed), self.taken, statistics=statistics).grow()
            except Declined as error:
                self.reasons[op] = str(error)
                if error.final:
                    break
                continue
            offer = price(region, self.costs)
            if best is None or offer.reach > best.reach:
                best = offer
            if all(stop.final for stop in region.stops):
                break
        return best

    def choices(self, op: Op, index: int, axes: list[int]) -> Iterator[Cuts]:
        facts, value = self.facts, op.operands[index]
        note = annotation_of(value, facts.mesh_axis)
        if note is not None and open_axis(note) is None:
            cuts = requested(note, facts.ranks)
            if cuts and all(axis in axes for axis, _ in cuts):
                yield cuts
            return
        for axis in axes:
            size = known_shape(value)[axis]
            if isinstance(size, int):
                segments = self.segments(op, index, axis) or (size,)
                cuts = candidates(segments, facts.ranks, facts.shares)
                yield from (((axis, cut),) for cut in cuts)

    def segments(self, op: Op, index: int, axis: int) -> tuple[int, ...] | None:
        """The sizes of the pieces, if a contraction runs over a concatenation."""
        factors = self.facts.factors(op)
        assert factors is not None
        factor = (factors.operands[index] or ())[axis]
        value: SSAValue | None = op.operands[1 - index]
        layout = factors.operands[1 - index] if factors.contracts else None
        # The walk may run down the whole residual stream, so its end is noted for every step.
        steps: list[tuple[SSAValue, int]] = []
        while isinstance(factor, Factor) and layout and factor in layout and value is not None:
            steps.append((value, list(layout).index(factor)))
            if steps[-1] in self.origins:
                factor = self.origins[steps[-1]]
                break
            source = self.facts.top_producer(value)
            factors = source and self.facts.factors(source)
            if source is None or factors is None or factors.contracts or len(source.results) != 1:
                break
            factor = (factors.results[0] or ())[steps[-1][1]]
            value, layout = source.input(0), layout_at(factors.operands, 0)
        self.origins.update(dict.fromkeys(steps, factor))
        sizes = [size_of(piece) for piece in factor.segments] if isinstance(factor, Sum) else []
        static = tuple(size for size in sizes if isinstance(size, int))
        return static if static and len(static) == len(sizes) else None
