"""Turns a legal graph into ONNX messages: once for what all ranks share, then rank by rank."""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Final, NamedTuple, TypeAlias

from onnx import AttributeProto, GraphProto, NodeProto
from xdsl.ir import Block, SSAValue

from ..base.dims import Dim
from ..base.dtypes import DType
from ..base.errors import MeshwrightError
from ..base.strings import quote, writable
from ..base.weights import Weight
from ..dialects.collective.ops import ShardOp
from ..dialects.memory.ops import EventOp
from ..dialects.tensor.protos import attribute, value_info
from ..dialects.tensor.shape_operands import shape_operand
from ..dialects.tensor.standard import OnnxOp
from ..ir.core_ops import ConstantOp, CustomOp, DimsOp
from ..ir.edit import symbol_sources
from ..ir.graph import GraphOp, ReturnOp, block_ops, walk
from ..ir.names import Namer, name_of
from ..ir.op import Op
from ..ir.per_rank import depends_on_rank, for_rank
from ..ir.types import NONE, ValueType, dtype_of, shape_of, stated_dims, type_of, value_type
from .devices import DeviceWriter
from .opset import signature_at
from .sizes import SizeWriter, SymbolFinder

Position: TypeAlias = Mapping[str, int]


_MADE_UP: Final = re.compile(r"_*(size\d*|tmp)/")


def is_made_up(name: str) -> bool:
    """Whether the writer chose this name, which then says nothing about the value."""
    return _MADE_UP.match(name) is not None


def _unused_prefix(wanted: str, names: Iterable[str]) -> str:
    """`wanted`, lengthened until none of `names` starts with it."""
    rivals = [name for name in names if name.lstrip("_").startswith(wanted)]
    while any(name.startswith(wanted) for name in rivals):
        wanted = f"_{wanted}"
    return wanted


class _Rank(NamedTuple):
    position: Position
    graph: GraphProto
    sizes: SizeWriter


_UNUSABLE_DEFAULTS: Final = ("activations", "block_size", "output_dtype", "precision")
"""RNN's default lists two directions, and the 0 of the others stands for no value."""

_Part: TypeAlias = GraphProto | Callable[[_Rank], None]
"""Messages that are the same on all ranks, or a function that writes one rank's."""


def _with_defaults(op: Op) -> dict[str, Any]:
    """An op's attributes for TensorRT, whose defaults are not always ONNX's, as for Trilu."""
    if not isinstance(op, OnnxOp):
        return op.attrs
    specs = op.signature().attributes
    values = {name: spec.default for name, spec in specs.items() if spec.default is not None}
    values = {k: v for k, v in values.items() if k not in _UNUSABLE_DEFAULTS} | op.attrs
    if op.kind == "GridSample" and values["mode"] == "linear":
        del values["mode"]  # It has this default, but knows it only as "bilinear".
    return values


class OnnxProgram:
    """A graph with its values named. Constants of all regions are gathered in `constants`."""

    def __init__(self, graph: GraphOp, opset: int, writes_defaults: bool = False) -> None:
        self.opset, self.writes_defaults = opset, writes_defaults
        self.names: dict[SSAValue, str] = {}
        self.constants: dict[str, Weight] = {}
        self.domains: set[str] = set()
        self.first_sources = symbol_sources(graph)
        self.nodes = Namer()
        self.devices = DeviceWriter(graph) if graph.annotated else None
        self._constant_names: dict[Weight, str] = {}
        self._blocks = 0

        outputs = graph.terminator.names
        _check_utf8(graph, (*map(name_of, graph.block.args), *outputs))
        namer = Namer()
        for index, value in enumerate(graph.block.args):
            self.names[value] = namer.fresh(name_of(value) or f"input_{index}")
        inputs = set(self.names.values())
        self.values = Namer([*inputs, *outputs])
        for value, name in zip(graph.terminator.operands, outputs, strict=True):
            if name in inputs and self.names.get(value) != name:
                raise graph.terminator.error(f'output "{name}" has the name of an input')
            if isinstance(value.owner, OnnxOp | CustomOp):
                self.names.setdefault(value, name)
        hints = (n for op in walk(graph.block) for n in (op.node_name, *map(name_of, op.results)))
        given = [*inputs, *outputs, *filter(None, hints)]
        self._prefix, self._unnamed = _unused_prefix("size", given), _unused_prefix("tmp", given)
        self._body = _BlockWriter(self, graph.block, writable(graph.sym_name) or "main", None)

    def write(self, graph: GraphProto, position: Position) -> None:
        """Fill in all of one rank's graph but `constants`."""
        self._body.write(graph, position)

    def name(self, value: SSAValue, default: str) -> str:
        """A value that has no name of its own gets one that no other model's value can have.

        Verification pairs values by name, and `add_1` may well be one of the source's.
        """
        if value not in self.names:
            wanted = name_of(value)
            if not (isinstance(value.owner, ConstantOp) or (wanted and wanted not in self.values)):
                wanted = f"{self._unnamed}/{wanted or default}"
            self.names[value] = self.values.fresh(wanted or default)
        return self.names[value]

    def name_constant(self, op: ConstantOp) -> str:
        weight, value = op.weight, op.results[0]
        if (name := self._constant_names.get(weight)) is None:
            name = self._constant_names[weight] = self.name(value, "constant")
            self.constants[name] = weight
        self.names[value] = name
        return name

    def new_prefix(self) -> str:
        """A prefix for the sizes of one block, which no other name has."""
        self._blocks += 1
        return f"{self._prefix}{self._blocks if self._blocks > 1 else ''}/"


