"""How many bytes one rank holds at each op.

The runtime gives onnxruntime a segment at a time: the ops between two markers, transfers or
collectives. What a segment is fed stays until the segment ends; what it makes for itself goes at
its last use. Inputs, constants and whatever is on the device in upload are held throughout.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple

from xdsl.ir import SSAValue

from ...base.dims import symbols
from ...base.weights import Weight
from ...dialects.collective.ops import AllReduceOp, BroadcastOp, MeshOp, communicates
from ...dialects.memory import ops as memory
from ...dialects.memory.slots import Slot
from ...ir.core_ops import ConstantOp
from ...ir.graph import GraphOp, ReturnOp, walk
from ...ir.op import Op
from ...ir.traits import ShapeInType
from ...ir.types import stated_dims
from .sizes import Sizes

_HOLDING_NOTHING: Final = (memory.BufferOp, memory.StoreOp, memory.InitOp)
_TRANSFERS: Final = (memory.LoadOp, memory.StoreOp)
_IN_PLACE: Final = (AllReduceOp, BroadcastOp)
_SIZE_BYTES: Final = 8


class Span(NamedTuple):
    """`value`, or scratch space if None, is held from op `first` through op `last`."""

    value: SSAValue | None
    first: int
    last: int
    size: int


@dataclass(frozen=True)
class Footprint:
    ops: Sequence[Op]
    spans: list[Span]

    def held(self, wanted: Callable[[Span], bool] = lambda _: True) -> list[int]:
        """The bytes held while each op runs."""
        changes = [0] * (len(self.ops) + 1)
        for span in filter(wanted, self.spans):
            changes[span.first] += span.size
            changes[span.last + 1] -= span.size
        return list(itertools.accumulate(changes[:-1]))

    def peaks(
        self, slots: Mapping[Op, Slot], wanted: Callable[[Span], bool] = lambda _: True
    ) -> dict[Slot, int]:
        peaks: dict[Slot, int] = {}
        for op, size in zip(self.ops, self.held(wanted), strict=True):
            peaks[slots[op]] = max(peaks.get(slots[op], 0), size)
        return peaks


def exchanges(op: Op) -> bool:
    return communicates(op) and not isinstance(op, memory.KeepShardOp)


def measure(
    graph: GraphOp, slots: Mapping[Op, Slot], sizes: Sizes, without: Collection[SSAValue] = ()
) -> Footprint:
    """The footprint of `graph`, leaving out the values in `without`."""
    ops = graph.ops
    end, ends = len(ops) - 1, _segment_ends(ops, slots)
    last_read: dict[SSAValue, int] = {}
    for index, op in enumerate(ops):
        if not isinstance(op, memory.LoadOp):
            last_read.update(dict.fromkeys(op.reads(), index))
    spans = [Span(value, 0, end, sizes(value)) for value in graph.block.args]
    spans.append(Span(None, 0, end, size_vector_bytes(ops)))
    constants: set[Weight] = set()
    lasting: set[SSAValue] = set()
    for index, op in enumerate(ops):
        if op.regions or isinstance(op, MeshOp):
            spans += _scratch(op, index, ends, sizes)
        for value in op.results:
            if isinstance(op, _HOLDING_NOTHING) or value in without:
                continue
            first, last = index, last_read.get(value, index)
            if isinstance(op, ConstantOp):
                if op.weight in constants:
                    continue
                constants.add(op.weight)
                first, last = 0, end
            elif isinstance(op, memory.VariableOp) or slots[op].context == "upload":
                lasting.add(value)
                first, last = 0, end
            elif isinstance(op, memory.UpdateOp) and op.operands[0] in lasting:
                lasting.add(value)  # It takes the place of the old version after its segment.
                last = ends[index]
            elif last > ends[index] or isinstance(op, memory.UpdateOp):
                last = ends[last]
            spans.append(Span(value, first, last, sizes(value)))
    return Footprint(ops, spans)


def _segment_ends(ops: Sequence[Op], slots: Mapping[Op, Slot]) -> list[int]:
    """For each op, the index of the last op in its segment."""
    alone = [isinstance(op, (*_TRANSFERS, ReturnOp)) or exchanges(op) for op in ops]
    ends = list(range(len(ops)))
    for index in reversed(range(len(ops) - 1)):
        if not (alone[index] or alone[index + 1] or slots[ops[index]] != slots[ops[index + 1]]):
            ends[index] = ends[index + 1]
    return ends


def _scratch(op: Op, index: int, ends: Sequence[int], sizes: Sizes) -> Iterator[Span]:
    if exchanges(op) and not isinstance(op, _IN_PLACE):
        # Lowering moves the axis to the front and back, or cuts padding off.
        yield Span(None, max(index - 1, 0), index, sizes(op.operands[0]))
        yield Span(None, index, ends[index + 1], sizes(op.results[0]))
    elif isinstance(op, memory.KeepShardOp):
        yield Span(None, index, index, sizes(op.operands[0]))
    for region in op.regions:
        inner = [*region.block.args, *(v for each in walk(region.block) for v in each.results)]
        yield Span(None, index, index, sum(map(sizes, inner)))


def size_vector_bytes(ops: Sequence[Op]) -> int:
    """Room for the shapes that lowering stores, or computes once and keeps for later segments."""
    shapes = {stated_dims(value) for op in ops for value in op.results}
    computed = sum(2 * len(shape) for shape in shapes if any(map(symbols, shape)))
    implied = {stated_dims(op.results[0]) for op in ops if op.has_trait(ShapeInType)}
    written = sum(len(shape) for shape in implied if not any(map(symbols, shape)))
    return _SIZE_BYTES * (computed + written)


def bytes_moved(slots: Mapping[Op, Slot], sizes: Sizes, accumulation: int) -> int:
    """The bytes loaded and stored in one step, with all its micro-batches."""
    repeats = {"main": accumulation, "accumulate": 1}
    return sum(
        sizes(op.operands[0]) * repeats.get(slot.context, 0)
        for op, slot in slots.items()
        if isinstance(op, _TRANSFERS)
    )
