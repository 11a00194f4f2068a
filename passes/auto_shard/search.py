"""Prices the layouts that a machine allows, and ranks them for a goal."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Final, Literal, NamedTuple

import numpy as np

from ...base.dtypes import Array
from ...base.errors import MeshwrightError
from ...base.load import Load
from ...base.machine import Machine
from ...base.shares import Shares
from ...dialects.tensor.grouped import RoutedMatMulOp
from ...ir.graph import GraphOp
from ...rewrite.passes import Session
from ..estimate.serving import Forecast, forecast
from ..estimate.stage import HOLDINGS
from ..tp_shard import TpShard
from .layout import CONTEXT_AXIS, TENSOR_AXIS, Layout, Style, copies, device_sets, layouts
from .parts import TensorParts
from .probe import Probe

_PER_DOUBLING: Final = 0.01
"""Twice the devices must gain so much to be worth using."""
_MOST_ROWS: Final = 256
"""Of one micro-batch, where the search chooses the number of requests."""
_CLOSE: Final = 1.02
"""The search for the most requests ends at steps of this ratio."""
_REFITS: Final = 3
_MARGIN: Final = 0.99
"""Of a device's room, to which its share is cut back: parts come in whole heads and layers."""
_CLEARLY: Final = 1.05
"""Pricing without rewriting errs by a few percent, so a smaller lead tells nothing."""
_LONG: Final = 0.2
"""If prompts take this part of the time, or caches of the memory, dividing them is tried."""


class Goal(NamedTuple):
    aim: Literal["latency", "throughput", "fewest"]
    first_token: float = math.inf
    token: float = math.inf
    """The most seconds that each may take."""

    def slowness(self, found: Forecast) -> float:
        """Above 1, a limit is missed."""
        return max(found.first_token / self.first_token, found.token / self.token)

    def accepts(self, found: Forecast) -> bool:
        return found.fits and self.slowness(found) <= 1


@dataclass(frozen=True)
class Candidate:
    layout: Layout
    forecast: Forecast
    """For one replica, with its part of the load."""
    replicas: Sequence[tuple[int, ...]]
    """The devices of each."""

    @property
    def devices(self) -> int:
        return len(self.replicas) * len(self.layout.seats)

    @property
    def lack(self) -> int:
        """The bytes for which there is no room, over all ranks of all replicas."""
        return len(self.replicas) * sum(excess for excess in self.forecast.excess if excess > 0)

    @property
    def tokens_per_second(self) -> float:
        found = self.forecast
        return len(self.replicas) * found.load.requests * found.results / (found.request or 1)


