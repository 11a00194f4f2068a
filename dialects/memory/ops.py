"""The ops of the memory dialect."""

from __future__ import annotations

from typing import Final

from xdsl.ir import Dialect, SSAValue
from xdsl.irdl import operand_def, opt_operand_def, result_def, traits_def, var_operand_def

from ...base.dims import ceil_div, differ
from ...base.errors import MeshwrightError
from ...base.groups import Groups
from ...base.plan import CONTEXTS
from ...ir.definition import DialectOp, op_definition, optional, required
from ...ir.graph import GraphOp, graph_of
from ...ir.inference import HasResultTypes
from ...ir.names import name_of
from ...ir.op import Op
from ...ir.signature import ANY, DIMS, FLOAT, INT, INTS, STRING, TENSOR
from ...ir.traits import Ordered
from ...ir.types import (
    ContainerType,
    TensorType,
    ValueType,
    container,
    stated_dims,
    tensor,
    type_of,
    value_type,
)
from ..collective.ops import MeshOp

ROLES: Final = ("weight", "optimizer", "accumulator", "dual", "activation")
"""The classes of tensors. A `dual` tensor is both optimizer state and an accumulator."""


def remote(kind: TensorType) -> ContainerType:
    return container("remote", kind)


def stored_type(value: SSAValue) -> TensorType | None:
    """What a remote buffer holds; None for any other value."""
    kind = value_type(value)
    if isinstance(kind, ContainerType) and kind.data.kind == "remote":
        [element] = kind.data.elements
        return element if isinstance(element, TensorType) else None
    return None


def is_memory_op(op: Op) -> bool:
    return isinstance(op, OrderedOp | ReshardOp)


def tensor_name(declaration: Op) -> str:
    """What a variable or buffer is called in plans and messages."""
    return declaration.attr("name") or name_of(declaration.results[0]) or declaration.attr("role")


_AS_FIRST_OPERAND: Final = HasResultTypes(lambda op: [value_type(op.operands[0])])


class OrderedOp(DialectOp):
    """An op whose place in the graph is part of its meaning."""

    traits = traits_def(Ordered())

    def check(self) -> None:
        if not isinstance(self.parent_op(), GraphOp):
            raise self.error("cannot be inside a region; move it to the graph's top level")

    def expect(self, value: SSAValue, kind: TensorType | None) -> None:
        if kind is None:
            raise self.error("its first operand must be a remote buffer")
        if (type_of(value).dtype, type_of(value).shape) != (kind.dtype, kind.shape):
            raise self.error(f"expected {kind}, but %{name_of(value) or '?'} is {value.type}")


class DeclarationOp(OrderedOp):
    """A variable or a buffer."""

    given_name = optional(STRING, name="name")
    role = optional(STRING, "weight")
    value = optional(TENSOR)
    over = optional(STRING, "dp")
    shared = optional(STRING, "all")
    sharded = optional(STRING)
    shape = optional(DIMS)

    def check_tensor(self, kind: TensorType, roles: tuple[str, ...]) -> None:
        value = self.value
        if self.role not in roles:
            raise self.error(f"role must be one of {', '.join(roles)}")
        if self.role == "activation":
            if value is not None:
                raise self.error("an activation has no initial value")
            return
        if kind.size is None or (value is None and not isinstance(kind.size, int)):
            raise self.error(f"a variable needs a static shape, not {kind}")
        if value is not None and (value.dtype, value.shape) != (kind.dtype, kind.shape):
            raise self.error(f"the value is {tensor(value.dtype, value.shape)}, not {kind}")
        if (self.sharded is None) != (self.shape is None):
            raise self.error("a shard needs both `sharded`, its grouping, and the whole `shape`")
        graph = graph_of(self)
        replicas = graph.axes.get(self.over, 1) if graph else 1
        try:
            for grouping in (self.shared, self.attr("sharded", "all")):
                Groups.parse(grouping, replicas)
        except MeshwrightError as error:
            raise self.error(error.message) from None


