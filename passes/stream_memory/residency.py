"""When each remote tensor is on the device: uses at most two phases apart share one load."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Final

from .tensors import Tensor, all_readers
from .timeline import Timeline
from .views import are_neighbours

REACH: Final = 2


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
