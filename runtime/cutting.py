"""Cuts a graph into steps, wherever there is a node that onnxruntime cannot run."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
from onnx.helper import make_node

from ..base.dtypes import DType
from ..base.errors import MeshwrightError, Place
from .collectives import Collective
from .control import RUNS, Body, Control, file_within
from .model import all_nodes, attributes, label, reads, set_nodes, subgraphs
from .references import find_kernel
from .steps import Exchange, HostOp, ModelFile, RankStep, Segment, is_stored


@dataclass
class Cutter:
    """For the rank `index`. `devices` has its communicator's ranks, as `Collective.of` takes."""

    index: int
    devices: Mapping[int, int]
    rewritten: bool = False
    """Whether the steps hold other nodes than the file does."""

    def group(
        self, graph: onnx.GraphProto, file: ModelFile, boundaries: Collection[int] = ()
    ) -> list[RankStep]:
        """Steps that end at collectives, at reference ops, and before the nodes at `boundaries`."""
        steps: list[RankStep] = []
        dtypes = _stated_dtypes(file)
        segment: Segment | None = None
        for position, original in enumerate(graph.node):
            if position in boundaries:
                segment = None
            if is_stored(original):
                continue
            self.rewritten |= any([*map(_expand_within, subgraphs(original))])
            spelled = _expand(original)
            self.rewritten |= spelled is not None
            for node in spelled or [original]:
                if (step := self._own_step(position, node, file, dtypes)) is not None:
                    steps.append(step)
                    segment = None
                elif segment is None:
                    steps.append(segment := Segment(position, [node]))
                else:
                    segment.nodes.append(node)
        return steps

    def _own_step(
        self, position: int, node: onnx.NodeProto, file: ModelFile, dtypes: dict[str, DType]
    ) -> RankStep | None:
        if node.op_type == "DistCollective":
            collective = Collective.of(node, self.index, self.devices)
            return Exchange(position, [node], collective=collective)
        if kernel := find_kernel(node, dtypes):
            dtypes.update({n: dtypes.get(n, DType.UNKNOWN) for n in node.output})
            return HostOp(position, [node], kernel=kernel)
        inner = [each for graph in subgraphs(node) for each in all_nodes(graph)]
        exchanges = [each for each in inner if each.op_type == "DistCollective"]
        if node.domain or node.op_type not in RUNS:
            for each in exchanges:
                message = f"a collective inside {node.op_type} cannot be run"
                raise MeshwrightError(message, Place(node=label(each)))
        elif exchanges or any(find_kernel(each, dtypes) for each in inner):
            bodies = {a.name: self._body(a.g, file) for a in node.attribute if a.HasField("g")}
            return Control(position, [node], bodies=bodies)
        return None

    def _body(self, graph: onnx.GraphProto, outer: ModelFile) -> Body:
        steps = self.group(graph, file := file_within(outer, graph))
        connect(steps, [port.name for port in graph.output])
        return Body(graph, file, steps)


def connect(steps: Sequence[RankStep], outputs: Collection[str]) -> set[str]:
    """Tell each step what it reads, writes and frees. Return the names that no step computes."""
    needed = set(outputs)
    for step in reversed(steps):
        made = dict.fromkeys(name for node in step.nodes for name in node.output if name)
        used = dict.fromkeys(name for node in step.nodes for name in reads(node))
        step.reads = [name for name in used if name not in made]
        step.writes = [name for name in made if name in needed]
        step.frees = [name for name in (*step.reads, *made) if name not in needed]
        needed.difference_update(made)
        needed.update(step.reads)
    return needed


def _stated_dtypes(file: ModelFile) -> dict[str, DType]:
    graph = file.model.graph
    declared = (*graph.input, *graph.value_info, *graph.output)
    numbers = {value.name: value.type.tensor_type.elem_type for value in declared}
    numbers.update({name: tensor.data_type for name, tensor in file.stored.items()})
    return {name: DType(n) for name, n in numbers.items() if 0 < n < len(DType)}


def _expand_within(graph: onnx.GraphProto) -> bool:
    """Expand the nodes of a subgraph in place, and tell whether there were any."""
    changed = any([_expand_within(body) for node in graph.node for body in subgraphs(node)])  # noqa: C419
    spelled = [_expand(node) for node in graph.node]
    if any(spelled):
        pairs = zip(graph.node, spelled, strict=True)
        set_nodes(graph, [new for old, nodes in pairs for new in nodes or [old]])
    return changed or any(spelled)


def _expand(node: onnx.NodeProto) -> Sequence[onnx.NodeProto] | None:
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
