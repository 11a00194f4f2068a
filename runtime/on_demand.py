"""A schedule for a model that has none, so that a source too large for memory can be run."""

from __future__ import annotations

from dataclasses import replace
from typing import Final

import onnx

from ..base.plan import MemorySection, ScheduleEntry
from .model import read_model, reads
from .plan import Plan

_STAGE_BYTES: Final = 64 << 20
_SMALL_STAGES: Final = 4
"""Weights that fill no more stages than this may as well be held all at once."""
_FEW_CONVERSIONS: Final = 16


def _external_bytes(tensor: onnx.TensorProto) -> int:
    lengths = (entry.value for entry in tensor.external_data if entry.key == "length")
    return next((int(length) for length in lengths if length.isdecimal()), 0)


def with_schedule(plan: Plan, stage_bytes: int = _STAGE_BYTES) -> Plan:
    """`plan`, with each external weight loaded just before its readers and dropped after them.

    It is left as it is if it is small, or if it converts its weights long before it uses them:
    onnxruntime's own order then holds less than the order written.
    """
    if len(plan.ranks) != 1 or plan.memory is not None:
        return plan
    graph = read_model(plan.ranks[0]).graph
    inputs = {value.name for value in graph.input}
    stored = {t.name: _external_bytes(t) for t in graph.initializer if t.name not in inputs}
    entries = [ScheduleEntry("main")]
    converted: dict[str, int] = {}
    loaded, small = 0, _SMALL_STAGES * stage_bytes
    for node in graph.node:
        names = reads(node)
        weights = [n for n in dict.fromkeys(names) if stored.get(n) and n not in entries[-1].load]
        size = sum(stored[name] for name in weights)
        if loaded and size and loaded + size > stage_bytes:
            entries.append(ScheduleEntry("main"))
            weights, loaded = [name for name in dict.fromkeys(names) if stored.get(name)], 0
        entries[-1].load += weights
        entries[-1].until = next(filter(None, node.output), entries[-1].until)
        loaded += size
        for name in names:
            converted.pop(name, None)
        if size and node.output and all(name in stored for name in names):
            converted[node.output[0]] = size
            if len(converted) > _FEW_CONVERSIONS and sum(converted.values()) > small:
                return plan
    if sum(stored.values()) <= small or any(value.name in stored for value in graph.output):
        return plan
    return replace(plan, memory=MemorySection(schedule=entries))
