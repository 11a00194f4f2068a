"""What the stages of `stream-memory` work on, and how it is read from and written to a graph."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Final, NamedTuple, TypeAlias, cast

from xdsl.ir import SSAValue

from ...base.amounts import parse_bytes
from ...base.dims import as_symbol
from ...base.errors import MeshwrightError
from ...base.weights import Weight
from ...dialects.memory.ops import BufferOp, LossOp, MarkerOp, PlaceOp, UpdateOp, VariableOp
from ...dialects.memory.slots import slot_of_ops
from ...dialects.quant.ops import DequantizeGroupsOp, DequantizeOp
from ...ir.builder import Builder
from ...ir.core_ops import ConstantOp
from ...ir.edit import erase, insert_after, remove_dead, replace
from ...ir.graph import MAX_RANKS, GraphOp, input_symbols, nested_ops
from ...ir.names import name_of, set_name
from ...ir.op import Op
from ...ir.query import SMALL_CONSTANT_BYTES, producer, users
from ...ir.types import dtype_of, stated_dims, type_of
from ...rewrite.passes import Pass, Session
from ..analysis.sizes import Sizes
from .tensors import Placement, Tensor, Words, is_weight, persistent_tensors
from .timeline import Timeline

DEFAULT_LENGTH: Final = 128
RESUME_POINT: Final = "streaming"
"""The attribute that marks a graph as the dump of a stage."""

Bytes: TypeAlias = Annotated[int, parse_bytes, "a size in bytes"]
PhaseCount: TypeAlias = Annotated[int, range((1 << 16) + 1)]
RankCount: TypeAlias = Annotated[int, range(1, MAX_RANKS + 1)]


class Draft:
    """A graph whose annotations, and later its markers, are held beside it, out of the way."""

    def __init__(
        self, graph: GraphOp, placement: Placement, sizes: Sizes, session: Session
    ) -> None:
        self.graph, self.placement, self.sizes, self.session = graph, placement, sizes, session
        self.annotations = Annotations(graph, session)
        self.tensors: list[Tensor] = self.locate(persistent_tensors(graph))
        """Every tensor that has a class, remote or not."""
        self.cuts: dict[str, int] = {}
        """The number of pieces of each op that was cut."""
        self.timeline = Timeline([], {})
        self.loss: SSAValue | None = None
        self.backward: set[Op] = set()
        """The ops that stood below the loss, once its marker is taken out."""

    def locate(self, tensors: list[Tensor]) -> list[Tensor]:
        annotated, replicas = self.annotations.places, self.graph.axes.get(self.placement.over, 1)
        for tensor in tensors:
            elements = self.sizes.dim(type_of(tensor.value).size)
            words = annotated.get(tensor.value, {}).get("location")
            tensor.location = self.placement.resolve(tensor, elements, words)
            if tensor.location.sharded and (obstacle := _obstacle_to_sharding(tensor, replicas)):
                message = f"weights and state stay whole where {obstacle}"
                if all(each.message != message for each in self.session.diagnostics[-8:]):
                    self.session.warn(None, message)
                tensor.location = tensor.location.unsharded(f"not sharded, as {obstacle}")
        return tensors

    def take_loss(self) -> None:
        for op in self.graph.ops:
            if isinstance(op, LossOp):
                self.loss = op.loss
                erase(op)
            elif self.loss is not None:
                self.backward.add(op)

    def write_back(self) -> None:
        """Put the markers and annotations into the graph again."""
        if self.timeline.slots:
            self.timeline.mark(self.graph)
        first = next(
            (op for op in self.graph.ops if op in self.backward and op in self.timeline.of), None
        )
        if first is not None and self.loss is not None and self.loss.owner.parent is not None:
            Builder(first).create(LossOp.name, [self.loss], results=[])
        self.annotations.write_back()


def _obstacle_to_sharding(tensor: Tensor, replicas: int) -> str | None:
    if not tensor.is_persistent or tensor.differs_by_replica:
        raise tensor.op.error(f"{tensor.name} differs between replicas, so it cannot be sharded")
    if replicas == 1:
        return "there is one replica"
    is_dequantized = any(
        isinstance(user, DequantizeOp | DequantizeGroupsOp) for user in users(tensor.value)
    )
    is_quantized = isinstance(tensor.op, ConstantOp) and is_dequantized
    if tensor.op.attr("sharded") is None and (is_quantized or dtype_of(tensor.value).bits < 8):
        return "targets need quantized weights as constants"
    return None


@dataclass(frozen=True)
class StreamingStage(Pass):
    """`stream-memory` hands one draft from stage to stage. Alone, a stage makes its own."""

    runs_last = True

    def placement(self, graph: GraphOp, session: Session) -> Placement:
        return Placement("auto", {})

    def edit(self, draft: Draft) -> None:
        raise NotImplementedError

    def run(self, graph: GraphOp, session: Session) -> None:
        check_unscheduled(graph)
        graph.set_attr(RESUME_POINT, None)
        prepare(graph)
        sizes = default_sizes(graph, session.sizes, DEFAULT_LENGTH)
        draft = Draft(graph, self.placement(graph, session), sizes, session)
        draft.placement.check_overrides(self.name)
        self.edit(draft)
        draft.write_back()


def check_unscheduled(graph: GraphOp) -> None:
    if any(isinstance(op, BufferOp) for op in graph.ops):
        raise graph.error("it has a memory schedule already; start from the model without one")


def default_sizes(graph: GraphOp, given: Mapping[str, int], length: int) -> Sizes:
    """A batch of 1, and `length` for every other size that is not given."""
    shapes = map(stated_dims, graph.block.args)
    batches = {as_symbol(shape[0]) for shape in shapes if len(shape) > 1}
    return Sizes({n: given.get(n, 1 if n in batches else length) for n in input_symbols(graph)})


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
        for inner in nested_ops(op):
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
