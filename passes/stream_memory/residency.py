"""When each remote tensor is on the device: uses at most two phases apart share one load."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Final

from .phases import Timeline
from .tensors import Tensor, top_level
from .views import are_neighbours, readers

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


class UseFinder:
    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self.index = {slot: index for index, slot in enumerate(timeline.slots)}

    def __call__(self, tensor: Tensor) -> Uses:
        slots = self.timeline.of
        ops = [*map(top_level, tensor.uses())]
        ops += [o for op in ops if op.name == "memory.gather" for o in readers(op.results[0])]
        needed = {self.index[slots[op]] for op in ops}
        produced = None
        if not tensor.is_persistent:
            produced = self.index[slots[tensor.op]]
            if self.timeline.crosses_stages(tensor.op) and produced not in needed:
                produced += 1
            needed.add(produced)
        written = frozenset(self.index[slots[op]] for op in tensor.updates)
        return Uses(sorted(needed), written, produced)


def group_uses(uses: Uses, is_kept: Callable[[int, int], bool]) -> list[ResidentInterval]:
    """One stay for each run of uses between which the tensor is kept, loaded on demand."""
    stays: list[ResidentInterval] = []
    for slot in uses.slots:
        if not stays or not is_kept(stays[-1].last, slot):
            stays.append(ResidentInterval(slot, slot, None if slot == uses.produced else slot))
        stays[-1].last = slot
        stays[-1].store |= slot in uses.written
    if uses.produced is not None and len(stays) > 1:
        stays[0].store = True
    return stays


def whole_run(uses: Uses, timeline: Timeline) -> list[ResidentInterval]:
    """Loaded in upload, and stored in download if anything writes to it."""
    return [ResidentInterval(0, len(timeline.slots) - 1, 0, bool(uses.written))]


def plan_stays(tensor: Tensor, uses: Uses, timeline: Timeline) -> list[ResidentInterval]:
    slots = timeline.slots
    if tensor.location.storage == "on-chip" or (tensor.is_persistent and uses.slots[:1] == [0]):
        return whole_run(uses, timeline)
    stays = group_uses(uses, lambda a, b: a == 0 or are_neighbours(slots[a], slots[b], REACH))
    for stay in stays:
        phase = slots[stay.first].phase
        if stay.load is not None and tensor.location.preload and phase is not None:
            stay.load = stay.first - 1 if phase else -1
    return stays
