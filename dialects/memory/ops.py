"""The ops of the memory dialect."""

from __future__ import annotations

from typing import ClassVar, Final

from xdsl.ir import SSAValue

from ...base.dims import ceil_div, differ
from ...base.errors import MeshwrightError
from ...base.groups import Groups
from ...ir.graph import GraphOp, graph_of, walk
from ...ir.inference import result_types
from ...ir.op import Op, define_op
from ...ir.signature import AttributeSpec
from ...ir.types import (
    ContainerType,
    TensorType,
    ValueType,
    container,
    dtype_of,
    tensor,
    type_of,
    value_type,
)
from ...ir.values import name_of
from ..collective.ops import MeshOp
from .slots import CONTEXTS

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


def reads(op: Op) -> list[SSAValue]:
    """The operands of an op and of the ops in its regions."""
    found = list(op.operands)
    for region in op.regions:
        found += (value for inner in walk(region.block) for value in inner.operands)
    return found


def is_memory_op(op: Op) -> bool:
    return op.name.startswith("memory.")


def uses_memory(graph: GraphOp) -> bool:
    return any(map(is_memory_op, walk(graph.block)))


def tensor_name(declaration: Op) -> str:
    """What a variable or buffer is called in plans and messages."""
    return declaration.attr("name") or name_of(declaration.results[0]) or declaration.attr("role")


class OrderedOp(Op):
    """An op whose place in the graph is part of its meaning."""

    has_effects: ClassVar[bool] = True

    def check(self) -> None:
        if not isinstance(self.parent_op(), GraphOp):
            raise self.error("cannot be inside a region; move it to the graph's top level")

    def expect(self, value: SSAValue, kind: TensorType | None) -> None:
        found = type_of(value)
        if kind is None:
            raise self.error("its first operand must be a remote buffer")
        if found.dtype != kind.dtype or found.shape != kind.shape:
            raise self.error(f"expected {kind}, but %{name_of(value) or '?'} is {value.type}")


class DeclarationOp(OrderedOp):
    """A variable or a buffer."""

    def check(self) -> None:
        super().check()
        [result], role, value = self.results, self.attr("role"), self.attr("value")
        is_buffer = self.name == "memory.buffer"
        kind = stored_type(result) if is_buffer else type_of(result)
        if kind is None:
            raise self.error("its type must be remote<...>, such as remote<f32[8, 16]>")
        roles = ROLES if is_buffer else ROLES[:-1]
        if role not in roles:
            raise self.error(f"role must be one of {', '.join(roles)}")
        if role == "activation":
            if value is not None:
                raise self.error("an activation has no initial value")
            return
        if kind.size is None or (value is None and not isinstance(kind.size, int)):
            raise self.error(f"a variable needs a static shape, not {kind}")
        if value is not None and (value.dtype, value.shape) != (kind.dtype, kind.shape):
            raise self.error(f"the value is {tensor(value.dtype, value.shape)}, not {kind}")
        if (self.attr("sharded") is None) != (self.attr("shape") is None):
            raise self.error("a shard needs both `sharded`, its grouping, and the whole `shape`")
        graph = graph_of(self)
        replicas = graph.mesh.axes.get(self.attr("over"), 1) if graph else 1
        try:
            for grouping in (self.attr("shared"), self.attr("sharded", "all")):
                Groups.parse(grouping, replicas)
        except MeshwrightError as error:
            raise self.error(error.message) from None


class TransferOp(OrderedOp):
    """A load or a store."""

    def check(self) -> None:
        super().check()
        for value in (*self.operands[1:], *(self.results if self.name == "memory.load" else ())):
            self.expect(value, stored_type(self.operands[0]))


class WriteOp(OrderedOp):
    def check(self) -> None:
        super().check()
        self.expect(self.operands[1], type_of(self.operands[0]))


class MarkerOp(OrderedOp):
    def check(self) -> None:
        super().check()
        if self.attr("name", "main") not in CONTEXTS:
            raise self.error(f"name must be one of {', '.join(CONTEXTS)}")
        if self.attr("index", 0) < -1 or self.attr("device", 0) < 0 or self.attr("part", 0) < 0:
            raise self.error("phases start at -1, and devices and parts at 0")


class ReshardOp(MeshOp):
    """Turns a whole tensor into its flat shard, or back."""

    def check(self) -> None:
        whole, shard = type_of(self.operands[0]), type_of(self.results[0])
        if self.name == "memory.gather":
            whole, shard = shard, whole
        if whole.size is None or whole.dtype != shard.dtype or len(shard.shape or ()) != 1:
            raise self.error(f"{shard} cannot be a shard of {whole}")
        if differ(size := ceil_div(whole.size, self.ranks), shard.size):
            raise self.error(f"{whole} over {self.ranks} replicas has shards of {size} elements")


_DECLARATION: Final = {
    "name": AttributeSpec("string"),
    "role": AttributeSpec("string", "weight"),
    "value": AttributeSpec("tensor"),
    "over": AttributeSpec("string", "dp"),
    "shared": AttributeSpec("string", "all"),
    "sharded": AttributeSpec("string"),
    "shape": AttributeSpec("dims"),
}
_REPLICAS: Final = {"over": AttributeSpec("string", "dp"), "group": AttributeSpec("string")}

