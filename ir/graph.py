"""Graphs, their outputs and their mesh."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Final, Self, cast

from msgspec import Struct, field
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.irdl import region_def, traits_def, var_operand_def
from xdsl.traits import IsolatedFromAbove, IsTerminator, Pure

from ..base.conditions import condition_fault
from ..base.dims import symbols
from ..base.plan import (
    Count,
    Estimate,
    Generation,
    Interleave,
    MemoryFigures,
    Positive,
    Role,
    Split,
)
from ..base.wording import did_you_mean
from .definition import DialectOp, op_definition, optional
from .names import name_of, set_name
from .notes import NOTES, NotesAttr
from .op import Op, OpT
from .signature import ANY, INT, INTS, STRING, STRINGS, TYPE, Kind, Signature
from .traits import Ordered
from .types import TensorType, ValueType, dtype_of, stated_dims, type_of, value_type
from .xdsl_internals import list_ops

MAX_RANKS: Final = 4096


@dataclass(frozen=True)
class Mesh:
    """Named axes of ranks. The first axis varies fastest, so its groups are consecutive ranks."""

    axes: Mapping[str, int]

    @property
    def ranks(self) -> int:
        return math.prod(self.axes.values())

    def position(self, rank: int) -> dict[str, int]:
        position: dict[str, int] = {}
        for axis, size in self.axes.items():
            rank, position[axis] = divmod(rank, size)
        return position

    def group(self, rank: int, axis: str) -> list[int]:
        """The ranks that differ from `rank` on `axis` alone, in order along it."""
        stride = math.prod(list(self.axes.values())[: list(self.axes).index(axis)])
        first = rank - stride * self.position(rank)[axis]
        return [first + stride * i for i in range(self.axes[axis])]


class Metadata(Struct, frozen=True, omit_defaults=True):
    """What an ONNX model says about itself and about its graph."""

    producer_name: str = ""
    producer_version: str = ""
    domain: str = ""
    model_version: int = 0
    doc_string: str = ""
    props: dict[str, str] = field(default_factory=dict)
    graph_doc_string: str = ""
    graph_props: dict[str, str] = field(default_factory=dict)


class Stage(Struct, frozen=True, omit_defaults=True):
    """A graph's place among the `count` stages of `model`, which lie along the axis `over`."""

    model: str
    over: str
    index: Count
    count: Positive
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    """The model's ports, on the first stage."""
    shares: tuple[float, ...] = ()
    """The stages' parts of the model, if they were asked to be unequal; on the first stage."""


_STAGE: Final = Kind.of(Stage, 'as in {model = "main", over = "pp", index = 1, count = 2}')
_MESH: Final = Kind.of(Mapping[str, Positive], "a positive size for each axis, as in {tp = 2}")
_SPLIT: Final = Kind.of(Mapping[str, Split], "a map from names to {axis, over, ranges}")
_INTERLEAVED: Final = Kind.of(Mapping[str, Interleave], "a map from names to {axis, over, dim}")
_CACHES: Final = Kind.of(Mapping[str, str], 'a mesh axis for each input, as in {past = "cp"}')
_ACCUMULATION: Final = Kind[int].of(cast("Any", Positive), "a number of micro-batches, 1 or more")
_PLACEMENT: Final = Kind.of(Mapping[str, Count], "a stage for each node, as in {first = 0}")
_MEMORY: Final = Kind.of(MemoryFigures, "numbers of bytes, as in {budget = 1024}")
_ROLES: Final = Kind.of(Mapping[str, Role], 'a role for each input, as in {ids = "tokens"}')
_GENERATION: Final = Kind.of(Generation, 'how to decode, as in {logits = "y", states = [...]}')
_ESTIMATE: Final = Kind.of(Estimate, "as `--machine` writes it")
_OPSETS: Final = Kind.of(Mapping[str, int], "a map from domains to versions")
_METADATA: Final = Kind.of(Metadata, 'fields of an ONNX model, as in {doc_string = "..."}')


