"""Gives every op a phase and a device, from the user's markers and a number of phases."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from xdsl.ir import SSAValue

from ...dialects.memory import Slot
from ...ir.builder import Builder
from ...ir.core_ops import ConstantOp
from ...ir.graph import GraphOp, ReturnOp
from ...ir.op import Op
from ...ir.query import producer
from ...ir.traits import is_repeatable
from ..analysis.footprint import Sizes, exchanges
from .order import arrange, predecessors
from .requests import Request
from .tensors import is_weight, top_level
from .views import erase_unused, find_views, readers, rebuild


@dataclass
class Timeline:
    """All slots in order, and each op's slot. Constants and variables are in none."""

    slots: list[Slot]
    of: dict[Op, Slot]
    devices: dict[Slot, int] = field(default_factory=dict[Slot, int])
    stages: int = 1

    def device(self, slot: Slot) -> int:
        return self.devices.get(slot, (slot.phase or 0) % self.stages)

    def crosses_stages(self, op: Op) -> bool:
        if op.name != "memory.copy":
            return False
        return op.attr("device") % self.stages != self.device(self.of[op]) % self.stages

    def sort(self, graph: GraphOp) -> None:
        placed = sorted(self.of, key=lambda op: self.of[op].order)
        arrange(graph, [*(op for op in graph.ops if op not in self.of), *placed])

    def for_every_op(self, graph: GraphOp) -> dict[Op, Slot]:
        """With each op that has no slot in that of the op above it."""
        slot, found = Slot("upload"), dict[Op, Slot]()
        for op in graph.ops:
            slot = found[op] = self.of.get(op, slot)
        return found


def is_placed(op: Op) -> bool:
    return not (isinstance(op, ConstantOp | ReturnOp) or op.name == "memory.variable")


def assign_phases(
    graph: GraphOp, requests: Mapping[Op, Request], count: int, stages: int, sizes: Sizes
) -> Timeline:
    """`count` is the number of forward phases; with 0 the markers decide it."""
    ops = [op for op in graph.ops if is_placed(op)]
    main = [op for op in ops if requests[op].context == "main"]
    forward = [op for op in main if not requests[op].after_loss]
    backward = main[len(forward) :]
    count = count or 1 + max((requests[op].phase or 0 for op in forward), default=0)
    last = 2 * count - 2 if backward else count - 1
    for op in main:
        limit = last if requests[op].after_loss else count - 1
        if (requests[op].phase or 0) > limit:
            raise op.error(
                f"it is in phase {requests[op].phase}, but phases={count} ends at {limit}"
            )
    slots = [Slot("main", phase) for phase in range(last + 1)]
    timeline = Timeline([], {op: Slot(requests[op].context) for op in ops})
    if count == 1:
        slots = [Slot("main", None, part) for part in range(1 + bool(backward))]
        timeline.of.update(dict.fromkeys(backward, slots[-1]))
    else:
        timeline.stages = stages
        phases = _Phases(graph, requests, timeline)
        phases.forward(forward, count, sizes)
        phases.backward(backward, count)
        timeline.of.update({op: slots[phase] for op, phase in phases.of.items()})
        _add_copies(main, timeline)
    timeline.slots = [Slot("upload"), *slots, Slot("accumulate"), Slot("download")]
    timeline.of = {op: timeline.of[op] for op in graph.ops if op in timeline.of}
    timeline.sort(graph)
    return timeline


