"""The source model as plain data: graphs and functions, with their nodes in a runnable order."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    NodeDeviceConfigurationProto,
    NodeProto,
    OperatorSetIdProto,
    TypeProto,
)

from ...base.errors import MeshwrightError, Place
from ...base.weights import Weight
from ...ir.types import ValueType
from .declared import declared_type, text
from .limits import MAX_NESTING
from .tensors import TensorReader

FunctionKey: TypeAlias = tuple[str, str, str]
"""Domain, name and overload."""


@dataclass(frozen=True)
class Reference:
    """An attribute that takes its value from the call of the enclosing function."""

    name: str


@dataclass(slots=True)
class SourceNode:
    key: FunctionKey
    name: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    reads: list[str]
    """Its inputs, and the outer values that its subgraphs use."""
    devices: Sequence[NodeDeviceConfigurationProto] = ()

    @property
    def label(self) -> str:
        return self.name or next(filter(None, self.outputs), self.key[1])


@dataclass(eq=False)
class Body:
    """A graph, a subgraph or the body of a function."""

    inputs: dict[str, ValueType | None]
    outputs: list[tuple[str, ValueType | None]]
    initializers: dict[str, Weight]
    nodes: list[SourceNode]
    hints: dict[str, TypeProto] = field(default_factory=dict[str, TypeProto])
    captured: list[str] = field(default_factory=list[str])
    """The names that it reads and does not define."""


@dataclass(frozen=True)
class SourceFunction:
    body: Body
    opsets: dict[str, int]
    defaults: dict[str, Any]


Functions: TypeAlias = Mapping[FunctionKey, SourceFunction]


def domain_name(domain: str | bytes) -> str:
    return "" if domain == "ai.onnx" else text(domain)


def read_opsets(entries: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {domain_name(entry.domain): entry.version for entry in entries}


def at(error: MeshwrightError, label: str) -> MeshwrightError:
    """`error`, placed at a node or a tensor unless it has a place."""
    if error.place.node is None:
        error.place = Place(error.place.file, node=label)
    return error


class SourceReader:
    def __init__(self, tensors: TensorReader) -> None:
        self.tensors = tensors

    def graph(self, proto: GraphProto, depth: int = 0) -> Body:
        if depth > MAX_NESTING:
            raise MeshwrightError(f"subgraphs are nested more than {MAX_NESTING} deep")
        initializers: dict[str, Weight] = {}
        name = ""
        try:
            for dense in proto.initializer:
                name = text(dense.name)
                initializers[name] = self.tensors.read(dense)
            for sparse in proto.sparse_initializer:
                name = text(sparse.values.name)
                initializers[name] = self.tensors.read_sparse(sparse)
        except MeshwrightError as error:
            raise at(error, name) from None
        body = Body(
            {text(info.name): declared_type(info.type) for info in proto.input},
            [(text(info.name), declared_type(info.type)) for info in proto.output],
            initializers,
            [self._node(node, depth) for node in proto.node],
            {text(info.name): info.type for info in (*proto.value_info, *proto.output)},
        )
        if len(body.inputs) != len(proto.input):
            raise MeshwrightError("two inputs of a graph have the same name")
        return _ordered(body)

    def function(self, proto: FunctionProto) -> SourceFunction:
        inputs: dict[str, ValueType | None] = dict.fromkeys(map(text, proto.input))
        nodes = [self._node(node, 0) for node in proto.node]
        body = Body(inputs, [(text(name), None) for name in proto.output], {}, nodes)
        defaults = {text(a.name): self._attribute(a, 0) for a in proto.attribute_proto}
        return SourceFunction(_ordered(body), read_opsets(proto.opset_import), defaults)

    def _node(self, proto: NodeProto, depth: int) -> SourceNode:
        key = (domain_name(proto.domain), text(proto.op_type), text(proto.overload))
        inputs = [*map(text, proto.input)]
        node = SourceNode(key, text(proto.name), inputs, [*map(text, proto.output)], {}, inputs)
        if proto.device_configurations:  # Its ops are found again by their name.
            node.name, node.devices = node.label, proto.device_configurations
        try:
            for attribute in proto.attribute:
                value = node.attributes[text(attribute.name)] = self._attribute(attribute, depth)
                if isinstance(value, Body):
                    node.reads = [*node.reads, *value.captured]
        except MeshwrightError as error:
            raise at(error, node.label) from None
        return node

    def _attribute(self, proto: AttributeProto, depth: int) -> Any:
        if proto.ref_attr_name:
            return Reference(text(proto.ref_attr_name))
        match proto.type:
            case AttributeProto.INT:
                return proto.i
            case AttributeProto.INTS:
                return tuple(proto.ints)
            case AttributeProto.TENSOR:
                return self.tensors.read(proto.t)
            case AttributeProto.FLOAT:
                return proto.f
            case AttributeProto.FLOATS:
                return tuple(proto.floats)
            case AttributeProto.STRING:
                return text(proto.s)
            case AttributeProto.STRINGS:
                return tuple(map(text, proto.strings))
            case AttributeProto.GRAPH:
                return self.graph(proto.g, depth + 1)
            case AttributeProto.TENSORS:
                return tuple(map(self.tensors.read, proto.tensors))
            case AttributeProto.SPARSE_TENSOR:
                return self.tensors.read_sparse(proto.sparse_tensor)
            case AttributeProto.TYPE_PROTO:
                return declared_type(proto.tp)
            case AttributeProto.TYPE_PROTOS:
                return tuple(map(declared_type, proto.type_protos))
            case _:
                kind = AttributeProto.AttributeType.Name(proto.type).lower()
                raise MeshwrightError(f'attribute "{text(proto.name)}" has unsupported type {kind}')


def _ordered(body: Body) -> Body:
    """Sort the nodes so that definitions come first, moving as few as possible."""
    given = {"", *body.inputs, *body.initializers}
    definers: dict[str, SourceNode] = {}
    for node in body.nodes:
        for name in filter(None, node.outputs):
            if name in definers or name in given:
                raise MeshwrightError(f'"{name}" is defined twice', Place(node=node.label))
            definers[name] = node
    reads = [name for node in body.nodes for name in node.reads]
    reads += [name for name, _ in body.outputs]
    body.captured = [n for n in dict.fromkeys(reads) if n not in definers and n not in given]
    body.nodes = _sorted(body.nodes, definers)
    return body


def _sorted(nodes: Sequence[SourceNode], definers: dict[str, SourceNode]) -> list[SourceNode]:
    done: dict[int, SourceNode] = {}
    for root in nodes:
        path = {} if id(root) in done else {id(root): (root, iter(root.reads))}
        while path:
            node, reads = next(reversed(path.values()))
            for name in reads:
                if (source := definers.get(name)) is None or id(source) in done:
                    continue
                if id(source) in path:
                    message = f'the graph has a cycle: "{name}" depends on itself'
                    raise MeshwrightError(message, Place(node=node.label))
                path[id(source)] = (source, iter(source.reads))
                break
            else:
                done[id(node)] = path.popitem()[1][0]
    return list(done.values())
