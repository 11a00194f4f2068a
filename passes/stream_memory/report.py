"""What a schedule holds and moves: as plain data, as a summary, and as the trace table."""

from __future__ import annotations

from typing import Any

from xdsl.ir import SSAValue

from ...base.amounts import format_bytes
from ...dialects.memory import Slot, slot_of_ops
from ...ir.query import producer
from ..analysis.footprint import bytes_moved, measure
from .scheduling import Scheduler
from .tensors import Tensor


def collect_facts(scheduler: Scheduler) -> dict[str, Any]:
    """Sizes are bytes on the rank that holds most. `timeline` has an entry for each slot."""
    graph, sizes, budget = scheduler.graph, scheduler.sizes, scheduler.settings.budget
    slots = slot_of_ops(graph)
    footprint = measure(graph, slots, sizes)
    stored = {
        op.results[0]
        for op in graph.ops
        if op.kind in ("Constant", "memory.variable", "memory.update")
        or (op.kind == "memory.load" and not _is_activation(op.operands[0]))
    }
    total = footprint.held()
    weights = footprint.held(lambda span: span.value in stored)
    timeline: dict[Slot, dict[str, Any]] = {}
    marked = False
    for op, held, held_weights in zip(graph.ops, total, weights, strict=True):
        marked = marked or op.name in ("memory.context", "memory.phase")
        if not marked:
            continue
        empty = {"slot": str(slots[op]), "held": 0, "weights": 0, "loaded": 0, "stored": 0}
        entry = timeline.setdefault(slots[op], empty)
        if held > entry["held"]:
            entry["held"], entry["weights"] = held, held_weights
        if op.name in ("memory.load", "memory.store"):
            entry["loaded" if op.name == "memory.load" else "stored"] += sizes(op.operands[0])
    persistent = [tensor for tensor in scheduler.tensors if tensor.is_persistent]
    weight_bytes = sum(sizes(tensor.value) for tensor in persistent)
    return {
        "budget": budget,
        "peak": max(total),
        "activations": max(all_held - part for all_held, part in zip(total, weights, strict=True)),
        "weights": weight_bytes,
        "resident": sum(sizes(t.value) for t in persistent if _is_resident(t, scheduler)),
        "moved": bytes_moved(slots, sizes, graph.accumulation),
        "lower_bound": None if budget is None else max(weight_bytes - budget, 0),
        "phases": sum(slot.context == "main" and slot.phase != -1 for slot in timeline),
        "shapes": dict(sizes.known),
        "cuts": dict(scheduler.cuts),
        "timeline": list(timeline.values()),
    }


def _is_activation(buffer: SSAValue) -> bool:
    while (op := producer(buffer, "memory.store")) is not None:
        buffer = op.operands[0]
    op = producer(buffer)
    return op is not None and op.attr("role") == "activation"


def _is_resident(tensor: Tensor, scheduler: Scheduler) -> bool:
    stays = scheduler.stays.get(tensor)
    return stays is None or any(stay.first == 0 for stay in stays)


def summary(facts: dict[str, Any], defaulted: bool) -> str:
    show, phases = format_bytes, facts["phases"]
    budget = "" if facts["budget"] is None else f" of {show(facts['budget'])}"
    bound = "" if facts["budget"] is None else f" (lower bound {show(facts['lower_bound'])})"
    lines = [
        f"stream-memory: {phases} phase{'s' * (phases != 1)}, peak {show(facts['peak'])}{budget}",
        f"  weights: {show(facts['weights'])}, of which {show(facts['resident'])} stay resident",
        f"  moved per step: {show(facts['moved'])}{bound}",
        f"  activations: {show(facts['activations'])}",
    ]
    if facts["shapes"]:
        shapes = ",".join(f"{name}:{size}" for name, size in facts["shapes"].items())
        lines[-1] += f" at shapes={shapes}" + " (assumed; give your largest)" * defaulted
    if cuts := list(facts["cuts"].items()):
        listed = [f"{name} into {count}" for name, count in cuts[:3]]
        more = f" and {len(cuts) - 3} more" if len(cuts) > 3 else ""
        lines.append(f"  cut into pieces: {', '.join(listed)}{more}")
    return "\n".join(lines)


def trace_table(scheduler: Scheduler) -> str:
    """Each classed tensor's location, then a row for each remote one.

    A cell has P if the tensor is produced in that slot, L, G and S if it is loaded, gathered or
    stored for it, and A if it is live there.
    """
    # A budget may move any activation, so only those that it does move are of interest.
    rows = {
        tensor: stays
        for tensor, stays in scheduler.stays.items()
        if tensor.is_persistent or tensor.location.storage != "auto" or len(stays) > 1
    }
    lines = [
        f"{tensor.name}: {tensor.location} ({tensor.reason})"
        for tensor in scheduler.tensors
        if tensor.is_persistent or tensor in rows
    ]
    slots = scheduler.timeline.slots
    titles = [str(slot) for slot in slots]
    if Slot("main", None, 1) in slots:
        titles[1:3] = "main before loss", "main after loss"
    for tensor, stays in rows.items():
        uses = scheduler.uses[tensor]
        marks = {
            "P": {uses.produced},
            "L": {stay.first for stay in stays if stay.load is not None},
            "G": scheduler.gathers[tensor],
            "S": {stay.last for stay in stays if stay.store},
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
