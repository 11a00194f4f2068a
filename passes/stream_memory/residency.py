"""When each remote tensor is on the device: by a fixed rule, or as a budget allows."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Final

import numpy as np

from ...ir.graph import GraphOp
from ..analysis.footprint import measure
from ..analysis.sizes import Sizes
from .tensors import Tensor, all_readers
from .timeline import Timeline
from .views import are_neighbours

REACH: Final = 2
"""Uses at most this many phases apart share one load."""


@dataclass
class ResidentInterval:
    """A stretch for which a tensor stays on the device. Slots are indices into the timeline."""

    first: int
    last: int
    load: int | None = None
    """The slot in which its load starts, where -1 is phase -1; None if it is produced here."""
    store: bool = False


@dataclass(frozen=True)
class Uses:
    """The slots in which a tensor is needed, in order."""

    slots: list[int]
    written: frozenset[int]
    produced: int | None

    @staticmethod
    def of(tensor: Tensor, timeline: Timeline) -> Uses:
        slots, index = timeline.of, timeline.index
        needed = {index[slots[op]] for version in tensor.versions for op in all_readers(version)}
        produced = None
        if not tensor.is_persistent:
            produced = index[slots[tensor.op]]
            if timeline.crosses_stages(tensor.op) and produced not in needed:
                produced += 1
            needed.add(produced)
        return Uses(sorted(needed), frozenset(index[slots[op]] for op in tensor.updates), produced)


def group_uses(uses: Uses, is_kept: Callable[[int, int], bool]) -> list[ResidentInterval]:
    """One interval for each run of uses between which the tensor is kept, loaded on demand."""
    intervals: list[ResidentInterval] = []
    for slot in uses.slots:
        if not intervals or not is_kept(intervals[-1].last, slot):
            intervals.append(ResidentInterval(slot, slot, None if slot == uses.produced else slot))
        intervals[-1].last = slot
        intervals[-1].store |= slot in uses.written
    if uses.produced is not None and len(intervals) > 1:
        intervals[0].store = True
    return intervals


def whole_run(uses: Uses, timeline: Timeline) -> list[ResidentInterval]:
    """Loaded in upload, and stored in download if anything writes to it."""
    return [ResidentInterval(0, len(timeline.slots) - 1, 0, bool(uses.written))]


def plan_intervals(tensor: Tensor, uses: Uses, timeline: Timeline) -> list[ResidentInterval]:
    slots = timeline.slots
    if tensor.location.storage == "on-chip" or (tensor.is_persistent and uses.slots[:1] == [0]):
        return whole_run(uses, timeline)
    intervals = group_uses(uses, lambda a, b: a == 0 or are_neighbours(slots[a], slots[b], REACH))
    for interval in intervals:
        phase = slots[interval.first].phase
        if interval.load is not None and tensor.location.preload and phase is not None:
            interval.load = interval.first - 1 if phase else -1
    return intervals


class Allocator:
    """Chooses what to keep, evict and prefetch, so that a budget is never exceeded.

    It starts from the least that each slot needs, and spends what the budget has left.
    """

    def __init__(
        self, graph: GraphOp, timeline: Timeline, uses: Mapping[Tensor, Uses], sizes: Sizes
    ) -> None:
        self.timeline, self.uses = timeline, uses
        self.size = {tensor: sizes(tensor.value) for tensor in uses}
        slots = timeline.for_every_op(graph)
        roots = {v for t in uses if t.is_persistent for v in t.versions}
        peaks = measure(graph, slots, sizes, roots).peaks(slots)
        self.held = np.zeros(len(timeline.slots), np.int64)
        self.kept: set[tuple[Tensor, int]] = set()
        """The gaps in which a tensor stays, each by the slot that ends it."""
        self.loads: dict[tuple[Tensor, int], int] = {}
        self.resident: set[Tensor] = set()
        floor = min(peaks.values())
        self.held += [peaks.get(slot, floor) for slot in timeline.slots]
        for tensor, needed in uses.items():
            self._require(tensor, needed)

    def _require(self, tensor: Tensor, uses: Uses) -> None:
        size = self.size[tensor]
        if tensor.is_persistent:
            for update in tensor.updates:  # The new version is made beside the old.
                self.held[self.timeline.index[self.timeline.of[update]]] += size
            if tensor.location.storage == "on-chip" or uses.slots[:1] == [0]:
                self.resident.add(tensor)
                self.held += size
                return
            self.held[uses.slots] += size
        for last, following in pairwise(uses.slots):
            is_open = self._may_keep(tensor, last, following)
            if (is_open and following == last + 1) or last == 0:
                self.kept.add((tensor, following))
            elif not tensor.is_persistent:
                self.held[last + 1 : following] -= size

    def _may_keep(self, tensor: Tensor, last: int, following: int) -> bool:
        slots = self.timeline.slots
        if tensor.is_persistent and slots[last].context != slots[following].context:
            return False
        return tensor.location.storage == "auto" or following - last <= REACH

    @property
    def peak(self) -> int:
        return int(self.held.max())

    def spend(self, budget: int, depth: int) -> dict[Tensor, list[ResidentInterval]]:
        """Evicting an activation costs two transfers, and a late load stalls, so those go first."""
        self._keep([t for t in self.uses if not t.is_persistent], budget)
        self._prefetch(budget, min(depth, 1))
        persistent = [t for t in self.uses if t.is_persistent and t not in self.resident]
        self._keep(persistent, budget)
        self._pin([t for t in persistent if t.location.storage == "auto"], budget)
        for ahead in range(2, min(depth, len(self.held)) + 1):
            self._prefetch(budget, ahead)
        return {tensor: self._intervals(tensor) for tensor in self.uses}

    def _intervals(self, tensor: Tensor) -> list[ResidentInterval]:
        if tensor in self.resident:
            return whole_run(self.uses[tensor], self.timeline)
        intervals = group_uses(self.uses[tensor], lambda _, slot: (tensor, slot) in self.kept)
        for interval in intervals:
            interval.load = self.loads.get((tensor, interval.first), interval.load)
        return intervals

    def _reserve(self, start: int, stop: int, size: int, budget: int) -> bool:
        fits = start >= stop or self.held[start:stop].max() + size <= budget
        if fits:
            self.held[start:stop] += size
        return bool(fits)

    def _keep(self, tensors: Sequence[Tensor], budget: int) -> None:
        """Short gaps first, which leaves evicted what is next used furthest away."""
        gaps = [(t, *gap) for t in tensors for gap in pairwise(self.uses[t].slots)]
        gaps = [gap for gap in gaps if self._may_keep(*gap)]
        for tensor, last, following in sorted(gaps, key=lambda gap: gap[2] - gap[1]):
            key = (tensor, following)
            stop = self.loads.get(key, following)
            if key not in self.kept and self._reserve(last + 1, stop, self.size[tensor], budget):
                self.kept.add(key)

    def _prefetch(self, budget: int, ahead: int) -> None:
        slots = self.timeline.slots
        for tensor in self.uses if ahead else ():
            if tensor in self.resident or not tensor.location.preload:
                continue
            free_from = 0
            for interval in self._intervals(tensor):
                start = interval.first - ahead
                is_due = interval.load == start + 1 and start >= free_from
                is_due = is_due and slots[start].context == slots[interval.first].context
                if is_due and self._reserve(start, start + 1, self.size[tensor], budget):
                    self.loads[tensor, interval.first] = start
                free_from = interval.last + 1

    def _pin(self, tensors: Sequence[Tensor], budget: int) -> None:
        """Keep for good what saves most: many transfers, then tiny tensors, then large ones."""

        def benefit(tensor: Tensor) -> tuple[int, bool, bool, int]:
            intervals, size = self._intervals(tensor), self.size[tensor]
            transfers = sum(1 + interval.store for interval in intervals)
            stalls = any(interval.load == interval.first for interval in intervals)
            return transfers, size * 4096 <= budget, stalls, size

        for tensor in sorted(tensors, key=benefit, reverse=True):
            extra = np.full(len(self.held), self.size[tensor])
            for interval in self._intervals(tensor):
                extra[interval.load : interval.last + 1] = 0
            if (self.held + extra).max() <= budget:
                self.held += extra
                self.resident.add(tensor)
