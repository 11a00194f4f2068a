"""Spares onnxruntime transposing a stored matrix at every run, as a torch Linear would have it.

Its optimiser would do that too, but cannot be had without the rewrites that change results.
"""

from __future__ import annotations

from copy import deepcopy
from typing import Final

import onnx
from onnx import helper

from .model import attributes, reads, set_nodes

_CONTRIB: Final = "com.microsoft"


def multiplying_as_stored(source: onnx.ModelProto) -> onnx.ModelProto | None:
    """A copy in which each MatMul by a transposed f32 weight reads the weight; None if none is."""
    graph = source.graph
    matrices = {t.name for t in graph.initializer if len(t.dims) == 2 and t.data_type == t.FLOAT}
    stored = {
        node.output[0]: node.input[0]
        for node in graph.node
        if _is(node, "Transpose", operands=1)
        and node.input[0] in matrices
        and attributes(node).get("perm", [1, 0]) == [1, 0]
    }
    products = [
        index
        for index, node in enumerate(graph.node)
        if _is(node, "MatMul", operands=2) and node.input[1] in stored
    ]
    if not products:
        return None
    model = deepcopy(source)
    nodes = model.graph.node
    for node in (nodes[index] for index in products):
        node.op_type, node.domain, node.input[1] = "FusedMatMul", _CONTRIB, stored[node.input[1]]
        node.attribute.append(helper.make_attribute("transB", 1))
    unread = stored.keys() - {name for node in nodes for name in reads(node)}
    unread -= {value.name for value in graph.output}
    set_nodes(model.graph, [node for node in nodes if unread.isdisjoint(node.output)])
    if all(opset.domain != _CONTRIB for opset in model.opset_import):
        model.opset_import.add(domain=_CONTRIB, version=1)
    return model


def _is(node: onnx.NodeProto, kind: str, *, operands: int) -> bool:
    return (node.domain, node.op_type, len(node.input), len(node.output)) == ("", kind, operands, 1)
