"""TensorRT's Attention, spelled with the standard op."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx
from onnx.helper import make_node

from ...base.errors import MeshwrightError, Place
from ..model import attributes, label


def expand(node: onnx.NodeProto) -> Sequence[onnx.NodeProto] | None:
    """The standard nodes that do the work of a TensorRT Attention. None for any other node.

    With `nb_rank`, each rank brings an equal, consecutive part of the sequence.
    A mask has the rank's own rows and every column. `is_causal` counts in the whole sequence.
    """
    if node.op_type != "Attention" or node.domain not in ("", "trt"):
        return None
    attrs = attributes(node)
    plain = {k: v for k, v in attrs.items() if not k.startswith("TRT_") and k != "nb_rank"}
    if not node.domain and len(plain) == len(attrs):
        return None
    if attrs.get("TRT_normalization_op", "softmax") != "softmax":
        message = "there is no reference for Attention without a softmax"
        raise MeshwrightError(message, Place(node=label(node)))
    ranks = attrs.get("nb_rank", 1)
    if ranks == 1:
        return [make_node("Attention", node.input, node.output, node.name, **plain)]

    nodes: list[onnx.NodeProto] = []
    perm = [1, 0, 2] if "q_num_heads" in attrs else [2, 1, 0, 3]

    def along_sequence(source: str, result: str, kind: str, reduction: str = "none") -> str:
        sent, received = f"{result}/sent", f"{result}/received"
        how: dict[str, Any] = {"collective_operation": kind, "reduce_op": reduction}
        nodes.append(make_node("Transpose", [source], [sent], perm=perm))
        nodes.append(make_node("DistCollective", [sent], [received], nb_rank=ranks, **how))
        nodes.append(make_node("Transpose", [received], [result], perm=perm))
        return result

    inputs, result, causal = list(node.input), node.output[0], attrs.get("is_causal")
    for index in (0, 1, 2) if causal else (1, 2):
        inputs[index] = along_sequence(inputs[index], f"{result}/whole{index}", "all_gather")
    whole = f"{result}/whole" if causal else result
    nodes.append(make_node("Attention", inputs, [whole], node.name, **plain))
    if causal:  # The ranks' results are equal, so their maximum only picks each rank's rows.
        along_sequence(whole, result, "reduce_scatter", "max")
    return nodes
