"""Reads a plan: one model per rank, and which inputs and outputs are divided."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Final

import numpy as np

from ..base.dtypes import Array
from ..base.errors import MeshwrightError, Place
from ..base.files import read_bytes
from ..base.marks import mark_of_plan, mark_of_text
from ..base.plan import (
    CONTEXTS,
    FORMAT,
    STAGED_FORMAT,
    Generation,
    Marks,
    MemorySection,
    PlanFile,
    RankInterleave,
    RankSplit,
    Role,
)
from ..base.staging import recover
from ..base.typed_json import read_json, typed
from .interleaving import joined_turns, turns_of

_MAX_SIZE: Final = 1 << 62
_NOT_A_PLAN: Final = "this is not a plan; give a .plan.json or an .onnx file"


@dataclass(frozen=True)
class Plan:
    """A compiled model. A lone `.onnx` file is a plan of one rank."""

    path: Path
    ranks: tuple[Path, ...]
    devices: Sequence[int]
    """Each rank's number in its stage's communicator, which `groups` of a collective refers to."""
    stages: Sequence[Sequence[int]]
    """The ranks of each stage. A plan of format 1 is one stage."""
    split: Mapping[str, RankSplit] = field(default_factory=dict[str, RankSplit])
    memory: MemorySection | None = None
    document: Mapping[str, Any] = field(default_factory=dict[str, Any])
    """The file as it was read, for its further keys."""
    roles: Mapping[str, Role] = field(default_factory=dict[str, Role])
    generation: Generation | None = None
    graphs: Mapping[str, Path] = field(default_factory=dict[str, Path])
    """The plan of each further graph."""
    files: Mapping[str, Path] = field(default_factory=dict[str, Path])
    """The tokenizer and its companions, by their usual names."""
    marks: Marks | None = None
    conditions: Sequence[str] = ()
    inputs: Sequence[str] | None = None
    outputs: Sequence[str] | None = None
    """The whole model's ports, where a plan with stages lists them."""
    interleaved: Mapping[str, RankInterleave] = field(default_factory=dict[str, RankInterleave])

    @staticmethod
    def read(path: Path) -> Plan:
        """Read a `.plan.json`, a model, or the plan that `opt-tool -o path` wrote."""
        recover(path.parent)
        if path.suffix.lower() != ".onnx":
            return _read_file(path)
        if (beside := path.parent / f"{path.stem}.plan.json").is_file():
            plan = _read_file(beside)
            if not path.exists() or plan.ranks == (path,):
                return plan
        return Plan.of_model(path)

    @staticmethod
    def of_model(path: Path) -> Plan:
        return Plan(path, (path,), range(1), [range(1)])

    def linked(self, name: str) -> Plan:
        """The plan of a further graph."""
        plan = Plan.read(self.graphs[name])
        mark = self.marks.graphs.get(name) if self.marks else None
        if mark and (plan.marks is None or mark_of_plan(plan.marks.ranks) != mark):
            raise self.stranger(plan.path, f"the {name}")
        return plan

    def check_file(self, name: str) -> None:
        """Refuse one of `files` if it was not written with the plan."""
        mark, path = self.marks.files.get(name) if self.marks else None, self.files.get(name)
        if mark and path and path.is_file() and mark_of_text(read_bytes(path, name)) != mark:
            raise self.stranger(path, f"the {name}")

    def stranger(self, path: Path, what: str) -> MeshwrightError:
        return MeshwrightError(
            f"is not {what} that was written with {self.path.name}; restore it or compile again, "
            'or delete "marks" from the plan if you have replaced it on purpose',
            Place(str(path)),
        )

    @property
    def trains(self) -> bool:
        """Whether a run updates variables."""
        return self.memory is not None and bool(self.memory.state)

    @cached_property
    def stage_of(self) -> Mapping[int, int]:
        """Each rank's stage."""
        return {rank: index for index, stage in enumerate(self.stages) for rank in stage}

    def communicator(self, rank: int) -> dict[int, int]:
        """The ranks that `rank` can run collectives with, by the numbers that it knows them by."""
        return {self.devices[each]: each for each in self.stages[self.stage_of[rank]]}

    def memory_of(self, rank: int) -> MemorySection | None:
        memory = self.memory
        return memory.stages[self.stage_of[rank]] if memory and memory.stages else memory

    @cached_property
    def divided(self) -> Set[str]:
        """The inputs and outputs of which a rank holds a part."""
        return self.split.keys() | self.interleaved.keys()

    def part(self, name: str, whole: Any, rank: int) -> Any:
        """What `rank` holds of an input or output."""
        if (turns := self.interleaved.get(name)) is not None:
            whole = turns_of(turns, whole, rank)
        split = self.split.get(name)
        return whole if split is None else np.take(whole, _indices(split, rank), split.axis)

    def join(self, name: str, parts: Mapping[int, Any]) -> Any:
        """The whole of an output, from its ranks. Where they overlap, the lowest's copy is kept."""
        if (turns := self.interleaved.get(name)) is None:
            return self._join_ranges(name, parts)
        ranks = ([r for r in parts if turns.starts[r] == start] for start in range(turns.step))
        shares = [self._join_ranges(name, {r: parts[r] for r in each}) for each in ranks if each]
        if (whole := joined_turns(turns, shares)) is None:
            raise self.error(f'the ranks\' parts of {name} are not those that "interleaved" gives')
        return whole

    def _join_ranges(self, name: str, parts: Mapping[int, Any]) -> Any:
        first = parts[min(parts)]
        if (split := self.split.get(name)) is None:
            return first
        shape = list(first.shape)
        shape[split.axis] = split.size
        for rank, part in parts.items():
            if (size := part.shape[split.axis]) != split.local_size(rank):
                raise self.error(
                    f'"split" gives rank {rank} {split.local_size(rank)} of {name} '
                    f"along axis {split.axis}, but it computed {size}"
                )
        whole, is_filled = np.empty(shape, first.dtype), np.zeros(split.size, bool)
        for rank in sorted(parts, reverse=True):
            rows = np.moveaxis(parts[rank], split.axis, 0)
            indices = _indices(split, rank)
            np.moveaxis(whole, split.axis, 0)[indices], is_filled[indices] = rows, True
        if not is_filled.all():
            raise self.error(f'"split" gives a part of {name} to ranks that do not return it')
        return whole

    def divides_alike(self, *names: str) -> bool:
        splits = map(self.split.get, names)
        turns = {
            how and (how.axis, how.step, how.starts) for how in map(self.interleaved.get, names)
        }
        return len({split and (split.axis, split.ranges) for split in splits}) == len(turns) == 1

    def error(self, message: str) -> MeshwrightError:
        return MeshwrightError(message, Place(str(self.path)))


