"""One rank: its graph cut into steps, and the running of them."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, Final

import numpy as np
import onnx
from onnx.helper import make_node

from ..base.dtypes import DType
from ..base.errors import MeshwrightError, Place
from .backend import Backend
from .buffers import usable_memory
from .caches import Cache, Caches, Replays, keep_in_place
from .collectives import Collective, CollectiveCall, Execution
from .interface import Span
from .model import all_nodes, attributes, label, read_rank, reads, set_nodes, subgraphs
from .plan import Plan
from .references import find_kernel
from .session import CPU, SessionSettings
from .steps import Exchange, HostOp, ModelFile, RankStep, Segment, Values

_ROOM: Final = 0.6
"""The part of the machine's memory that copies of the weights may take."""


class Rank:
    """Runs the model file of rank `index` of a plan."""

    def __init__(self, plan: Plan, index: int, settings: SessionSettings, backend: Backend) -> None:
        self.plan, self.index, path = plan, index, plan.ranks[index]
        model = read_rank(plan, index)
        self.graph = graph = model.graph
        stored = {tensor.name: tensor for tensor in graph.initializer}
        stored.update({n.output[0]: n.attribute[0].t for n in graph.node if _is_stored(n)})
        containers = {v.name: v.type for v in graph.input if not v.type.HasField("tensor_type")}
        if settings.optimize is None and not _can_fold(graph, settings, len(plan.ranks)):
            settings = replace(settings, optimize=False)
        self.file = ModelFile(path, model, settings, backend, stored, containers)
        self.outputs = [value.name for value in graph.output]
        self.steps: list[RankStep] = []
        self.caches = Caches()

    def prepare(self) -> None:
        """Cut the graph. This precedes the first run."""
        self.steps = self.cut()

    def keep_in_place(self, states: Mapping[str, str]) -> None:
        """Stop copying the KV caches among these outputs and inputs, where the graph allows."""
        self.caches = keep_in_place(self.file.model, states)
        if self.caches.inputs:
            self.prepare()

    def expect(self, spans: Mapping[str, Span]) -> None:
        """Be told the sizes of named dims in the runs to come. onnxruntime takes any."""

    def cut(self, boundaries: Collection[int] = ()) -> list[RankStep]:
        """Steps that end at collectives, at reference ops, and before the nodes at `boundaries`.

        Without boundaries, a model that needs no cut is left for onnxruntime to read by path.
        """
        try:
            steps, rewritten = self._group(boundaries)
        except MeshwrightError as error:
            raise self.located(error) from None
        self._connect(steps)
        only = steps[0] if len(steps) == 1 else None
        if isinstance(only, Segment) and not (rewritten or boundaries or self.caches.inputs):
            only.whole_file = True
            only.reads = list(dict.fromkeys([*only.reads, *(v.name for v in self.graph.input)]))
        return steps

    def execute(self, feeds: Mapping[str, Any]) -> Execution:
        """Run on this rank's part of the feeds."""
        values, caches = dict(feeds), self.caches
        try:
            if not caches.inputs:
                return (yield from self._run_steps(values))
            replays = caches.replays(values)
            length = caches.unwrap(values, self.file.backend)
            is_token = caches.coming == 1
            results = (
                yield from self._replay(values, replays) if is_token else self._run_steps(values)
            )
            return results | {n: Cache(results[n], length, replays) for n in caches.inputs}
        except MeshwrightError as error:
            raise self.located(error) from None

    def _run_steps(self, values: Values) -> Execution:
        for step in self.steps:
            yield from self.run_step(step, values)
            for name in step.frees:
                values.pop(name, None)
        return {name: self.file.value(name, values) for name in self.outputs}

    def _replay(self, values: Values, replays: Replays) -> Execution:
        """As `_run_steps`, with each session left bound to its tensors for the next token."""
        for number, step in enumerate(self.steps):
            if (replay := replays.get(number)) and (results := replay.run(values)):
                values.update(results)
            elif number not in replays and isinstance(step, Segment) and step.writes:
                replays[number], results = step.record(self.file, values)
                values.update(results)
            else:
                replays[number] = None
                yield from self.run_step(step, values)
                for name in step.frees:
                    values.pop(name, None)
        results = {name: self.file.value(name, values) for name in self.outputs}
        for name in results.keys() - self.caches.inputs.keys():
            if isinstance(results[name], np.ndarray):  # The next token may overwrite it.
                results[name] = results[name].copy()
        return results

    def run_step(self, step: RankStep, values: Values) -> Execution:
        """Add the results of one step to `values`."""
        if isinstance(step, Exchange):
            operand = self.file.value(step.operand, values)
            values[step.result] = yield CollectiveCall(step.collective, operand)
        else:
            values.update(step.run(self.file, values))
        return values

    def close(self) -> None:
        self.steps = []

    def located(self, error: MeshwrightError) -> MeshwrightError:
        rank = f"rank {self.index}: " if len(self.plan.ranks) > 1 else ""
        place = Place(error.place.file or str(self.file.path), node=error.place.node)
        return type(error)(rank + error.message, place)

    def _group(self, boundaries: Collection[int]) -> tuple[list[RankStep], bool]:
        steps: list[RankStep] = []
        dtypes, rewritten = self._stated_dtypes(), False
        segment: Segment | None = None
        for position, original in enumerate(self.graph.node):
            if position in boundaries:
                segment = None
            if _is_stored(original):
                continue
            rewritten |= any([*map(_expand_within, subgraphs(original))])
            spelled = _expand(original)
            rewritten |= spelled is not None
            for node in spelled or [original]:
                if node.op_type == "DistCollective":
                    collective = Collective.of(node, self.index, self.plan.communicator(self.index))
                    steps.append(Exchange(position, [node], collective=collective))
                    segment = None
                elif kernel := find_kernel(node, dtypes):
                    steps.append(HostOp(position, [node], kernel=kernel))
                    dtypes.update({n: dtypes.get(n, DType.UNKNOWN) for n in node.output})
                    segment = None
                elif segment is None:
                    steps.append(segment := Segment(position, [node]))
                else:
                    segment.nodes.append(node)
        return steps, rewritten

    def _stated_dtypes(self) -> dict[str, DType]:
        graph = self.graph
        declared = (*graph.input, *graph.value_info, *graph.output)
        numbers = {value.name: value.type.tensor_type.elem_type for value in declared}
        numbers.update({name: tensor.data_type for name, tensor in self.file.stored.items()})
        return {name: DType(n) for name, n in numbers.items() if 0 < n < len(DType)}

    def _connect(self, steps: list[RankStep]) -> None:
        needed = set(self.outputs)
        for step in reversed(steps):
            made = dict.fromkeys(name for node in step.nodes for name in node.output if name)
            used = dict.fromkeys(name for node in step.nodes for name in reads(node))
            step.reads = [name for name in used if name not in made]
            step.writes = [name for name in made if name in needed]
            if isinstance(step, Segment):
                step.in_place = {new: old for new, old in self.caches.inputs.items() if new in made}
            step.frees = [name for name in (*step.reads, *made) if name not in needed]
            needed.difference_update(made)
            needed.update(step.reads)
        inputs = (value.name for value in self.graph.input)
        sparse = (tensor.values.name for tensor in self.graph.sparse_initializer)
        for name in sorted(needed.difference(self.file.stored, inputs, sparse)):
            raise self.located(MeshwrightError(f"{name} is used before any node computes it"))


def _can_fold(graph: onnx.GraphProto, settings: SessionSettings, ranks: int) -> bool:
    """Whether the optimisers may copy the weights, which on a CPU they widen to 32 bits."""
    widened = 4 * ranks * sum(math.prod(tensor.dims) for tensor in graph.initializer)
    return settings.prepack and (settings.provider != CPU or widened <= _ROOM * usable_memory())


def _is_stored(node: onnx.NodeProto) -> bool:
    constant = node.op_type == "Constant" and not node.domain and len(node.output) == 1
    return constant and [attribute.name for attribute in node.attribute] == ["value"]


def _expand_within(graph: onnx.GraphProto) -> bool:
    """Expand the nodes of a subgraph in place, and tell whether there were any."""
    changed = any([_expand_within(body) for node in graph.node for body in subgraphs(node)])  # noqa: C419
    spelled = [_expand(node) for node in graph.node]
    if any(spelled):
        pairs = zip(graph.node, spelled, strict=True)
        set_nodes(graph, [new for old, nodes in pairs for new in nodes or [old]])
    for node in all_nodes(graph):
        if node.op_type == "DistCollective":
            message = "a collective inside If, Loop or Scan cannot be run"
            raise MeshwrightError(message, Place(node=label(node)))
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