@op_definition
class VariableOp(DeclarationOp):
    """A tensor on the device that lasts from one step to the next.

        %w = memory.variable {role = "weight", value = random(f32, [8, 16], 1)} : f32[8, 16]

    `role` is weight, optimizer, accumulator or dual. Without a `value` it starts as zeros. `name`
    defaults to the result's. `shared` groups the replicas on the mesh axis `over` that hold equal
    values. A shard also has `sharded`, its grouping, and the whole tensor's `shape`.
    """

    name = "memory.variable"
    y = result_def()

    def check(self) -> None:
        super().check()
        self.check_tensor(type_of(self.y), ROLES[:-1])


@op_definition
class UpdateOp(OrderedOp):
    """Overwrites a variable, or the loaded copy of one, and gives its new version.

        %w1 = memory.update %w, %new : f32[8, 16]

    Reading `%w`, or a copy gathered from it, further down is an error.
    """

    name = "memory.update"
    target = operand_def()
    value = operand_def()
    y = result_def()
    traits = traits_def(_AS_FIRST_OPERAND)

    def check(self) -> None:
        super().check()
        self.expect(self.value, type_of(self.target))


@op_definition
class BufferOp(DeclarationOp):
    """Room for a tensor in remote memory. Only loads and stores can use it.

        %b = memory.buffer {name = "w", value = random(f32, [8, 16], 1)} : remote<f32[8, 16]>

    Its attributes are those of a variable. With the role `activation` it starts empty.
    """

    name = "memory.buffer"
    buffer = result_def()

    def check(self) -> None:
        super().check()
        if (kind := stored_type(self.buffer)) is None:
            raise self.error("its type must be remote<...>, such as remote<f32[8, 16]>")
        self.check_tensor(kind, ROLES)


@op_definition
class InitOp(OrderedOp):
    """Room on the device for a load to fill. Reading it is an error.

    %room = memory.init : f32[8, 16]
    """

    name = "memory.init"
    y = result_def()


@op_definition
class LoadOp(OrderedOp):
    """Starts to copy a buffer to the device. The copy is held until its last reader has run.

        %w = memory.load %b, %room : f32[8, 16]

    The buffer must hold the tensor's newest value. `into` is overwritten and cannot be read again.
    """

    name = "memory.load"
    buffer = operand_def()
    into = opt_operand_def()
    y = result_def()

    def check(self) -> None:
        super().check()
        for value in (*self.operands[1:], self.y):
            self.expect(value, stored_type(self.buffer))

    def fallback_types(self) -> list[ValueType]:
        return [stored_type(self.buffer) or value_type(self.y)]


@op_definition
class StoreOp(OrderedOp):
    """Copies a value to its buffer, and gives the buffer's new version.

        %b1 = memory.store %b, %w1 : remote<f32[8, 16]>

    Later loads and stores must name the new version, which orders them after this one.
    """

    name = "memory.store"
    buffer = operand_def()
    value = operand_def()
    stored = result_def()
    traits = traits_def(_AS_FIRST_OPERAND)

    def check(self) -> None:
        super().check()
        self.expect(self.value, stored_type(self.buffer))


class ReshardOp(MeshOp):
    """Turns a whole tensor into its flat shard, or back."""

    over = optional(STRING, "dp")

    def check_shard(self, shard: SSAValue, of: SSAValue) -> None:
        whole, part = type_of(of), type_of(shard)
        if whole.size is None or whole.dtype != part.dtype or len(stated_dims(shard)) != 1:
            raise self.error(f"{part} cannot be a shard of {whole}")
        if differ(size := ceil_div(whole.size, self.ranks), part.size):
            raise self.error(f"{whole} over {self.ranks} replicas has shards of {size} elements")


@op_definition
class GatherShardsOp(ReshardOp):
    """Joins the flat shards of a group of replicas into the whole tensor, without its padding.

        %w = memory.gather %shard {group = "consecutive:4"} : f32[5, 3]

    n elements over g replicas have shards of ceil(n / g).
    """

    name = "memory.gather"
    shard = operand_def()
    y = result_def()

    def check(self) -> None:
        self.check_shard(self.shard, self.y)


