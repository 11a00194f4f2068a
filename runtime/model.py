"""Reading a model file without its external weights."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from ..base.dtypes import Array
from ..base.errors import MeshwrightError, Place
from ..base.files import read_bytes
from ..base.marks import check_side_file, mark_in
from ..base.strings import quote, writable
from .plan import Plan


def read_model(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.ModelProto.FromString(read_bytes(path, "the model"))
    except DecodeError:
        model = onnx.ModelProto()
    if not model.HasField("graph"):
        raise MeshwrightError("this is not an ONNX model, or it is cut short", Place(str(path)))
    # protobuf gives bytes for a name that is not UTF-8, and onnxruntime's binding fails on those.
    ports = [port.name for port in (*model.graph.input, *model.graph.output)]
    for name in map(os.fsdecode, (*ports, *{node.op_type for node in model.graph.node})):
        if name != writable(name):
            message = f"the name {quote(name)} is not valid UTF-8, as ONNX requires"
            raise MeshwrightError(message, Place(str(path)))
    return model


def read_rank(plan: Plan, index: int) -> onnx.ModelProto:
    """A rank's model, once it is known to belong to the plan, and its side file to it."""
    model = read_model(path := plan.ranks[index])
    if plan.marks and mark_in(model.metadata_props) != plan.marks.ranks[index]:
        raise plan.stranger(path, f"the model of rank {index}")
    for tensor in model.graph.initializer:
        if (mark := mark_in(tensor.metadata_props)) and (file := side_file(tensor, path)):
            check_side_file(file, mark, path, must_be_marked=plan.marks is not None)
    return model


def side_file(tensor: onnx.TensorProto, model: Path) -> Path | None:
    """The file that holds the tensor's elements, if the model's own does not."""
    entries = (entry for entry in tensor.external_data if entry.key == "location")
    return next((model.parent / os.fsdecode(entry.value) for entry in entries), None)


def read_tensor(tensor: onnx.TensorProto, folder: Path) -> Array:
    """The elements of an initializer. `tensor` is left as it is, so nothing stays in memory."""
    copy = onnx.TensorProto()
    copy.CopyFrom(tensor)
    try:
        return numpy_helper.to_array(copy, str(folder))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise MeshwrightError(f"cannot read the weight {tensor.name}: {error}") from None


def is_foreign(dtype: np.dtype[Any]) -> bool:
    """Whether this is one of the types that ml_dtypes adds to numpy, such as bf16."""
    return dtype.type.__module__ == "ml_dtypes"


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for inner in subgraphs(node):
            yield from all_nodes(inner)


def set_nodes(graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto]) -> None:
    """`nodes` may include the graph's own, so they are copied before those are cleared."""
    copies = onnx.GraphProto(node=nodes)
    graph.ClearField("node")
    graph.node.extend(copies.node)


def reads(node: onnx.NodeProto) -> list[str]:
    """The names that a node needs, with those that its subgraphs capture."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        local = {value.name for value in (*graph.input, *graph.initializer)}
        local.update(name for inner in graph.node for name in inner.output)
        needed = [name for inner in graph.node for name in reads(inner)]
        needed.extend(value.name for value in graph.output)
        names.extend(name for name in needed if name not in local)
    return names


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    """A node's attributes as Python values, with strings decoded."""
    values: dict[str, Any] = {
        each.name: helper.get_attribute_value(each) for each in node.attribute
    }
    return {k: v.decode(errors="replace") if isinstance(v, bytes) else v for k, v in values.items()}


def label(node: onnx.NodeProto) -> str:
    """What to call a node in a message."""
    return node.name or next(filter(None, node.output), node.op_type)
