"""Takes the user's markers and annotations out of a graph, and prepares it for scheduling."""

from __future__ import annotations

from typing import Any, NamedTuple, cast

from xdsl.ir import SSAValue

from ...base.errors import MeshwrightError
from ...base.weights import Weight
from ...dialects.memory.ops import MarkerOp, PlaceOp, UpdateOp, VariableOp
from ...dialects.memory.slots import slot_of_ops
from ...ir.builder import Builder
from ...ir.core_ops import ConstantOp
from ...ir.edit import erase, insert_after, remove_dead, replace
from ...ir.graph import GraphOp, walk
from ...ir.names import name_of, set_name
from ...ir.op import Op
from ...ir.query import SMALL_CONSTANT_BYTES, producer
from ...rewrite.passes import Session
from .locations import Words
from .tensors import is_weight


class Request(NamedTuple):
    """Where the text puts an op."""

    context: str = "main"
    phase: int | None = None
    device: int | None = None
    after_loss: bool = False


class Annotations:
    """Takes the `memory.place` ops out of a graph, and keeps their attributes by value."""

    def __init__(self, graph: GraphOp, session: Session) -> None:
        self.places: dict[SSAValue, dict[str, Any]] = {}
        for op in graph.ops:
            if not isinstance(op, PlaceOp):
                continue
            if producer(op.x) is None:
                raise op.error("an input of the graph has no producing op to annotate")
            place = self.places[op.x] = self.places.get(op.x, {}) | op.attrs
            if op.where is not None and place.get("recompute"):
                session.warn(op, f'the location "{op.where}" is ignored: the value is recomputed')
                del place["location"]
            try:
                Words(place.get("location", ""))
            except MeshwrightError as error:
                raise op.error(error.message) from None
            replace(op, [op.x])

    def by_op(self, key: str) -> dict[Op, Any]:
        return {cast("Op", v.owner): place[key] for v, place in self.places.items() if key in place}

    def carry(self, old: SSAValue, new: SSAValue) -> None:
        if old in self.places:
            self.places[new] = self.places[old]

    def write_back(self) -> None:
        for value, place in self.places.items():
            if place and value.owner.parent is not None:
                insert_after(value, lambda b, x=value, place=place: b.op(PlaceOp.name, x, **place))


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
        if (op := producer(value)) and (is_weight(op) or isinstance(op, VariableOp | UpdateOp)):
            terminator.operands[index] = Builder.after(value).op("Identity", value)


def merge_weights(graph: GraphOp) -> None:
    first: dict[Weight, Op] = {}
    for op in graph.ops:
        if isinstance(op, ConstantOp) and (kept := first.setdefault(op.weight, op)) is not op:
            name = name_of(kept.results[0]) or name_of(op.results[0])
            replace(op, kept.results)
            set_name(kept.results[0], name)


def take_requests(graph: GraphOp, backward: set[Op]) -> dict[Op, Request]:
    request, requests = Request(), dict[Op, Request]()
    for op, slot in slot_of_ops(graph).items():
        if not isinstance(op, MarkerOp):
            requests[op] = request._replace(after_loss=True) if op in backward else request
        elif slot.phase == -1:
            raise op.error("phase -1 is for the preloads that stream-memory adds; start at 0")
        else:
            request = Request(slot.context, slot.phase, op.attr("device"))
            erase(op)
    return requests