@op_definition
class ReturnOp(DialectOp):
    """The outputs of a graph or region.

        onnx.return %y as "logits" : f32[batch, length, 512]

    The name and type are what the model declares; they are left out where the value has the same.
    """

    name = "onnx.return"
    outputs = var_operand_def()
    names = optional(STRINGS, ())
    types = optional(TYPE.listed(), ())
    traits = traits_def(IsTerminator(), Pure(), Ordered())

    @classmethod
    def of(
        cls,
        values: Sequence[SSAValue],
        names: Sequence[str] | None = None,
        types: Sequence[ValueType] | None = None,
    ) -> Self:
        names = names or [name_of(value) or f"output_{i}" for i, value in enumerate(values)]
        return cls.make(values, [], {"names": names, "types": types or [*map(value_type, values)]})

    def check(self) -> None:
        if not len(self.names) == len(self.types) == len(self.operands):
            raise self.error("needs one name and one type for each output")
        for value, name, declared in zip(self.operands, self.names, self.types, strict=True):
            dtype = dtype_of(value)
            if isinstance(declared, TensorType) and dtype and declared.dtype not in (dtype, 0):
                message = f'output "{name}" is declared {declared}, but its type is {value.type}'
                raise self.error(message)


@op_definition
class GraphOp(DialectOp):
    """A model: one program that every rank of the mesh runs.

        onnx.graph @main(%x: f32[B, 8]) attributes {mesh = {tp = 2}} { ... }

    `mesh` gives each axis its size. `split` maps the name of each input or output that is divided
    to its `axis`, the mesh axis it is divided `over`, and the `ranges` of each position on that.
    `interleaved` has those whose positions along `axis` the ranks hold in turns.
    `divided` lists the mesh axes on which the shapes are one rank's, and `seeded` is one whose
    seeds are chosen but not yet propagated. `devices` gives each rank its number in the
    communicator. `accumulation` counts the micro-batches of a training step, and `memory` marks a
    graph that has a memory schedule. `opsets` and `metadata` are the source's.
    `roles` says what the inputs hold, and `generation` how a decoder is run. `conditions`, such as
    `x.shape[1] <= 512`, say for which inputs the results are right. All three go to the plan,
    as does the `estimate` of `--machine`, which any further pass drops.
    `unfused = 1` asks lowering to run `fuse-kernels` first.
    `stage` makes the graph one stage of a pipeline, and `mesh` then has the ranks of that stage.
    `caches` asks `shard-collectives` to divide these inputs by position, each over a mesh axis.
    `experts` lists the mesh axes on which ranks hold different experts.
    `placement` asks `pp-shard` for a stage for each named node. `annotated` names the ONNX device
    configuration under which that and the `collective.shard` ops are written.
    `streaming` says where a stage dump of `stream-memory` resumes. Any other attribute needs a
    dot in its name.
    """

    name = "onnx.graph"
    body = region_def("single_block")
    sym_name = optional(STRING, "main")
    axes = optional(_MESH, {}, name="mesh")
    stage = optional(_STAGE)
    split = optional(_SPLIT, {})
    interleaved = optional(_INTERLEAVED, {})
    divided = optional(STRINGS, ())
    experts = optional(STRINGS, ())
    seeded = optional(STRING)
    caches = optional(_CACHES, {})
    placement = optional(_PLACEMENT, {})
    annotated = optional(STRING)
    devices = optional(INTS)
    accumulation = optional(_ACCUMULATION, 1)
    memory = optional(_MEMORY)
    roles = optional(_ROLES)
    generation = optional(_GENERATION)
    conditions = optional(STRINGS, ())
    estimate = optional(_ESTIMATE)
    unfused = optional(INT, 0)
    opsets = optional(_OPSETS, {})
    metadata = optional(_METADATA, Metadata())
    streaming = optional(ANY)
    traits = traits_def(IsolatedFromAbove(), Ordered())

    @classmethod
    def describe(cls) -> Signature:
        return replace(super().describe(), open=True)

    @classmethod
    def create(cls, **parts: Any) -> Self:
        """`conditions` name the inputs, so they need their names under xDSL's own parser too."""
        graph = super().create(**parts)
        if isinstance(notes := graph.attributes.get(NOTES), NotesAttr):
            notes.data.name_values(graph)
        return graph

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

    def ports_over(self, mesh_axis: str) -> list[str]:
        """The inputs and outputs of which the ranks along this axis hold parts."""
        ports = (*self.split.items(), *self.interleaved.items())
        return [name for name, how in ports if how.over == mesh_axis]

    @property
    def terminator(self) -> ReturnOp:
        return cast("ReturnOp", self.block.last_op)

    @property
    def mesh(self) -> Mesh:
        return Mesh(self.axes)

    def add_mesh_axis(self, axis: str, size: int) -> None:
        grows = size != self.axes.get(axis, 1) and self.mesh.ranks > 1
        if grows and any(op.kind == "trt::DistCollective" for op in walk(self.block)):
            raise self.error(f'cannot add the mesh axis "{axis}" after lower-collectives')
        self.axes = {**self.axes, axis: size}

    def check(self) -> None:
        if self.mesh.ranks > MAX_RANKS:
            raise self.error(f"the mesh has {self.mesh.ranks} ranks; the limit is {MAX_RANKS}")
        known = self.signature().attributes
        for name in self.attributes:
            if name not in known and "." not in name:
                hint = did_you_mean(name, known, f'; give your own a prefix, as in "my.{name}"')
                raise self.error(f'no attribute "{name}"{hint}')
        in_turns = (how.over for how in self.interleaved.values())
        for axis in (*self.divided, *self.experts, *filter(None, [self.seeded]), *in_turns):
            if axis not in self.axes:
                raise self.error(f'is divided over "{axis}", but the mesh has no such axis')
        if self.conditions and self.stage is None:  # A stage has only some of the inputs.
            ranks = {name_of(x) or "": len(stated_dims(x)) for x in self.block.args}
            for fault in filter(None, (condition_fault(text, ranks) for text in self.conditions)):
                raise self.error(fault)
        devices = self.devices or ()
        if len(set(devices)) != len(devices) or any(type(n) is not int or n < 0 for n in devices):
            raise self.error("devices must give each rank a different number, from 0 up")
        for name, split in self.split.items():
            is_backwards = any(start > stop for ranges in split.ranges for start, stop in ranges)
            if is_backwards or len(split.ranges) != self.axes.get(split.over):
                raise self.error(
                    f'the split of "{name}" needs an axis, a mesh axis to be over, and for each '
                    "position on that a list of [start, stop] ranges"
                )


