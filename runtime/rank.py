"""One rank: its graph cut into steps, and the running of them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import onnx

from ..base.dtypes import DType
from ..base.errors import MeshwrightError, Place
from .collectives import Collective, CollectiveCall, Execution
from .model import all_nodes, label, read_model, reads, set_nodes, subgraphs
from .plan import Plan
from .references import expand, find_kernel
from .session import SessionSettings
from .steps import Exchange, HostOp, ModelFile, RankStep, Segment, Values


class Rank:
    """Runs the model file of rank `index` of a plan."""

    def __init__(self, plan: Plan, index: int, settings: SessionSettings) -> None:
        self.plan, self.index, path = plan, index, plan.ranks[index]
        model = read_model(path)
        self.graph = graph = model.graph
        stored = {tensor.name: tensor for tensor in graph.initializer}
        stored.update({n.output[0]: n.attribute[0].t for n in graph.node if _is_stored(n)})
        containers = {v.name: v.type for v in graph.input if not v.type.HasField("tensor_type")}
        self.file = ModelFile(path, model, settings, stored, containers)
        self.outputs = [value.name for value in graph.output]
        self.steps: list[RankStep] = []

    def prepare(self) -> None:
        """Cut the graph. This precedes the first run."""
        self.steps = self.cut()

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
        if isinstance(only, Segment) and not (rewritten or boundaries):
            only.whole_file = True
            only.reads = list(dict.fromkeys([*only.reads, *(v.name for v in self.graph.input)]))
        return steps

    def execute(self, feeds: Mapping[str, Any]) -> Execution:
        """Run on this rank's part of the feeds."""
        values = dict(feeds)
        try:
            for step in self.steps:
                yield from self.run_step(step, values)
                for name in step.frees:
                    values.pop(name, None)
            return {name: self.file.value(name, values) for name in self.outputs}
        except MeshwrightError as error:
            raise self.located(error) from None

    def run_step(self, step: RankStep, values: Values) -> Execution:
        """Add the results of one step to `values`."""
        if isinstance(step, Exchange):
            [node] = step.nodes
            operand = self.file.value(node.input[0], values)
            values[node.output[0]] = yield CollectiveCall(step.collective, operand)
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
            spelled = expand(original)
            rewritten |= spelled is not None
            for node in spelled or [original]:
                if node.op_type == "DistCollective":
                    collective = Collective.of(node, self.index, self.plan.devices)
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
            step.frees = [name for name in (*step.reads, *made) if name not in needed]
            needed.difference_update(made)
            needed.update(step.reads)
        inputs = (value.name for value in self.graph.input)
        sparse = (tensor.values.name for tensor in self.graph.sparse_initializer)
        for name in sorted(needed.difference(self.file.stored, inputs, sparse)):
            raise self.located(MeshwrightError(f"{name} is used before any node computes it"))


def _is_stored(node: onnx.NodeProto) -> bool:
    constant = node.op_type == "Constant" and not node.domain and len(node.output) == 1
    return constant and [attribute.name for attribute in node.attribute] == ["value"]


def _expand_within(graph: onnx.GraphProto) -> bool:
    """Expand the nodes of a subgraph in place, and tell whether there were any."""
    changed = any([_expand_within(body) for node in graph.node for body in subgraphs(node)])  # noqa: C419
    spelled = [expand(node) for node in graph.node]
    if any(spelled):
        pairs = zip(graph.node, spelled, strict=True)
        set_nodes(graph, [new for old, nodes in pairs for new in nodes or [old]])
    for node in all_nodes(graph):
        if node.op_type == "DistCollective":
            message = "a collective inside If, Loop or Scan cannot be run"
            raise MeshwrightError(message, Place(node=label(node)))
    return changed or any(spelled)
