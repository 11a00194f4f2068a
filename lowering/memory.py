"""The `lower-memory` pass."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Final

from xdsl.ir import SSAValue

from ..base.amounts import format_bytes
from ..base.weights import Weight
from ..base.weights.views import Fill
from ..dialects.collective.ops import MeshOp
from ..dialects.memory import ops as memory
from ..dialects.memory.ops import is_memory_op, stored_type, tensor_name
from ..dialects.memory.slots import Slot, slot_of_ops
from ..ir.builder import Builder
from ..ir.edit import replace
from ..ir.graph import GraphOp, ReturnOp
from ..ir.names import Namer, name_of, set_name
from ..ir.op import Op
from ..ir.query import known_shape, producer
from ..ir.types import TensorType, type_of, value_type
from ..ir.types import tensor as tensor_type
from ..passes.analysis.footprint import measure
from ..passes.analysis.sizes import Sizes
from ..rewrite.passes import Pass, Session
from .targets import TargetOption

_KEEP_TENSOR: Final = (memory.LoadOp, memory.StoreOp, memory.UpdateOp, memory.PlaceOp)


@dataclass(eq=False)
class _Declared:
    """A variable or a buffer."""

    op: memory.DeclarationOp
    kind: TensorType
    is_written: bool = False
    versions: list[SSAValue] = field(default_factory=list[SSAValue])
    """What stands for it in the lowered graph, oldest first. A constant has none."""

    @property
    def initial(self) -> Weight:
        shape = tuple(dim for dim in self.kind.shape or () if isinstance(dim, int))
        return self.op.value or Fill(self.kind.dtype, shape, 0)


@dataclass(frozen=True)
class LowerMemory(Pass):
    """Lowers the memory dialect to an ordinary graph, with events where the schedule acts.

    Buffers become constants again. A variable that is updated becomes an input, whose default is
    its initial value, and an output. The plan's schedule is read from the `memory.event` ops.

    target: `tensorrt` refuses updates, since an engine keeps no training state.
    """

    name = "lower-memory"
    lowers = True

    target: TargetOption = "onnx"

    def run(self, graph: GraphOp, session: Session) -> None:
        for op in graph.ops:
            if isinstance(op, memory.UpdateOp) and self.target == "tensorrt":
                raise op.error("TensorRT engines keep no training state; use --target onnx")
        if not any(isinstance(op, memory.EventOp) for op in graph.ops):
            _Lowering(graph).run()


class _Lowering:
    def __init__(self, graph: GraphOp) -> None:
        self.graph, self.slots = graph, slot_of_ops(graph)
        self.stored: dict[SSAValue, _Declared] = {}
        """By the result of each declaration, transfer and update."""
        for op in graph.ops:
            if isinstance(op, memory.DeclarationOp):
                [value] = op.results
                self.stored[value] = _Declared(op, stored_type(value) or type_of(value))
            elif isinstance(op, _KEEP_TENSOR) and (tensor := self.stored.get(op.operands[0])):
                self.stored[op.results[0]] = tensor
                tensor.is_written |= isinstance(op, memory.UpdateOp)
        names = (name_of(value) or "" for value in graph.block.args)
        self.names = Namer([*names, *graph.terminator.names])
        self.events = 0
        self.loads: dict[SSAValue, tuple[Op, list[int]]] = {}
        """For each loaded constant, its event and the events after which it is read."""

    def run(self) -> None:
        graph = self.graph
        has_schedule = graph.memory is not None or any(
            tensor.is_written or isinstance(tensor.op, memory.BufferOp)
            for tensor in self.stored.values()
        )
        peaks = self._peaks() if graph.memory is not None else {}
        self._separate_outputs()
        old = [op for op in graph.ops if is_memory_op(op)]
        lowered: dict[SSAValue, SSAValue] = {}
        for op in graph.ops:
            for value in op.reads():
                if value in self.loads:
                    self.loads[value][1].append(self.events)
            if isinstance(op, memory.MarkerOp) and has_schedule:
                slot = self.slots[op]
                self._event(
                    op, "enter", context=slot.context, phase=slot.phase, activations=peaks.get(slot)
                )
            elif is_memory_op(op):
                operands = [lowered.get(value, value) for value in op.operands]
                if (new := self._lower(op, operands)) is not None:
                    lowered[op.results[0]] = new
            elif isinstance(op, MeshOp) and op.ranks == 1 and op.operands[0] in self.stored:
                # It would vanish, and its readers would see later versions of the variable.
                op.operands[0] = Builder(op).op("Identity", op.operands[0])
        for event, readers in self.loads.values():
            event.set_attr("readers", sorted(set(readers)))
        for op in reversed(old):
            replace(op, [lowered.get(value) for value in op.results])
        self._return_state()
        if has_schedule:
            graph.set_attr("memory", graph.attr("memory", {}))

    def _peaks(self) -> dict[Slot, int]:
        """The most that each slot holds beside loaded copies.

        The budget is checked again, because passes or edits may have followed `stream-memory`.
        """
        facts = self.graph.attr("memory")
        try:
            sizes, budget = Sizes(facts.get("shapes", {})), int(facts.get("budget", -1))
            footprint = measure(self.graph, self.slots, sizes)
        except (AttributeError, TypeError, ValueError):
            raise self.graph.error("memory must be as stream-memory wrote it") from None
        if 0 <= budget < (peak := max(footprint.held())):
            raise self.graph.error(
                f"its schedule now holds {format_bytes(peak)}, over the budget of "
                f"{format_bytes(budget)}; make stream-memory the last change"
            )
        return footprint.peaks(self.slots, lambda span: not producer(span.value, "memory.load"))

    def _separate_outputs(self) -> None:
        """The writer would copy these at the very end, when they may be on the device no more."""
        terminator, seen = self.graph.terminator, set[SSAValue]()
        for index, value in enumerate(terminator.operands):
            if value in self.stored or (value in seen and isinstance(value.owner, Op)):
                terminator.operands[index] = Builder.after(value).op("Identity", value)
            seen.add(value)

    def _event(self, op: Op, action: str, *operands: SSAValue, **attributes: Any) -> Op:
        self.events += 1
        return Builder(op).create("memory.event", operands, {"action": action, **attributes}, [])

    def _lower(self, op: Op, operands: list[SSAValue]) -> SSAValue | None:
        """What stands for the op's result, if it has one that others read."""
        match op:
            case memory.DeclarationOp():
                return self._declare(op)
            case memory.LoadOp():
                return self._load(op)
            case memory.StoreOp():
                tensor = self.stored[op.operands[0]]
                if tensor.op.role == "activation":
                    tensor.versions = [operands[1]]
                if tensor.versions:
                    self._event(op, "store", tensor.versions[0])
            case memory.UpdateOp():
                tensor = self.stored[op.operands[0]]
                tensor.versions.append(Builder(op).op("Identity", operands[1]))
                set_name(tensor.versions[-1], f"{name_of(tensor.versions[0])}.updated")
                return tensor.versions[-1]
            case memory.CopyOp():
                return Builder(op).op("Identity", operands[0])
            case memory.PlaceOp():
                return operands[0]
            case memory.ReshardOp():
                return _reshard(op, operands[0])
            case _:
                pass
        return None

    def _declare(self, op: Op) -> SSAValue | None:
        tensor, block = self.stored[op.results[0]], self.graph.block
        is_variable = isinstance(op, memory.VariableOp)
        name = tensor_name(op)
        if not tensor.is_written:
            return Builder(op).constant(tensor.initial, name=name) if is_variable else None
        argument = block.insert_arg(tensor.kind, len(block.args))
        set_name(argument, self.names.fresh(name))
        tensor.versions.append(argument)
        return argument if is_variable else None

    def _load(self, op: Op) -> SSAValue:
        tensor = self.stored[op.operands[0]]
        if tensor.versions:
            self._event(op, "load", tensor.versions[0])
            return tensor.versions[-1]
        name = tensor_name(tensor.op)
        self.loads[op.results[0]] = self._event(op, "load", name=name, value=tensor.initial), []
        return Builder(op).constant(tensor.initial, name=name)

    def _return_state(self) -> None:
        old = self.graph.terminator
        values, names, types = list(old.operands), list(old.names), list(old.types)
        for tensor in dict.fromkeys(self.stored.values()):
            if not tensor.is_written:
                continue
            facts = {key: tensor.op.attr(key) for key in ("role", "over", "shared", "sharded")}
            facts["shape"] = tensor.op.attr("shape", tensor.kind.shape)
            facts["resident"] = isinstance(tensor.op, memory.VariableOp)
            facts = {key: value for key, value in facts.items() if value is not None}
            self._event(old, "variable", *tensor.versions, value=tensor.initial, facts=facts)
            values.append(tensor.versions[-1])
            names.append(self.names.fresh(f"{name_of(tensor.versions[0])}.next"))
            types.append(value_type(tensor.versions[-1]))
        Builder(old).insert(ReturnOp.of(values, names, types))
        replace(old, [])


def _reshard(op: MeshOp, x: SSAValue) -> SSAValue:
    builder, is_gather = Builder(op), isinstance(op, memory.GatherShardsOp)
    whole, shard = (op.results[0], x) if is_gather else (x, op.results[0])
    count, size = type_of(whole).size, type_of(shard).size
    assert count is not None and size is not None
    group = {"over": op.over, "group": op.group, "axis": 0}
    if is_gather:
        joined = builder.op("collective.all_gather", x, **group)
        return builder.reshape(builder.slice(joined, 0, 0, count), known_shape(whole))
    flat, padded = builder.reshape(x, [count]), size * op.ranks
    if padded != count:
        kind = tensor_type(type_of(x).dtype, [padded])
        [flat] = builder.create("Pad", [flat, [0, padded - count]], results=[kind]).results
    return builder.op("collective.slice", flat, **group)
