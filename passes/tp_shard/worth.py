"""What dividing a region saves and costs, and which regions are therefore worth it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Final

from ...base.weights import Weight
from ...ir.op import Op
from ..analysis.cost import Cost, Costs, exchange
from ..analysis.cuts import largest_part
from ..analysis.division import LOCAL_ROLES, Division
from .region import Region

NEGLIGIBLE: Final = 0.01
"""So much more than its share of the weights or the work goes unnoticed on a rank."""
TOLERATED: Final = 0.1
"""So much more than its share of the weights may a rank hold, to spare collectives."""


@dataclass(frozen=True, eq=False)
class Offer:
    """A region, with what its division spares the heaviest rank and what it asks in return."""

    region: Region
    spared: dict[Weight, float]
    """Bytes of each weight."""
    saved: Cost
    paid: Cost

    @property
    def reach(self) -> tuple[int, float]:
        """The bytes of the weights that are divided, and then how many of them a rank is spared."""
        return sum(weight.nbytes for weight in self.spared), self.saved.stored

    @property
    def worth(self) -> float:
        """Above 1 the division makes a step faster. Below it, it only saves memory."""
        return self.saved.seconds() / self.paid.seconds()


def price(region: Region, costs: Costs) -> Offer:
    spared: dict[Weight, float] = {}
    work, facts = 0.0, region.facts
    for op in region.matmuls or [region.seed.op]:
        division = region.divisions[op]
        index = facts.weight_index.get(op, int(op.operands[0] not in facts.static))
        cuts = (cut for _, cut in division.needs[index])
        # Parts that are unequal by request are worth what even ones would be.
        rest = 1 - math.prod(c.mask.mean() if facts.shares else largest_part(c) for c in cuts)
        spared |= {w: w.nbytes * rest for w in costs.weights_behind(op.operands[index])}
        work += costs.work(op) * rest
    paid = sum((_exchange(division, costs) for division in region.anchors), Cost())
    if region.kind == "table":
        paid += exchange(costs.sizes(region.seed.op.results[0]), facts.ranks, reduces=False)
    return Offer(region, spared, Cost(sum(spared.values()), work), paid)


def _exchange(division: Division, costs: Costs) -> Cost:
    """An all-reduce of a partial result or of a statistic, or a gather of a divided result."""
    size = costs.sizes(division.op.results[0])
    if division.partial:
        return exchange(size, division.ranks, reduces=True)
    if not division.roles <= LOCAL_ROLES:
        return Cost(calls=1)
    return exchange(size, division.ranks, reduces=False) if division.factors.contracts else Cost()


def by_precedence(offers: Sequence[Offer]) -> list[Offer]:
    """The order in which offers get the matmuls that several want.

    Each is ranked by its part in the worth of all that it would displace. So a classifier, which
    can reach back to the ends of several blocks, yields to those blocks.
    """
    bidders: dict[Op, list[Offer]] = defaultdict(list)
    for offer in offers:
        for op in offer.region.matmuls:
            bidders[op].append(offer)
    worth = {offer: offer.worth for offer in offers}

    def part(offer: Offer) -> float:
        rivals = {rival for op in offer.region.matmuls for rival in bidders[op]}
        return worth[offer] / (math.fsum(worth[rival] for rival in rivals) or 1)

    return sorted(offers, key=part, reverse=True)


def _alike(offers: Iterable[Offer]) -> list[list[Offer]]:
    """Offers of equal figures, the least worth first. Equal layers get one treatment."""
    groups: dict[tuple[Cost, Cost], list[Offer]] = defaultdict(list)
    for offer in offers:
        groups[offer.saved, offer.paid].append(offer)
    return sorted(groups.values(), key=lambda group: group[0].worth)


def negligible(offers: Collection[Offer], share: Cost) -> Iterator[Offer]:
    """The offers that would slow a step down and that, all together, save next to nothing."""
    lost = Cost()
    for group in _alike(offer for offer in offers if offer.worth < 1):
        more = sum((offer.saved for offer in group), lost)
        if more.stored <= NEGLIGIBLE * share.stored and more.work <= NEGLIGIBLE * share.work:
            lost = more
            yield from group


def needed(offers: Collection[Offer], heaviest: float, share: Cost) -> Iterator[Offer]:
    """The best offers that it takes to bring the heaviest rank's bytes near its share."""
    for group in reversed(_alike(offers)):
        saved = spared_by(group)
        if heaviest > (1 + TOLERATED) * share.stored and saved > NEGLIGIBLE * share.stored:
            heaviest -= saved
            yield from group


def spared_by(offers: Iterable[Offer]) -> float:
    """Bytes in all. A weight that several regions read counts once."""
    return sum({w: size for offer in offers for w, size in offer.spared.items()}.values())