def values_of(graph: GraphOp) -> list[SSAValue]:
    """All inputs and results, those in regions too."""
    values: list[SSAValue] = [*graph.block.args]
    for op in walk(graph.block):
        for region in op.regions:
            values += region.block.args
        values += op.results
    return values


def input_symbols(graph: GraphOp) -> list[str]:
    dims = (dim for value in graph.block.args for dim in stated_dims(value))
    return list(dict.fromkeys(name for dim in dims for name in sorted(symbols(dim))))


def sharded_axes(graph: GraphOp) -> set[str]:
    """The mesh axes that types have a sharding over: propagated, and not yet localised."""
    return {each.mesh_axis for value in values_of(graph) if (each := type_of(value).sharding)}


def named_block(arguments: Sequence[tuple[str, ValueType]]) -> Block:
    block = Block(arg_types=[kind for _, kind in arguments])
    for value, (name, _) in zip(block.args, arguments, strict=True):
        set_name(value, name)
    return block


def block_ops(block: Block) -> list[Op]:
    return list_ops(block)


def walk(block: Block) -> Iterator[Op]:
    """Every op in `block` and in the regions below it, parents first. Ops may be edited."""
    for op in block_ops(block):
        yield op
        for region in op.regions:
            for inner in region.blocks:
                yield from walk(inner)


def nested_ops(op: Op) -> Iterator[Op]:
    """Every op in the regions of `op`, at any depth."""
    for region in op.regions:
        yield from walk(region.block)


def ops_of(graph: GraphOp, *classes: type[OpT]) -> list[OpT]:
    """The ops of these classes, in the order of `walk`."""
    return [op for op in walk(graph.block) if isinstance(op, classes)]


def graphs(module: ModuleOp) -> list[GraphOp]:
    return [op for op in module.ops if isinstance(op, GraphOp)]


def graph_of(op: Operation) -> GraphOp | None:
    parent = op.parent_op()
    while parent is not None and not isinstance(parent, GraphOp):
        parent = parent.parent_op()
    return parent
