"""Follows a memory schedule through a rank's graph, with the sizes of the tensors in the files."""

from __future__ import annotations

import onnx

from ...base.amounts import format_bytes
from ...base.errors import MeshwrightError, Place
from ...base.plan import MemorySection
from ...runtime.model import reads
from ...runtime.plan import Plan
from ...runtime.schedule import EntrySteps, MovedTensors, check_by_simulation, plan_drops
from ...runtime.steps import RankStep
from .findings import PlanFault
from .side_files import stored_bytes


def check_schedule(plan: Plan, rank: int, graph: onnx.GraphProto, memory: MemorySection) -> None:
    tracked, stored = MovedTensors.of(memory), {each.name: each for each in graph.initializer}
    path = str(plan.ranks[rank])
    try:
        parts = _entries(graph, memory)
        final = {variable.versions[-1] for variable in memory.state.values()}
        plan_drops(parts, tracked, [port.name for port in graph.output if port.name not in final])
        check_by_simulation(parts, tracked, stored, memory.state)
    except MeshwrightError as error:
        message = f"rank {rank} cannot follow the memory schedule: {error.message}"
        raise PlanFault(message, Place(path), certain=False) from None
    if memory.budget is None:
        return
    sizes = {name: stored_bytes(tensor) for name, tensor in stored.items() if tensor.external_data}
    held = {name: size for name, size in sizes.items() if name not in tracked.tensor_of}
    for part in parts:
        held |= {name: sizes.get(name, 0) for name in part.loads}
        most = sum(held.values())
        for name in (name for drops in part.drops for name in drops):
            held.pop(name, None)
        needed = max(most, sum(held.values()) + (part.entry.activations or 0))
        if needed > memory.budget:
            amounts = f"{format_bytes(needed)}, over the budget of {format_bytes(memory.budget)}"
            place = Place(path, node=part.entry.until)
            raise PlanFault(f"rank {rank} holds {amounts}", place, certain=False)


def _entries(graph: onnx.GraphProto, memory: MemorySection) -> list[EntrySteps]:
    steps = [
        RankStep(index, [node], reads(node), list(node.output))
        for index, node in enumerate(graph.node)
    ]
    after = {name: index + 1 for index, step in enumerate(steps) for name in step.writes}
    parts, start = list[EntrySteps](), 0
    for entry in memory.schedule:
        end = start if entry.until is None else after.get(entry.until, 0)
        if entry.until is not None and end <= start:
            raise MeshwrightError(f"no node after the previous entry computes {entry.until}")
        parts.append(EntrySteps(entry, steps[start:end]))
        start = end
    if last := next((part for part in reversed(parts) if part.steps), None):
        last.steps += steps[start:]
    return parts
