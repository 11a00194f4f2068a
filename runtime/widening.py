"""Computes a model's bf16 ops in f32."""

from __future__ import annotations

from typing import Final

import onnx
from onnx import TensorProto
from onnx.helper import make_node

from .model import set_nodes, subgraphs

_UNCHANGED: Final = frozenset(
    {"Cast", "CastLike", "Constant", "Gather", "Identity", "Shape", "TensorScatter"}
)
_TYPE_ATTRIBUTES: Final = frozenset({"dtype", "output_dtype", "softmax_precision"})


def widen(model: onnx.ModelProto, whole: onnx.GraphProto) -> onnx.ModelProto | None:
    """A model in which each bf16 op computes in f32 and rounds its results; None if it has none.

    This runs bf16 models on providers that have few bf16 kernels, as the CPU does. `model` is
    a piece of `whole`, whose declared types stand in where inference fails.
    """
    wide = onnx.shape_inference.infer_shapes(model)
    return wide if _widen_graph(wide.graph, _declared_bf16(whole)) else None


def _declared_bf16(graph: onnx.GraphProto) -> frozenset[str]:
    declared = (*graph.input, *graph.value_info, *graph.output)
    return frozenset(
        v.name for v in declared if v.type.tensor_type.elem_type == TensorProto.BFLOAT16
    )


def _widen_graph(graph: onnx.GraphProto, outer: frozenset[str]) -> bool:
    narrow = outer.union(
        _declared_bf16(graph),
        (t.name for t in graph.initializer if t.data_type == TensorProto.BFLOAT16),
    )
    nodes: list[onnx.NodeProto] = []
    changed = False
    for node in graph.node:
        inner = [_widen_graph(body, narrow) for body in subgraphs(node)]
        keep = bool(inner) or node.op_type in _UNCHANGED
        spelled = [node] if keep else _widen_node(node, narrow)
        changed |= any(inner) or len(spelled) > 1
        nodes.extend(spelled)
    set_nodes(graph, nodes)
    return changed


def _widen_node(node: onnx.NodeProto, narrow: frozenset[str]) -> list[onnx.NodeProto]:
    before: list[onnx.NodeProto] = []
    after: list[onnx.NodeProto] = []
    prefix = next(filter(None, node.output), "")
    for index, name in enumerate(node.input):
        if name in narrow:
            node.input[index] = f"{prefix}/wide_operand{index}"
            before.append(make_node("Cast", [name], [node.input[index]], to=TensorProto.FLOAT))
    for index, name in enumerate(node.output):
        if name in narrow:
            node.output[index] = f"{name}/wide"
            after.append(make_node("Cast", [node.output[index]], [name], to=TensorProto.BFLOAT16))
    for attribute in node.attribute:
        if attribute.name in _TYPE_ATTRIBUTES and attribute.i == TensorProto.BFLOAT16:
            attribute.i = TensorProto.FLOAT
        elif attribute.t.data_type == TensorProto.BFLOAT16:
            value = onnx.numpy_helper.to_array(attribute.t).astype("float32")
            attribute.t.CopyFrom(onnx.numpy_helper.from_array(value))
    return [*before, node, *after]