def _indices(split: RankSplit, rank: int) -> Array:
    return np.concatenate([np.arange(*span) for span in ((0, 0), *split.ranges[rank])])


def _read_file(path: Path) -> Plan:
    document = read_json(path, "the plan", _NOT_A_PLAN, object_pairs_hook=_unique_keys)
    # The format comes first, since another one may give the other keys other types.
    version = typed(document, dict[str, Any], path).get("format")
    if type(version) is not int or version not in (FORMAT, STAGED_FORMAT):
        known = f"{FORMAT} and {STAGED_FORMAT}"
        fault = f'"format" is {json.dumps(version)}, but this version reads {known}'
        message = 'this is not a plan: it has no "format"' if version is None else fault
        raise MeshwrightError(message, Place(str(path)))
    file = typed(document, PlanFile, path)
    ranks = tuple(path.parent / name for name in file.ranks)
    for fault in _stage_faults(file):
        raise MeshwrightError(fault, Place(str(path)))
    stages = file.stages or [range(len(ranks))]
    positions = {rank: position for stage in stages for position, rank in enumerate(stage)}
    devices = [*map(positions.__getitem__, range(len(ranks)))]
    plan = Plan(
        path,
        ranks,
        devices if file.devices is None else file.devices,
        stages,
        file.split or {},
        file.memory,
        document,
        roles=file.roles or {},
        generation=file.generation,
        graphs={key: path.parent / name for key, name in (file.graphs or {}).items()},
        files={key: path.parent / name for key, name in (file.files or {}).items()},
        marks=file.marks,
        conditions=file.conditions,
        inputs=file.inputs,
        outputs=file.outputs,
        interleaved=file.interleaved or {},
    )
    for fault in _faults(plan, file.ranks):
        raise plan.error(fault)
    return plan


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if key in entries:
            raise ValueError(f'the key "{key}" appears twice in one object')
        entries[key] = value
    return entries


def _stage_faults(file: PlanFile) -> Iterator[str]:
    stages, count = file.stages or [], len(file.ranks)
    if (file.format == STAGED_FORMAT) != bool(stages):
        yield f'a plan has "stages" if its "format" is {STAGED_FORMAT}, and only then'
    if stages and sorted(rank for stage in stages for rank in stage) != [*range(count)]:
        yield f'"stages" must name each of the {count} ranks once'
    if len({*map(len, stages)}) > 1:
        yield '"stages" must have the same number of ranks each'
    if file.memory and len(file.memory.stages) != len(stages):
        yield f'"memory" is for {len(file.memory.stages)} stages, but the plan has {len(stages)}'


def _faults(plan: Plan, models: Sequence[str]) -> Iterator[str]:
    """What is wrong with a plan whose keys all have the right types."""
    ranks = len(models)
    if not models or not all(models):
        yield '"ranks" must name one model file for each rank'
    for rank, path in enumerate(plan.ranks):
        if not os.path.isfile(path):  # Unlike `Path.is_file`, it takes a name that is too long.
            yield f"the model of rank {rank}, {models[rank]}, is not beside the plan"
    if len(plan.devices) != ranks or any(
        len({plan.devices[rank] for rank in stage}) != len(stage) for stage in plan.stages
    ):
        yield '"devices" must give each rank a different integer'
    if plan.marks and len(plan.marks.ranks) != ranks:
        yield f'"marks" is for {len(plan.marks.ranks)} ranks, but the plan has {ranks}'
    for name, split in plan.split.items():
        what, covered = f'the split of "{name}"', 0
        if len(split.ranges) != ranks:
            yield f"{what} has ranges for {len(split.ranges)} ranks, but the plan has {ranks}"
        for start, stop in sorted(span for spans in split.ranges for span in spans):
            if not start <= stop < _MAX_SIZE:
                yield f"{what} has the range {[start, stop]}; write [start, stop]"
            if start > covered:
                yield f"{what} gives index {covered} to no rank"
            covered = max(covered, stop)
    for name, turns in plan.interleaved.items():
        if len(turns.starts) != ranks:
            yield f'"{name}" has starts for {len(turns.starts)} ranks, but the plan has {ranks}'
        if len({*turns.starts}) != turns.step or max(turns.starts) >= turns.step:
            yield f'the starts of "{name}" must be all the numbers below its step, {turns.step}'
    for memory in [plan.memory, *plan.memory.stages] if plan.memory else ():
        order = [CONTEXTS.index(entry.context) for entry in memory.schedule]
        if order != sorted(order):
            names = ", ".join(CONTEXTS)
            yield f"in the memory schedule, the contexts must come in the order {names}"