define_op(
    "memory.variable",
    """A tensor on the device that lasts from one step to the next.

        %w = memory.variable {role = "weight", value = random(f32, [8, 16], 1)} : f32[8, 16]

    `role` is weight, optimizer, accumulator or dual. Without a `value` it starts as zeros. `name`
    defaults to the result's. `shared` groups the replicas on the mesh axis `over` that hold equal
    values. A shard also has `sharded`, its grouping, and the whole tensor's `shape`.
    """,
    "",
    "y",
    base=DeclarationOp,
    **_DECLARATION,
)

define_op(
    "memory.update",
    """Overwrites a variable, or the loaded copy of one, and gives its new version.

        %w1 = memory.update %w, %new : f32[8, 16]

    Reading `%w`, or a copy gathered from it, further down is an error.
    """,
    "target value",
    "y",
    base=WriteOp,
)

define_op(
    "memory.buffer",
    """Room for a tensor in remote memory. Only loads and stores can use it.

        %b = memory.buffer {name = "w", value = random(f32, [8, 16], 1)} : remote<f32[8, 16]>

    Its attributes are those of a variable. With the role `activation` it starts empty.
    """,
    "",
    "buffer",
    base=DeclarationOp,
    **_DECLARATION,
)

define_op(
    "memory.init",
    """Room on the device for a load to fill. Reading it is an error.

        %room = memory.init : f32[8, 16]
    """,
    "",
    "y",
    base=OrderedOp,
)

define_op(
    "memory.load",
    """Starts to copy a buffer to the device. The copy is held until its last reader has run.

        %w = memory.load %b, %room : f32[8, 16]

    The buffer must hold the tensor's newest value. `into` is overwritten and cannot be read again.
    """,
    "buffer into?",
    "y",
    base=TransferOp,
)

define_op(
    "memory.store",
    """Copies a value to its buffer, and gives the buffer's new version.

        %b1 = memory.store %b, %w1 : remote<f32[8, 16]>

    Later loads and stores must name the new version, which orders them after this one.
    """,
    "buffer value",
    "stored",
    base=TransferOp,
)

define_op(
    "memory.gather",
    """Joins the flat shards of a group of replicas into the whole tensor, without its padding.

        %w = memory.gather %shard {group = "consecutive:4"} : f32[5, 3]

    n elements over g replicas have shards of ceil(n / g).
    """,
    "shard",
    "y",
    base=ReshardOp,
    **_REPLICAS,
)

define_op(
    "memory.shard",
    """Keeps this replica's flat, zero-padded shard of a whole tensor. Nothing is sent.

        %shard = memory.shard %w {group = "consecutive:4"} : f32[4]
    """,
    "x",
    "shard",
    base=ReshardOp,
    **_REPLICAS,
)

define_op(
    "memory.copy",
    """Sends a value to another device. Between stages, it runs in a phase of the sender.

        %x1 = memory.copy %x {device = 1} : f32[B, 8]
    """,
    "x",
    "y",
    base=MarkerOp,
    device=AttributeSpec("int", required=True),
)

define_op(
    "memory.context",
    """Puts the ops below it in a context: upload, main, accumulate or download.

        memory.context {name = "accumulate"}

    Upload runs once, main for each micro-batch, accumulate after the graph's `accumulation`
    micro-batches, and download when the weights are read back. `part` divides a context.
    """,
    "",
    "",
    base=MarkerOp,
    name=AttributeSpec("string", required=True),
    part=AttributeSpec("int", 0),
)

define_op(
    "memory.phase",
    """Puts the ops below it in a phase of the main context, and optionally on a device.

        memory.phase {index = 2}

    Phase -1 holds only preloads. Without an index, `stream-memory` chooses the phases again.
    """,
    "",
    "",
    base=MarkerOp,
    index=AttributeSpec("int"),
    device=AttributeSpec("int"),
)

define_op(
    "memory.loss",
    """Ends the forward pass: the ops below it are backward and optimizer work.

        memory.loss %loss
    """,
    "loss",
    "",
    base=OrderedOp,
)

define_op(
    "memory.place",
    """Tells `stream-memory` how to treat the op that produces a value. The result is the operand.

        %h1 = memory.place %h {location = "off-chip"} : f32[B, 8]

    `recompute = true` computes the value again in the backward pass instead of keeping it, and
    `false` forbids that. A higher `priority` runs the op earlier in its phase.
    """,
    "x",
    "y",
    base=OrderedOp,
    location=AttributeSpec("string"),
    recompute=AttributeSpec("int"),
    priority=AttributeSpec("float"),
)

define_op(
    "memory.event",
    """What lowering leaves of a marker, a transfer or a variable, for the plan's schedule.

        memory.event %h {action = "store"}
    """,
    "values...",
    "",
    base=OrderedOp,
    action=AttributeSpec("string", required=True),
    context=AttributeSpec("string"),
    phase=AttributeSpec("int"),
    activations=AttributeSpec("int"),
    name=AttributeSpec("string"),
    value=AttributeSpec("tensor"),
    readers=AttributeSpec("ints"),
    facts=AttributeSpec(),
)


@result_types("memory.update", "memory.store", "memory.copy", "memory.place")
def _as_first_operand(op: Op) -> list[ValueType]:
    return [value_type(op.operands[0])]


@result_types("memory.load")
def _loaded(op: Op) -> list[ValueType]:
    return [stored_type(op.operands[0]) or value_type(op.results[0])]


@result_types("memory.shard")
def _shard(op: Op) -> list[ValueType]:
    assert isinstance(op, MeshOp)
    size = type_of(op.operands[0]).size
    return [tensor(dtype_of(op.operands[0]), [None if size is None else ceil_div(size, op.ranks)])]