class _BlockWriter:
    def __init__(
        self, program: OnnxProgram, block: Block, name: str, outer: ChainMap[SSAValue, str] | None
    ) -> None:
        self._program, self._prefix = program, program.new_prefix()
        self._defined: dict[SSAValue, str] = {}
        self._visible = outer.new_child(self._defined) if outer else ChainMap(self._defined)
        self._finder = SymbolFinder(program.first_sources, self._visible)
        self._sizes: dict[object, str] = {}
        self._declared: set[SSAValue] = set()
        self._shared = GraphProto(name=name)
        self._parts: list[_Part] = [self._shared]
        self._is_region = outer is not None
        for value in block.args:
            self._defined[value] = program.name(value, "argument")
            self._declare("input", self._defined[value], value_type(value))
        for op in block_ops(block):
            self._add(op)

    def write(self, graph: GraphProto, position: Position) -> None:
        sources = {
            name: source._replace(rest=for_rank(source.rest, position))
            for name, source in self._finder.sources.items()
        }
        rank = _Rank(position, graph, SizeWriter(graph, self._prefix, sources))
        for part in self._parts:
            graph.MergeFrom(part) if isinstance(part, GraphProto) else part(rank)

    def _per_rank(self, write: Callable[[_Rank], None]) -> None:
        self._shared = GraphProto()
        self._parts += [write, self._shared]

    def _declare(self, field: str, name: str, kind: ValueType) -> None:
        def write(rank: _Rank) -> None:
            getattr(rank.graph, field).append(value_info(name, for_rank(kind, rank.position)))

        if depends_on_rank(kind):
            self._per_rank(write)
        else:
            getattr(self._shared, field).append(value_info(name, kind))

    def _add(self, op: Op) -> None:
        for value in op.results:
            if type_of(value).sharding:
                raise op.error(
                    f"its type {value.type} still has a sharding; "
                    "run tp-shard or cp-shard to the end before writing ONNX"
                )
        if isinstance(op, OnnxOp | CustomOp):
            self._add_node(op)
        elif isinstance(op, ConstantOp):
            self._program.name_constant(op)
        elif isinstance(op, ShardOp) and self._program.devices is not None:
            self._program.names[op.y] = self._program.names[op.x]
        elif isinstance(op, ReturnOp):
            self._add_outputs(op)
        elif isinstance(op, DimsOp):
            [value] = op.results
            name = self._size(op, op.values, dtype_of(value), shape_of(value) == ())
            self._program.names[value] = name
        elif isinstance(op, EventOp):
            if op.action == "variable":  # An initializer gives an input its default.
                self._program.constants[self._program.names[op.operands[0]]] = op.attr("value")
        else:
            raise op.error("has no ONNX form for this target")

    def _size(self, op: Op, dims: tuple[Dim, ...], dtype: DType, scalar: bool) -> str:
        key = (dims, dtype, scalar)
        if key not in self._sizes:
            for dim in dims:
                self._finder.require(op, dim)
            name = self._sizes[key] = f"{self._prefix}dims_{len(self._sizes)}"
            self._per_rank(
                lambda rank: rank.sizes.write(name, for_rank(dims, rank.position), dtype, scalar)
            )
        return self._sizes[key]

    def _add_node(self, op: Op) -> None:
        program = self._program
        attributes = _with_defaults(op) if program.writes_defaults else op.attrs
        domain, _, kind = op.kind.rpartition("::")
        _check_utf8(op, (op.kind, *attributes))
        inputs = ["" if value is None else program.names[value] for value in op.inputs]
        if op.kind == "Loop":  # Its count and its condition are named even if they are left out.
            inputs += [""] * (2 - len(inputs))
        if (implied := shape_operand(op)) is not None:
            inputs.append(self._size(op, implied.values, DType.I64, scalar=False))
            attributes.pop("allowzero", None)
            if implied.allow_zero:
                attributes["allowzero"] = 1
        regions = {
            name: _BlockWriter(program, region.block, name, self._visible)
            for name, region in op.named_regions.items()
        }
        outputs = ["" if v.type == NONE else program.name(v, kind.lower()) for v in op.results]
        self._defined.update(zip(op.results, outputs, strict=True))
        fields: dict[str, Any] = {
            "op_type": kind,
            "domain": domain or None,
            "name": program.nodes.fresh(op.node_name or kind),
            "input": inputs,
            "output": outputs,
        }
        if program.devices is not None:
            fields["device_configurations"] = program.devices.of_node(op, program.names)

        def write(rank: _Rank) -> None:
            own = {name: for_rank(value, rank.position) for name, value in attributes.items()}
            node: NodeProto = rank.graph.node.add(**fields, attribute=self._attributes(op, own))
            for name, region in regions.items():
                body = node.attribute.add(name=name, type=AttributeProto.GRAPH).g
                region.write(body, rank.position)

        if regions or depends_on_rank(tuple(attributes.values())):
            self._per_rank(write)
        else:
            self._shared.node.add(**fields, attribute=self._attributes(op, attributes))
        if isinstance(op, CustomOp):
            program.domains.add(domain)
            self._declare_inner(op.results)
        elif kind == "Attention" and len(stated_dims(op.operands[0])) == 3:
            # Where ONNX's inference has lost the width of packed heads, it takes that for 0.
            self._declare_inner([v for v in op.operands[:3] if v in self._defined])

    def _attributes(self, op: Op, values: Mapping[str, Any]) -> list[AttributeProto]:
        if not values:
            return []
        known = signature_at(op.kind, self._program.opset) if isinstance(op, OnnxOp) else None
        try:
            # What this opset lacks has its default value, or a later opset had been chosen.
            return [
                attribute(name, value, known and known.attributes[name].kind.name)
                for name, value in sorted(values.items())
                if known is None or name in known.attributes
            ]
        except MeshwrightError as error:
            raise op.error(error.message) from None

    def _declare_inner(self, values: Sequence[SSAValue]) -> None:
        """State the types of node results, which readers cannot infer."""
        for value in values:
            returned = any(isinstance(use.operation, ReturnOp) for use in value.uses)
            name = self._defined[value]
            if name and not returned and dtype_of(value) and value not in self._declared:
                self._declared.add(value)
                self._declare("value_info", name, value_type(value))

    def _add_outputs(self, op: ReturnOp) -> None:
        program = self._program
        returned: set[str] = set()
        for value, name, kind in zip(op.operands, op.names, op.types, strict=True):
            source = program.names[value]
            if self._is_region:
                # A region's output must be the result of one of its own nodes.
                own = value in self._defined and isinstance(value.owner, Op)
                name = source if own and source not in returned else program.values.fresh(name)
                returned.add(name)
            if name != source:
                node = program.nodes.fresh("Identity")
                self._shared.node.add(op_type="Identity", name=node, input=[source], output=[name])
            self._declare("output", name, kind)


def _check_utf8(op: Op, names: Iterable[str | None]) -> None:
    """Refuse the names that must be written exactly. Any other is mended by `writable`."""
    for name in names:
        if name and name != writable(name):
            raise op.error(f"the name {quote(name)} is not valid UTF-8, as ONNX requires")
