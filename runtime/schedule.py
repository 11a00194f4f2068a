"""Turns the `memory` section of a plan into instructions for one rank, and checks them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..base.errors import MeshwrightError
from ..base.plan import MemorySection, ScheduleEntry
from .steps import RankStep


@dataclass
class EntrySteps:
    """An entry, with its nodes as steps. Tensors go by the name of their first version."""

    entry: ScheduleEntry
    steps: list[RankStep]
    loads: list[str] = field(default_factory=list[str])
    drops: list[list[str]] = field(default_factory=list[list[str]])
    """What can leave the device after each step, and lastly after the stores."""


class MovedTensors(NamedTuple):
    """The tensors that the schedule moves."""

    tensor_of: Mapping[str, str]
    """By the name of each version."""
    lasting: Collection[str]
    """Those that are loaded in upload, and stay."""

    @staticmethod
    def of(memory: MemorySection) -> MovedTensors:
        names = {n: n for entry in memory.schedule for n in (*entry.load, *entry.store)}
        for name, variable in memory.state.items():
            names.update(dict.fromkeys([name, *variable.versions], name))
        uploads = (entry for entry in memory.schedule if entry.context == "upload")
        return MovedTensors(names, {name for entry in uploads for name in entry.load})

    def among(self, names: Sequence[str]) -> list[str]:
        return [self.tensor_of[name] for name in names if name in self.tensor_of]


def plan_drops(parts: Sequence[EntrySteps], tracked: MovedTensors, outputs: Sequence[str]) -> None:
    """A copy goes after its last use before the next load. A load that nothing uses is left out."""
    needed = {*tracked.among(outputs), *tracked.lasting}

    def finished(names: Sequence[str]) -> list[str]:
        return [name for name in dict.fromkeys(names) if name not in needed]

    for part in reversed(parts):
        drops = [finished(part.entry.store)]
        needed.update(part.entry.store)
        for step in reversed(part.steps):
            read, written = tracked.among(step.reads), tracked.among(step.writes)
            plain = [name for name in step.frees if name not in tracked.tensor_of]
            drops.append(finished(read + written) + plain)
            needed.difference_update(name for name in written if name not in tracked.lasting)
            needed.update(read)
        part.drops = drops[::-1]
        part.loads = [name for name in dict.fromkeys(part.entry.load) if name in needed]
        needed.difference_update(name for name in part.loads if name not in tracked.lasting)


def check_by_simulation(
    parts: Sequence[EntrySteps],
    tracked: MovedTensors,
    stored: Collection[str],
    state: Collection[str],
) -> None:
    """Every read must find the newest value on the device, and no update may be lost."""
    remote = {name for name in tracked.tensor_of.values() if name in stored}
    present: set[str] = set()
    newest: dict[str, str] = {}
    for index, part in enumerate(parts):
        where = f'entry {index} of "schedule"'
        for name in part.entry.load:
            if name not in remote:
                why = "is not stored since its update" if name in newest else "has no stored value"
                raise MeshwrightError(f"{where} loads {name}, which {why}")
            if name in tracked.lasting and part.entry.context != "upload":
                raise MeshwrightError(f"{where} loads {name}, which stays loaded since upload")
        present.update(part.loads)
        for step, drops in zip(part.steps, part.drops, strict=False):
            for name in filter(tracked.tensor_of.__contains__, step.reads):
                tensor = tracked.tensor_of[name]
                if tensor not in present or newest.get(tensor, tensor) != name:
                    fault = "was overwritten" if tensor in present else "is not loaded"
                    raise MeshwrightError(f"{where} reads {name}, which {fault}")
            for name in filter(tracked.tensor_of.__contains__, step.writes):
                newest[tracked.tensor_of[name]] = name
                present.add(tracked.tensor_of[name])
                remote.discard(tracked.tensor_of[name])
            present.difference_update(drops)
        for name in part.entry.store:
            if name not in present:
                raise MeshwrightError(f"{where} stores {name}, which is not on the device")
            remote.add(name)
        present.difference_update(part.drops[-1])
    for name in state:
        if name not in remote and name not in tracked.lasting:
            raise MeshwrightError(f"the update of {name} is never stored")
