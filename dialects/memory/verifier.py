"""Follows each variable and buffer through a graph, and rejects a read that misses a write.

That is a read of a buffer or of room that no load has filled, of an old version, or of a copy that
was gathered before the last update. It also rejects an update that is never stored, which the next
step would miss, and contexts or phases that are out of order.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.ir import SSAValue

from ...ir.graph import GraphOp
from ...ir.names import name_of
from ...ir.op import Op
from ...ir.verifier import ChecksGraph
from .ops import (
    MEMORY,
    BufferOp,
    DeclarationOp,
    GatherShardsOp,
    InitOp,
    LoadOp,
    MarkerOp,
    PhaseOp,
    PlaceOp,
    StoreOp,
    UpdateOp,
    VariableOp,
    stored_type,
    tensor_name,
)
from .slots import Slot, opened_by


@dataclass(eq=False)
class _Tensor:
    """A variable or a buffer, as of the op being checked."""

    declaration: Op
    handle: SSAValue
    """The newest version of the buffer."""
    version: int = 0
    stored: int | None = 0
    """The version in remote memory; None while the buffer is empty."""
    writer: Op | None = None
    loaded_in: str | None = None
    """The context of the first load."""
    early_reader: Op | None = None
    """An op that reads, on every step, a copy that was gathered only once."""

    @property
    def name(self) -> str:
        return tensor_name(self.declaration)

    @property
    def is_unsaved(self) -> bool:
        return isinstance(self.declaration, BufferOp) and self.stored != self.version


@dataclass(frozen=True)
class _Copy:
    tensor: _Tensor
    version: int
    gathered_in: str | None = None


class _Simulation:
    def __init__(self) -> None:
        self.slot = Slot()
        self.tensors: dict[SSAValue, _Tensor] = {}
        """By each version of the declared value."""
        self.copies: dict[SSAValue, _Copy] = {}
        self.unreadable: dict[SSAValue, str] = {}
        self.names: set[str] = set()

    def step(self, op: Op) -> None:
        match op:
            case DeclarationOp():
                self.declare(op)
            case InitOp():
                self.unreadable[op.y] = "is read before anything is loaded into it"
            case LoadOp():
                self.load(op)
            case StoreOp():
                self.store(op)
            case UpdateOp():
                self.update(op)
            case _:
                for value in op.reads():
                    self.read(op, value)
        if isinstance(op, GatherShardsOp) and (copy := self.copies.get(op.shard)):
            self.copies[op.y] = _Copy(copy.tensor, copy.version, self.slot.context)
        elif isinstance(op, PlaceOp) and op.x in self.copies:
            self.copies[op.y] = self.copies[op.x]

    def read(self, op: Op, value: SSAValue) -> None:
        if stored_type(value) is not None:
            raise op.error(f"{_show(value)} is in remote memory; memory.load it first")
        if value in self.unreadable:
            raise op.error(f"{_show(value)} {self.unreadable[value]}")
        if (copy := self.copies.get(value)) is None:
            return
        if copy.version != copy.tensor.version:
            fix = "gather it again" if copy.gathered_in else "read the result of the update"
            raise op.error(f"{_show(value)} is stale: {copy.tensor.name} was updated above; {fix}")
        if copy.gathered_in == "upload" and self.slot.context != "upload":
            copy.tensor.early_reader = op

    def declare(self, op: Op) -> None:
        [result] = op.results
        tensor = self.tensors[result] = _Tensor(op, result)
        if op.attr("role") == "activation":
            tensor.stored = None
        elif op.attr("name") is not None:
            if tensor.name in self.names:
                raise op.error(f'two tensors are named "{tensor.name}"; rename one')
            self.names.add(tensor.name)
        if isinstance(op, VariableOp):
            self.copies[result] = _Copy(tensor, 0)

    def buffer(self, op: Op) -> _Tensor:
        handle = op.operands[0]
        if handle not in self.tensors:
            raise op.error(f"{_show(handle)} must come from a memory.buffer or a memory.store")
        tensor = self.tensors[handle]
        if handle is not tensor.handle:
            raise op.error(
                f"{_show(handle)} is stale: {tensor.name} was stored above; "
                f"use {_show(tensor.handle)}"
            )
        return tensor

    def load(self, op: Op) -> None:
        tensor = self.buffer(op)
        if tensor.stored is None:
            raise op.error(f"nothing was stored in {tensor.name} above")
        if tensor.is_unsaved:
            raise op.error(f"the buffer is stale: {tensor.name} was updated above but not stored")
        if tensor.loaded_in == "upload":
            raise op.error(f"{tensor.name} was loaded in upload and stays loaded; read that copy")
        tensor.loaded_in = tensor.loaded_in or self.slot.context
        for room in op.operands[1:]:
            self.unreadable[room] = f"was overwritten by a load of {tensor.name}"
        self.copies[op.results[0]] = _Copy(tensor, tensor.version)

    def store(self, op: Op) -> None:
        tensor, value = self.buffer(op), op.operands[1]
        self.read(op, value)
        copy = self.copies.get(value)
        if copy is None or copy.tensor is not tensor or copy.gathered_in:
            if tensor.declaration.attr("role") != "activation":
                raise op.error(f"{_show(value)} is not a copy of {tensor.name}; memory.update one")
            if tensor.stored is not None:
                raise op.error(f"{tensor.name} already holds an activation; use another buffer")
        tensor.stored, tensor.handle = tensor.version, op.results[0]
        self.tensors[tensor.handle] = tensor

    def update(self, op: Op) -> None:
        for value in op.operands:
            self.read(op, value)
        copy = self.copies.get(op.operands[0])
        if copy is None or copy.gathered_in or copy.tensor.declaration.attr("role") == "activation":
            raise op.error(f"{_show(op.operands[0])} is not a variable or the loaded copy of one")
        copy.tensor.version += 1
        copy.tensor.writer = op
        self.copies[op.results[0]] = _Copy(copy.tensor, copy.tensor.version)

    def leave_context(self, last: bool) -> None:
        """Main and accumulate repeat, so what they load they must leave up to date."""
        for tensor in dict.fromkeys(self.tensors.values()):
            if tensor.writer is None:
                continue
            if tensor.is_unsaved and (last or tensor.loaded_in != "upload"):
                raise tensor.writer.error(
                    f"the new value of {tensor.name} is lost; "
                    f"memory.store it before the end of {self.slot.context}"
                )
            if tensor.early_reader is not None:
                raise tensor.early_reader.error(
                    f"{tensor.name} is gathered only in upload, so it is stale from the second step"
                )


def _show(value: SSAValue) -> str:
    name = name_of(value)
    return f"%{name}" if name else "an operand"


@ChecksGraph.on(*(cls.name for cls in MEMORY.operations))
def verify_memory(graph: GraphOp) -> None:
    ops, simulation = graph.ops, _Simulation()
    # Until there are transfers, phases are requests, and `stream-memory` sorts them.
    is_scheduled = any(isinstance(op, BufferOp) for op in ops)
    previous: Slot | None = None
    for op in ops:
        if not isinstance(op, MarkerOp):
            simulation.step(op)
            continue
        slot = opened_by(op)
        if previous is not None and (
            slot.order < previous.order if is_scheduled else slot.order[0] < previous.order[0]
        ):
            if slot.context != previous.context and isinstance(op, PhaseOp):
                raise op.error(f"only the main context has phases, not {previous.context}")
            raise op.error(f"{slot} cannot follow {previous}")
        if slot.context != simulation.slot.context:
            simulation.leave_context(last=False)
        previous = simulation.slot = slot
    simulation.leave_context(last=True)
