"""The `recompute` pass."""

from __future__ import annotations

from dataclasses import dataclass

from ...dialects.memory.ops import UpdateOp
from ...dialects.memory.slots import Slot
from ...ir.op import Op
from ...ir.traits import is_repeatable
from ..analysis.footprint import exchanges
from .assign_phases import AssignPhases
from .draft import Draft, StreamingStage
from .tensors import all_readers, readers
from .views import erase_unused, rebuild


@dataclass(frozen=True)
class Recompute(StreamingStage):
    """Repeats forward ops in the backward phases that read them, instead of keeping their results.

    automatic: also repeat each op whose results no later forward phase reads, and not only those
        that `memory.place` marks.
    """

    name = "recompute"

    automatic: bool = True

    def edit(self, draft: Draft) -> None:
        if not draft.timeline.slots:
            AssignPhases().edit(draft)
        marks = draft.annotations.by_op("recompute")
        slots, backward = draft.timeline.of, draft.backward
        if not (self.automatic or marks):
            return
        chosen: list[Op] = []
        for op, slot in slots.items():
            if op in backward or slot.context != "main" or not is_repeatable(op) or exchanges(op):
                continue
            later = (other for value in op.results for other in readers(value))
            is_local = all(o in slots and (o in backward or slots[o] == slot) for o in later)
            if marks.get(op, self.automatic and is_local):
                chosen.append(op)
        repeatable = set(chosen)
        copies: dict[Slot, dict[Op, Op]] = {}
        for op in draft.graph.ops:
            if op in backward and op in slots:
                slot = slots[op]
                made = rebuild(
                    op,
                    lambda source, slot=slot: source in repeatable and slots[source] != slot,
                    copies.setdefault(slot, {}),
                )
                slots.update(dict.fromkeys(made, slot))
                backward.update(made)
            if isinstance(op, UpdateOp):
                repeatable.difference_update(all_readers(op.target))
        erase_unused(chosen)
        draft.timeline.of = {op: slots[op] for op in draft.graph.ops if op in slots}
