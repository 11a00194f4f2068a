"""Takes the user's markers and annotations out of a graph, and prepares it for scheduling."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from xdsl.ir import SSAValue

from ...base.errors import MeshwrightError
from ...base.weights import Weight
from ...dialects.memory.slots import MARKERS, opened_by
from ...ir.builder import Builder
from ...ir.core_ops import ConstantOp
from ...ir.edit import erase, remove_dead, replace
from ...ir.graph import GraphOp, walk
from ...ir.names import name_of, set_name
from ...ir.op import Op
from ...ir.query import SMALL_CONSTANT_BYTES, producer
from ...rewrite.passes import Session
from .locations import Setting
from .tensors import is_weight


class Request(NamedTuple):
    """Where the text puts an op."""

    context: str = "main"
    phase: int | None = None
    device: int | None = None
    after_loss: bool = False


@dataclass
class Annotations:
    """What `memory.place` ops say."""

    locations: dict[SSAValue, str] = field(default_factory=dict[SSAValue, str])
    recompute: dict[Op, bool] = field(default_factory=dict[Op, bool])
    priorities: dict[Op, float] = field(default_factory=dict[Op, float])


def prepare(graph: GraphOp) -> None:
    """Leave one top-level op for each weight, and an op of its own for each output."""
    for op in graph.ops:
        for inner in (inner for region in op.regions for inner in walk(region.block)):
            if isinstance(inner, ConstantOp) and inner.weight.nbytes > SMALL_CONSTANT_BYTES:
                inner.detach()
                graph.block.insert_op_before(inner, op)
    remove_dead(graph)
    merge_weights(graph)
    terminator = graph.terminator
    for index, value in enumerate(terminator.operands):
        op = producer(value)
        if op is not None and (is_weight(op) or op.name in ("memory.variable", "memory.update")):
            terminator.operands[index] = Builder.after(value).op("Identity", value)


def merge_weights(graph: GraphOp) -> None:
    first: dict[Weight, Op] = {}
    for op in graph.ops:
        if isinstance(op, ConstantOp) and (kept := first.setdefault(op.weight, op)) is not op:
            name = name_of(kept.results[0]) or name_of(op.results[0])
            replace(op, kept.results)
            set_name(kept.results[0], name)


def take_annotations(graph: GraphOp, session: Session) -> Annotations:
    found = Annotations()
    for op in graph.ops:
        if op.name != "memory.place":
            continue
        value, location = op.operands[0], op.attr("location")
        if (source := producer(value)) is None:
            raise op.error("an input of the graph has no producing op to annotate")
        if op.attr("recompute") is not None:
            found.recompute[source] = bool(op.attr("recompute"))
        if op.attr("priority") is not None:
            found.priorities[source] = op.attr("priority")
        if location is not None and found.recompute.get(source):
            session.warn(op, f'the location "{location}" is ignored: the value is recomputed')
        elif location is not None:
            try:
                Setting().updated([location])
            except MeshwrightError as error:
                raise op.error(error.message) from None
            found.locations[value] = location
        replace(op, [value])
    return found


def take_requests(graph: GraphOp) -> dict[Op, Request]:
    request, found = Request(), dict[Op, Request]()
    for op in graph.ops:
        if op.kind in MARKERS:
            slot = opened_by(op)
            if slot.phase == -1:
                raise op.error("phase -1 is for the preloads that stream-memory adds; start at 0")
            request = Request(slot.context, slot.phase, op.attr("device"), request.after_loss)
        elif op.name == "memory.loss":
            request = request._replace(after_loss=True)
        else:
            found[op] = request
            continue
        erase(op)
    return found
