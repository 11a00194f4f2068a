"""Slots: the stretches of a graph between its context and phase markers."""

from __future__ import annotations

from typing import Final, NamedTuple

from ...base.plan import CONTEXTS
from ...ir.graph import GraphOp
from ...ir.op import Op

MARKERS: Final = ("memory.context", "memory.phase")


class Slot(NamedTuple):
    """A phase of the main context, or a part of any context."""

    context: str = "main"
    phase: int | None = None
    part: int = 0

    @property
    def order(self) -> tuple[int, int]:
        return CONTEXTS.index(self.context), self.part if self.phase is None else self.phase

    def __str__(self) -> str:
        if self.phase is not None:
            return f"{self.context} {self.phase}"
        return f"{self.context}.{self.part}" if self.part else self.context


def opened_by(marker: Op) -> Slot:
    if marker.kind == "memory.phase":
        return Slot("main", marker.attr("index"))
    return Slot(marker.attr("name"), None, marker.attr("part"))


def slot_of_ops(graph: GraphOp) -> dict[Op, Slot]:
    """The slot that each op is written in. Ops above the first marker are in main."""
    slot, slots = Slot(), dict[Op, Slot]()
    for op in graph.ops:
        if op.kind in MARKERS:
            slot = opened_by(op)
        slots[op] = slot
    return slots