class Search:
    def __init__(self, graphs: Sequence[GraphOp], load: Load, goal: Goal, session: Session) -> None:
        """`graphs` is a model and its encoder. They are left as they are."""
        self.load, self.goal, self._session = load, goal, session
        self._graphs = [graph.clone() for graph in graphs]
        for graph in self._graphs:
            TpShard().prepare(graph, session.settings())
        self._parts = [*map(TensorParts, self._graphs)]
        self._probes: dict[Style, list[Probe]] = {}

    def probes(self, style: Style) -> list[Probe]:
        """None if the passes of that style cannot divide the model."""
        if style not in self._probes:
            self._probes[style] = []
            with suppress(MeshwrightError):
                pairs = zip(self._graphs, self._parts, strict=True)
                probes = [Probe(*pair, style, self.load, self._session) for pair in pairs]
                axis = CONTEXT_AXIS if style.context else TENSOR_AXIS
                is_divided = probes[0].ledger.placed if style.experts else axis in probes[0].divided
                self._probes[style] = probes if is_divided or style == Style() else []
        return self._probes[style]

    def candidates(self, machine: Machine, ranks: int | None) -> list[Candidate]:
        """All that were priced, the best first. Those that do not fit come last."""
        sets = device_sets(machine, ranks)
        has_experts = any(isinstance(op, RoutedMatMulOp) for op in self._graphs[0].ops)
        styles = [Style(), Style(tensor=True), *[Style(tensor=True, experts=True)] * has_experts]
        found = [c for style in styles for c in self._of_style(style, machine, sets)]
        for style in _further_styles(min(found, key=self.rank).forecast) if found else ():
            found += self._of_style(style, machine, sets)
        return sorted(found, key=self.rank)

    def rank(self, candidate: Candidate) -> tuple[float, ...]:
        found, aim = candidate.forecast, self.goal.aim
        merit = 1 / candidate.tokens_per_second if aim == "throughput" else found.request
        merit *= 1 + _PER_DOUBLING * math.log2(candidate.devices)
        slowness = max(self.goal.slowness(found), 1)
        return candidate.lack, slowness, candidate.devices * (aim == "fewest"), merit

    def is_clearly_better(self, one: Candidate, other: Candidate) -> bool:
        *first, merit = self.rank(one)
        return (*first, merit * _CLEARLY) < self.rank(other)

    def _of_style(
        self, style: Style, machine: Machine, sets: Sequence[tuple[int, ...]]
    ) -> Iterator[Candidate]:
        for seats in sets:
            replicas = copies(machine, seats)
            for layout in layouts(style, seats):
                if self.probes(style):
                    with suppress(MeshwrightError):  # There are too few places to cut at.
                        yield from self._with_replicas(layout, machine, replicas)

    def _with_replicas(
        self, layout: Layout, machine: Machine, replicas: Sequence[tuple[int, ...]]
    ) -> Iterator[Candidate]:
        """The fewest replicas for each number of requests that one of them would get."""
        counts = {-(-self.load.requests // n): n for n in range(len(replicas), 0, -1)}
        for requests, count in counts.items():
            fills = self.goal.aim == "throughput"
            shared = machine.among(len(layout.seats) * (len(replicas) if fills else count))
            options = self._weighted(layout, shared, self.load._replace(requests=requests))
            if fills:
                filled = (self._filled(*option, replicas) for option in options)
                yield min(filled, key=self.rank)
                return
            yield min((Candidate(*option, replicas[:count]) for option in options), key=self.rank)

    def price(self, layout: Layout, machine: Machine, load: Load) -> Forecast:
        first, *further = (probe.stages(layout) for probe in self.probes(layout.style))
        return forecast(first, further[0] if further else (), machine, load)

    def _weighted(
        self, even: Layout, machine: Machine, load: Load
    ) -> Iterator[tuple[Layout, Forecast]]:
        """Even parts, and parts that follow the devices' speeds as far as their memory allows."""
        found = self.price(even, machine, load)
        yield even, found
        teams = [[machine.devices[seat] for seat in team] for team in even.holders]
        speeds = np.array([min(device.gb_per_s for device in team) for team in teams])
        speeds, most = speeds / speeds.max(), _most(even, found)
        if len(teams) == 1:
            return
        is_unlike = np.ptp(most) > 0.1 * most.max()
        if most.sum() < 0.8:  # Nothing will fit. Filling all devices tells what is really lacking.
            if is_unlike:
                layout = replace(even, shares=_poured(most, most))
                yield layout, self.price(layout, machine, load)
            return
        # One request runs on one stage at a time, and gains from filling the fastest first.
        wishes = [speeds] if len(even.stages) == 1 or np.ptp(speeds) == 0 else [speeds, speeds**8]
        is_for_memory = self.goal.aim == "throughput" and is_unlike
        for wish in [*wishes, *[most] * int(is_for_memory)]:
            limits = most
            if np.ptp(wish) == 0 and found.fits:
                continue
            for _ in range(_REFITS):
                layout = replace(even, shares=_poured(wish, limits))
                yield layout, (weighted := self.price(layout, machine, load))
                if weighted.fits:
                    break
                limits = np.minimum(limits, _most(layout, weighted))

    def _filled(
        self, layout: Layout, found: Forecast, replicas: Sequence[tuple[int, ...]]
    ) -> Candidate:
        """With as many requests as its memory holds and the limits on time allow."""
        load, caches = found.load, found.holdings[HOLDINGS.index("cache")]
        room = 1 - np.array(found.excess) / np.maximum(caches, 1)
        most = min(int(room.min() * load.requests), _MOST_ROWS * len(layout.stages))
        too_many = 0
        while self.goal.accepts(found) and most > found.load.requests * _CLOSE:
            fuller = self.price(layout, found.machine, load._replace(requests=most))
            if self.goal.accepts(fuller):
                found = fuller
            else:
                too_many = most
            if found.load is load:
                most = int(most * min(0.9, 1 / max(self.goal.slowness(fuller), 1)))
            else:  # The limit lies between the two.
                most = (found.load.requests + too_many) // 2
        return Candidate(layout, found, replicas)


def _further_styles(best: Forecast) -> Iterator[Style]:
    """Those that can only gain where prompts or caches count, and so are not always probed."""
    if best.first_token + best.spent[-1, 0] * best.load.output > _LONG * best.request:
        yield from (Style(tensor=True, sequence=True), Style(tensor=True, context="tokens"))
    if best.holdings[HOLDINGS.index("cache")].sum() > _LONG * best.holdings.sum():
        yield Style(tensor=True, context="caches")


def _most(layout: Layout, found: Forecast) -> Array:
    """The largest part of the model for which each holder has room, judging by what it holds."""
    scaling = sum(found.holdings[HOLDINGS.index(name)] for name in ("weights", "cache"))
    factors = 1 - np.array(found.excess) / np.maximum(scaling, 1)
    shares = np.array(layout.shares or [1] * len(layout.holders))
    least = factors.reshape(len(shares), -1).min(axis=1)
    return np.maximum(least, 1e-3) * _MARGIN * shares / shares.sum()


def _poured(wish: Array, limits: Array) -> Shares:
    """Parts in proportion to `wish`, with what exceeds a limit shared among the others."""
    parts, is_full = limits / limits.sum(), np.zeros(len(wish), bool)
    while limits.sum() > 1:
        rest = (1 - limits[is_full].sum()) / wish[~is_full].sum()
        parts = np.where(is_full, limits, wish * rest)
        if not (parts > limits).any():
            break
        is_full |= parts > limits
    shares = tuple(max(round(part * 1000), 1) for part in parts.tolist())
    return shares if len(set(shares)) > 1 else ()
