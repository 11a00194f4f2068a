"""Graphs, their outputs and their mesh."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, OpTraits, Region, SSAValue
from xdsl.traits import IsolatedFromAbove, IsTerminator

from .op import OPS, Op
from .signature import AttributeSpec, Signature
from .types import ValueType, value_type
from .values import name_of, set_name

if TYPE_CHECKING:
    from xdsl.parser import Parser
    from xdsl.printer import Printer


@dataclass(frozen=True)
class Mesh:
    """Named axes of ranks. The first axis varies fastest, so its groups are consecutive ranks."""

    axes: Mapping[str, int]

    @property
    def ranks(self) -> int:
        return math.prod(self.axes.values())

    def position(self, rank: int) -> dict[str, int]:
        found: dict[str, int] = {}
        for axis, size in self.axes.items():
            rank, found[axis] = divmod(rank, size)
        return found

    def group(self, rank: int, axis: str) -> list[int]:
        """The ranks that differ from `rank` on `axis` alone, in order along it."""
        stride = math.prod(list(self.axes.values())[: list(self.axes).index(axis)])
        first = rank - stride * self.position(rank)[axis]
        return [first + stride * i for i in range(self.axes[axis])]


class ReturnOp(Op):
    """The outputs of a graph or region.

        onnx.return %y as "logits" : f32[batch, length, 512]

    The name and type are what the model declares; they are left out where the value has the same.
    """

    name = "onnx.return"
    traits: ClassVar[OpTraits] = OpTraits(lambda: (IsTerminator(),))
    has_effects = True

    @classmethod
    def describe(cls) -> Signature:
        specs = {"names": AttributeSpec("strings", ()), "types": AttributeSpec("type_protos", ())}
        return Signature.parse("outputs...", "", specs)

    @classmethod
    def of(
        cls,
        values: Sequence[SSAValue],
        names: Sequence[str] | None = None,
        types: Sequence[ValueType] | None = None,
    ) -> Self:
        names = names or [name_of(value) or f"output_{i}" for i, value in enumerate(values)]
        return cls.make(values, [], {"names": names, "types": types or [*map(value_type, values)]})

    @property
    def names(self) -> tuple[str, ...]:
        return self.attr("names")

    @property
    def types(self) -> tuple[ValueType, ...]:
        return self.attr("types")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        from .text.syntax import parse_return

        return cls.of(*parse_return(parser))

    def print(self, printer: Printer) -> None:
        from .text.syntax import print_return

        print_return(self, printer)


class GraphOp(Op):
    """A model: one program that every rank of the mesh runs.

        onnx.graph @main(%x: f32[B, 8]) attributes {mesh = {tp = 2}} { ... }

    `mesh` gives each axis its size. `split` maps the name of each input or output that is divided
    to its `axis`, the mesh axis it is divided `over`, and the `ranges` of each position on that.
    Other attributes carry the source model's metadata and what passes leave for lowering.
    """

    name = "onnx.graph"
    traits: ClassVar[OpTraits] = OpTraits(lambda: (IsolatedFromAbove(),))
    has_effects = True

    @classmethod
    def describe(cls) -> Signature:
        return Signature((), (), {"sym_name": AttributeSpec("string", "main")}, open=True)

    @classmethod
    def empty(cls, name: str, inputs: Sequence[tuple[str, ValueType]]) -> Self:
        """A graph with inputs and no ops. It is complete once it ends in a `ReturnOp`."""
        graph = cls.create(regions=[Region(named_block(inputs))])
        graph.set_attr("sym_name", name)
        return graph

    @property
    def block(self) -> Block:
        return self.regions[0].block

    @property
    def ops(self) -> list[Op]:
        """The ops at the top level, in order, as a list that stays valid during edits."""
        return block_ops(self.block)

    @property
    def terminator(self) -> ReturnOp:
        return cast("ReturnOp", self.block.last_op)

    @property
    def mesh(self) -> Mesh:
        return Mesh(self.attr("mesh", {}))

    def add_mesh_axis(self, axis: str, size: int) -> None:
        self.set_attr("mesh", {**self.mesh.axes, axis: size})

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        from .text.syntax import parse_graph

        return parse_graph(cls, parser)

    def print(self, printer: Printer) -> None:
        from .text.syntax import print_graph

        print_graph(self, printer)


OPS.update({op.name: op for op in (GraphOp, ReturnOp)})


def named_block(arguments: Sequence[tuple[str, ValueType]]) -> Block:
    block = Block(arg_types=[kind for _, kind in arguments])
    for value, (name, _) in zip(block.args, arguments, strict=True):
        set_name(value, name)
    return block


def block_ops(block: Block) -> list[Op]:
    # Passes list a graph dozens of times, and xDSL's iterator makes two Python calls for each op.
    ops: list[Any] = []
    op = block.first_op
    while op is not None:
        ops.append(op)
        op = op._next_op  # pyright: ignore[reportPrivateUsage]
    return ops


def walk(block: Block) -> Iterator[Op]:
    """Every op in `block` and in the regions below it, parents first. Ops may be edited."""
    for op in block_ops(block):
        yield op
        for region in op.regions:
            for inner in region.blocks:
                yield from walk(inner)


def graphs(module: ModuleOp) -> list[GraphOp]:
    return [op for op in module.ops if isinstance(op, GraphOp)]


def graph_of(op: Operation) -> GraphOp | None:
    parent = op.parent_op()
    while parent is not None and not isinstance(parent, GraphOp):
        parent = parent.parent_op()
    return parent
