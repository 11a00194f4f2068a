"""The slots of a graph in order, and the slot in which each op runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ...dialects.memory.ops import ContextOp, CopyOp, MarkerOp, PhaseOp, VariableOp
from ...dialects.memory.slots import Slot, slot_of_ops
from ...ir.core_ops import ConstantOp
from ...ir.edit import erase
from ...ir.graph import GraphOp, ReturnOp
from ...ir.op import Op
from .order import arrange


@dataclass
class Timeline:
    """Constants and variables are in no slot."""

    slots: list[Slot]
    of: dict[Op, Slot]
    devices: dict[Slot, int] = field(default_factory=dict[Slot, int])
    stages: int = 1

    @staticmethod
    def take(graph: GraphOp, stages: int) -> Timeline:
        """Undo `mark`."""
        timeline = Timeline([], {}, stages=stages)
        for op, slot in slot_of_ops(graph).items():
            if isinstance(op, MarkerOp):
                timeline.slots.append(slot)
                if isinstance(op, PhaseOp) and op.device is not None:
                    timeline.devices[slot] = op.device
                erase(op)
            elif is_placed(op):
                timeline.of[op] = slot
        return timeline

    @cached_property
    def index(self) -> dict[Slot, int]:
        return {slot: index for index, slot in enumerate(self.slots)}

    def device(self, slot: Slot) -> int:
        return self.devices.get(slot, (slot.phase or 0) % self.stages)

    def crosses_stages(self, op: Op) -> bool:
        return isinstance(op, CopyOp) and (op.device - self.device(self.of[op])) % self.stages != 0

    def sort(self, graph: GraphOp) -> None:
        placed = sorted(self.of, key=lambda op: self.of[op].order)
        arrange(graph, [*(op for op in graph.ops if op not in self.of), *placed])

    def mark(self, graph: GraphOp, order: Callable[[list[Op]], Sequence[Op]] | None = None) -> None:
        """Group the ops by slot, each below its marker.

        With an `order` for each slot's ops the schedule is final, and empty slots are left out.
        """
        members: dict[Slot, list[Op]] = {slot: [] for slot in (() if order else self.slots)}
        ordered: list[Op] = []
        for op in graph.ops:
            (members.setdefault(self.of[op], []) if op in self.of else ordered).append(op)
        for slot in sorted(members, key=lambda slot: slot.order):
            ordered += [self._marker(slot), *(order or list)(members[slot])]
        arrange(graph, ordered)

    def _marker(self, slot: Slot) -> Op:
        if slot.phase is None:
            return ContextOp.make([], [], {"name": slot.context, "part": slot.part or None})
        device = self.device(slot) if self.stages > 1 or self.devices else None
        return PhaseOp.make([], [], {"index": slot.phase, "device": device})

    def for_every_op(self, graph: GraphOp) -> dict[Op, Slot]:
        """With each op that has no slot in that of the op above it."""
        slot = Slot("upload")
        return {op: (slot := self.of.get(op, slot)) for op in graph.ops}


def is_placed(op: Op) -> bool:
    return not isinstance(op, ConstantOp | ReturnOp | VariableOp)
