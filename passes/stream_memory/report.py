"""What a schedule holds and moves: as plain data, as a summary, and as the trace table."""

from __future__ import annotations

from dataclasses import dataclass

from msgspec import convert
from xdsl.ir import SSAValue

from ...base.amounts import format_bytes
from ...base.plan import MemoryFigures
from ...base.wording import counted
from ...dialects.memory.ops import BufferOp, LoadOp, MarkerOp, StoreOp
from ...dialects.memory.slots import Slot, slot_of_ops
from ...ir.graph import Stage
from ..analysis.footprint import bytes_moved, measure
from .scheduling import Scheduler
from .tensors import Persistent, Tensor


@dataclass
class SlotUsage:
    slot: str
    held: int = 0
    weights: int = 0
    loaded: int = 0
    stored: int = 0


@dataclass(frozen=True)
class MemoryReport:
    """What `stream-memory` adds to the session's results. Bytes are on the rank that holds most."""

    budget: int | None
    peak: int
    activations: int
    weights: int
    resident: int
    moved: int
    shapes: dict[str, int]
    phases: int
    cuts: dict[str, int]
    timeline: list[SlotUsage]
    stage: Stage | None
    """The pipeline stage that was scheduled, if the graph is one."""
    unused_overrides: frozenset[str]

    @staticmethod
    def of(scheduler: Scheduler) -> MemoryReport:
        graph, sizes = scheduler.graph, scheduler.sizes
        slots = slot_of_ops(graph)
        footprint = measure(graph, slots, sizes)
        stored = {
            op.results[0]
            for op in graph.ops
            if isinstance(op, Persistent)
            or (isinstance(op, LoadOp) and not _is_activation(op.buffer))
        }
        total, weights = footprint.held(), footprint.held(lambda span: span.value in stored)
        timeline: dict[Slot, SlotUsage] = {}
        for op, held, held_weights in zip(graph.ops, total, weights, strict=True):
            if isinstance(op, MarkerOp):
                timeline[slots[op]] = SlotUsage(str(slots[op]))
            if (usage := timeline.get(slots[op])) is None:
                continue
            if held > usage.held:
                usage.held, usage.weights = held, held_weights
            if isinstance(op, LoadOp):
                usage.loaded += sizes(op.buffer)
            elif isinstance(op, StoreOp):
                usage.stored += sizes(op.buffer)
        persistent = [tensor for tensor in scheduler.tensors if tensor.is_persistent]
        return MemoryReport(
            budget=scheduler.options.budget,
            peak=max(total),
            activations=max(held - part for held, part in zip(total, weights, strict=True)),
            weights=sum(sizes(tensor.value) for tensor in persistent),
            resident=sum(sizes(t.value) for t in persistent if _is_resident(t, scheduler)),
            moved=bytes_moved(slots, sizes, graph.accumulation),
            shapes=sizes.known,
            phases=sum(slot.context == "main" and slot.phase != -1 for slot in timeline),
            cuts=scheduler.cuts,
            timeline=list(timeline.values()),
            stage=graph.stage,
            unused_overrides=frozenset(scheduler.placement.unused),
        )

    @property
    def figures(self) -> MemoryFigures:
        return convert(self, MemoryFigures, from_attributes=True)

    @property
    def lower_bound(self) -> int | None:
        """The fewest bytes that any schedule moves per step."""
        return None if self.budget is None else max(self.weights - self.budget, 0)

    def summary(self, shapes_are_assumed: bool) -> str:
        show = format_bytes
        budget = "" if self.budget is None else f" of {show(self.budget)}"
        bound = "" if self.lower_bound is None else f" (lower bound {show(self.lower_bound)})"
        name = "stream-memory" + (f" on stage {self.stage.index}" if self.stage else "")
        lines = [
            f"{name}: {counted(self.phases, 'phase')}, peak {show(self.peak)}{budget}",
            f"  weights: {show(self.weights)}, of which {show(self.resident)} stay resident",
            f"  moved per step: {show(self.moved)}{bound}",
            f"  activations: {show(self.activations)}",
        ]
        if shapes := ",".join(f"{name}:{size}" for name, size in self.shapes.items()):
            lines[-1] += (
                f" at shapes={shapes}" + " (assumed; give your largest)" * shapes_are_assumed
            )
        if cuts := [f"{name} into {count}" for name, count in self.cuts.items()]:
            more = f" and {len(cuts) - 3} more" if len(cuts) > 3 else ""
            lines.append(f"  cut into pieces: {', '.join(cuts[:3])}{more}")
        return "\n".join(lines)


def _is_activation(buffer: SSAValue) -> bool:
    while isinstance(op := buffer.owner, StoreOp):
        buffer = op.buffer
    return isinstance(op, BufferOp) and op.role == "activation"


def _is_resident(tensor: Tensor, scheduler: Scheduler) -> bool:
    intervals = scheduler.intervals.get(tensor)
    return intervals is None or any(interval.first == 0 for interval in intervals)


def trace_table(scheduler: Scheduler) -> str:
    """Each classed tensor's location, then a row for each remote one.

    A cell has P if the tensor is produced in that slot, L, G and S if it is loaded, gathered or
    stored for it, and A if it is live there.
    """
    # A budget may move any activation, so only those that it does move are of interest.
    rows = {
        tensor: intervals
        for tensor, intervals in scheduler.intervals.items()
        if tensor.is_persistent or tensor.location.storage != "auto" or len(intervals) > 1
    }
    lines = [
        f"{tensor.name}: {tensor.location} ({tensor.location.reason})"
        for tensor in scheduler.tensors
        if tensor.is_persistent or tensor in rows
    ]
    slots = scheduler.timeline.slots
    titles = [str(slot) for slot in slots]
    if Slot("main", None, 1) in slots:
        titles[1:3] = "main before loss", "main after loss"
    for tensor, intervals in rows.items():
        uses = scheduler.uses[tensor]
        marks = {
            "P": {uses.produced},
            "L": {interval.first for interval in intervals if interval.load is not None},
            "G": scheduler.gathers[tensor],
            "S": {interval.last for interval in intervals if interval.store},
        }
        is_resident = tensor.is_persistent and _is_resident(tensor, scheduler)
        live = range(len(slots)) if is_resident else set(uses.slots)
        cells = (
            f"[{title}] {''.join(k for k, where in marks.items() if index in where)}"
            f"{'A' if index in live else '_'}"
            for index, title in enumerate(titles)
        )
        lines.append(" | ".join([tensor.name, *cells]))
    return "\n".join(lines)
