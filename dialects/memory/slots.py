"""Slots: the stretches of a graph between its context and phase markers."""

from __future__ import annotations

from typing import NamedTuple

from ...base.plan import CONTEXTS
from ...ir.graph import GraphOp
from ...ir.op import Op
from .ops import MarkerOp, PhaseOp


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


def opened_by(marker: MarkerOp) -> Slot:
    if isinstance(marker, PhaseOp):
        return Slot("main", marker.index)
    return Slot(marker.attr("name"), None, marker.attr("part"))


def slot_of_ops(graph: GraphOp) -> dict[Op, Slot]:
    """The slot that each op is written in. Ops above the first marker are in main."""
    slot, slots = Slot(), dict[Op, Slot]()
    for op in graph.ops:
        if isinstance(op, MarkerOp):
            slot = opened_by(op)
        slots[op] = slot
    return slots