@op_definition
class KeepShardOp(ReshardOp):
    """Keeps this replica's flat, zero-padded shard of a whole tensor. Nothing is sent.

    %shard = memory.shard %w {group = "consecutive:4"} : f32[4]
    """

    name = "memory.shard"
    x = operand_def()
    shard = result_def()

    def check(self) -> None:
        self.check_shard(self.shard, self.x)

    def fallback_types(self) -> list[ValueType]:
        whole = type_of(self.x)
        return [tensor(whole.dtype, [whole.size and ceil_div(whole.size, self.ranks)])]


class PlacingOp(OrderedOp):
    """An op that names a phase, a part or a device."""

    def check(self) -> None:
        super().check()
        if self.attr("index", 0) < -1 or self.attr("device", 0) < 0 or self.attr("part", 0) < 0:
            raise self.error("phases start at -1, and devices and parts at 0")


class MarkerOp(PlacingOp):
    """Opens a slot: the ops below it are in that one."""


@op_definition
class CopyOp(PlacingOp):
    """Sends a value to another device. Between stages, it runs in a phase of the sender.

    %x1 = memory.copy %x {device = 1} : f32[B, 8]
    """

    name = "memory.copy"
    x = operand_def()
    y = result_def()
    device = required(INT)
    traits = traits_def(_AS_FIRST_OPERAND)


@op_definition
class ContextOp(MarkerOp):
    """Puts the ops below it in a context: upload, main, accumulate or download.

        memory.context {name = "accumulate"}

    Upload runs once, main for each micro-batch, accumulate after the graph's `accumulation`
    micro-batches, and download when the weights are read back. `part` divides a context.
    """

    name = "memory.context"
    context = required(STRING, name="name")
    part = optional(INT, 0)

    def check(self) -> None:
        super().check()
        if self.context not in CONTEXTS:
            raise self.error(f"name must be one of {', '.join(CONTEXTS)}")


@op_definition
class PhaseOp(MarkerOp):
    """Puts the ops below it in a phase of the main context, and optionally on a device.

        memory.phase {index = 2}

    Phase -1 holds only preloads. Without an index, `stream-memory` chooses the phases again.
    """

    name = "memory.phase"
    index = optional(INT)
    device = optional(INT)


@op_definition
class LossOp(OrderedOp):
    """Ends the forward pass: the ops below it are backward and optimizer work.

    memory.loss %loss
    """

    name = "memory.loss"
    loss = operand_def()


@op_definition
class PlaceOp(OrderedOp):
    """Tells `stream-memory` how to treat the op that produces a value. The result is the operand.

        %h1 = memory.place %h {location = "off-chip"} : f32[B, 8]

    `recompute = true` computes the value again in the backward pass instead of keeping it, and
    `false` forbids that. A higher `priority` runs the op earlier in its phase.
    """

    name = "memory.place"
    x = operand_def()
    y = result_def()
    where = optional(STRING, name="location")
    recompute = optional(INT)
    priority = optional(FLOAT)
    traits = traits_def(_AS_FIRST_OPERAND)


@op_definition
class EventOp(OrderedOp):
    """What lowering leaves of a marker, a transfer or a variable, for the plan's schedule.

    memory.event %h {action = "store"}
    """

    name = "memory.event"
    values = var_operand_def()
    action = required(STRING)
    context = optional(STRING)
    phase = optional(INT)
    activations = optional(INT)
    given_name = optional(STRING, name="name")
    value = optional(TENSOR)
    readers = optional(INTS)
    facts = optional(ANY)


MEMORY: Final = Dialect(
    "memory",
    [
        *(VariableOp, UpdateOp, BufferOp, InitOp, LoadOp, StoreOp, GatherShardsOp, KeepShardOp),
        *(CopyOp, ContextOp, PhaseOp, LossOp, PlaceOp, EventOp),
    ],
)