class _Phases:
    def __init__(self, graph: GraphOp, requests: Mapping[Op, Request], timeline: Timeline) -> None:
        self.requests, self.timeline, self.before = requests, timeline, predecessors(graph)
        self.views = find_views(graph)
        self.of: dict[Op, int] = {}

    def forward(self, ops: list[Op], count: int, sizes: Sizes) -> None:
        """Start a phase before the op that would take the running cost past an equal share."""
        costs = [sum(sizes(v) for v in set(op.reads()) if _is_stored(v)) for op in ops]
        target, phase, running = sum(costs) / count, 0, 0
        for op, cost in zip(ops, costs, strict=True):
            if running and running + cost > target and phase < count - 1:
                phase, running = phase + 1, 0
            running += cost
            self.settle(op, phase)

    def backward(self, ops: list[Op], count: int) -> None:
        """An op mirrors the earliest forward phase whose tensors it reads.

        One that reads nothing from there or from the backward pass joins its first reader.
        """
        mirrors: dict[SSAValue, int] = {}
        for op, phase in self.of.items():
            for value in (*op.reads(), *op.results):
                mirrors[value] = min(mirrors.get(value, 2 * count), 2 * count - 2 - phase)
        floating: dict[Op, None] = {}
        for op in ops:
            wishes = [mirrors[v] for v in op.reads() if v in mirrors and not _is_small(v)]
            self.settle(op, max([count - 1, *wishes]))
            if op in self.views and wishes:
                mirrors.update(dict.fromkeys(op.results, max(wishes)))
            is_free = not wishes and all(p in floating or p not in self.of for p in self.before[op])
            if (is_free or op in self.views) and self.requests[op].phase is None:
                floating[op] = None
        deadlines: dict[Op, int] = {}
        for op in reversed(ops):
            if op in floating:
                self.of[op] = max(self.of[op], deadlines.get(op, self.of[op]))
            for other in self.before[op]:
                deadlines[other] = min(deadlines.get(other, self.of[op]), self.of[op])

    def settle(self, op: Op, automatic: int) -> None:
        request, stages = self.requests[op], self.timeline.stages
        earliest = max((self.of.get(other, 0) for other in self.before[op]), default=0)
        phase = max(automatic if request.phase is None else request.phase, earliest)
        if op.name == "memory.copy":
            source = producer(op.operands[0])
            sent = self.of.get(source, phase) if source else phase
            leaves = op.attr("device") % stages != sent % stages
            self.of[op] = phase - (leaves and phase % stages != sent % stages)
            return
        self.of[op] = phase
        if request.device is None:
            return
        if request.device % stages != phase % stages:
            raise op.error(
                f"phase {phase} and device {request.device} are on different stages, "
                f"of {stages}; change one of them, or the option stages"
            )
        known = self.timeline.devices.setdefault(Slot("main", phase), request.device)
        if known != request.device:
            raise op.error(f"phase {phase} is on device {known}, not {request.device}")


def _is_stored(value: SSAValue) -> bool:
    return producer(value, "Constant", "memory.variable", "memory.update") is not None


def _is_small(value: SSAValue) -> bool:
    op = producer(value)
    return isinstance(op, ConstantOp) and not is_weight(op)


def _add_copies(ops: list[Op], timeline: Timeline) -> None:
    """Send each activation, once, to every other device that reads it."""
    for op in ops:
        if op.name in ("memory.update", "memory.gather"):
            continue
        slot = timeline.of[op]
        home = op.attr("device") if op.name == "memory.copy" else timeline.device(slot)
        for value in op.results:
            copies: dict[int, SSAValue] = {}
            for use in list(value.uses):
                reader = top_level(use)
                target = timeline.of.get(reader)
                if target is None or target.phase is None or reader.name == "memory.copy":
                    continue
                if (device := timeline.device(target)) != home:
                    if device not in copies:
                        copy = Builder.after(value).create(
                            "memory.copy", [value], {"device": device}
                        )
                        timeline.of[copy], copies[device] = slot, copy.results[0]
                    use.operation.operands[use.index] = copies[device]


def recompute(
    graph: GraphOp,
    timeline: Timeline,
    backward: set[Op],
    marks: Mapping[Op, bool],
    automatic: bool,
) -> None:
    """Repeat forward ops in the backward slots that read them, instead of keeping their results.

    Automatically that is every op whose results no later forward slot reads.
    """
    slots = timeline.of
    chosen: list[Op] = []
    for op, slot in slots.items():
        if op in backward or slot.context != "main" or not is_repeatable(op) or exchanges(op):
            continue
        later = (other for value in op.results for other in readers(value))
        is_local = all(o in slots and (o in backward or slots[o] == slot) for o in later)
        if marks.get(op, automatic and is_local):
            chosen.append(op)
    repeatable = set(chosen)
    copies: dict[Slot, dict[Op, Op]] = {}
    for op in graph.ops:
        if op in backward and op in slots:
            slot = slots[op]
            for _, copy in rebuild(
                op,
                lambda source, slot=slot: source in repeatable and slots[source] != slot,
                copies.setdefault(slot, {}),
            ):
                slots[copy] = slot
        if op.name == "memory.update":
            for reader in readers(op.operands[0]):
                repeatable.discard(reader)
                if reader.name == "memory.gather":
                    repeatable.difference_update(readers(reader.results[0]))
    erase_unused(chosen)
    timeline.of = {op: slots[op] for op in graph.ops if op in slots}
