"""Reading a model file without its external weights."""

from __future__ import annotations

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


def read_model(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.ModelProto.FromString(read_bytes(path, "the model"))
    except DecodeError:
        model = onnx.ModelProto()
    if not model.HasField("graph"):
        raise MeshwrightError("this is not an ONNX model, or it is cut short", Place(str(path)))
    return model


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
