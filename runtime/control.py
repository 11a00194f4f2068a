"""If, Loop and Scan whose bodies hold what onnxruntime cannot run, such as a collective."""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Final, TypeAlias

import numpy as np
import onnx

from ..base.dtypes import Array, DType
from ..base.errors import MeshwrightError, Place
from .backend import on_host
from .collectives import CollectiveCall, Execution
from .model import attributes, label
from .steps import ModelFile, RankStep, Values, run_steps, stored_in

_Run: TypeAlias = Generator[CollectiveCall, Array, list[Any]]


@dataclass
class Body:
    """A subgraph, cut into steps as a rank's graph is."""

    graph: onnx.GraphProto
    file: ModelFile
    steps: list[RankStep]

    def run(self, captured: Mapping[str, Any], arguments: Sequence[Any] = ()) -> _Run:
        values = {name: value for name, value in captured.items() if name not in self.file.own}
        values.update(zip((port.name for port in self.graph.input), arguments, strict=True))
        yield from run_steps(self.steps, self.file, values)
        return [self.file.value(port.name, values) for port in self.graph.output]

    def stack(self, index: int, turns: Sequence[Any], axis: int = 0) -> Array:
        """An output of all turns. Without a turn it has its declared shape, as in onnxruntime."""
        if turns:
            return np.stack([*map(on_host, turns)], axis)
        kind = self.graph.output[index].type.tensor_type
        empty = np.zeros([0, *(d.dim_value for d in kind.shape.dim)], DType(kind.elem_type).numpy)
        return np.moveaxis(empty, 0, axis)


def file_within(file: ModelFile, graph: onnx.GraphProto) -> ModelFile:
    """What the steps of a subgraph share: its own tensors and types, over those around it."""
    outer = file.model
    model = onnx.ModelProto(
        ir_version=outer.ir_version, opset_import=outer.opset_import, functions=outer.functions
    )
    model.graph.input.extend(outer.graph.input)
    for ports in (outer.graph.value_info, graph.input, graph.value_info, graph.output):
        model.graph.value_info.extend(ports)
    for scope in (outer.graph, graph):
        model.graph.sparse_initializer.extend(scope.sparse_initializer)
    for port in graph.input:
        if port.type.WhichOneof("value") not in (None, "tensor_type"):
            file.containers[port.name] = port.type
    own = stored_in(graph)
    return replace(file, model=model, stored=file.stored | own, own=frozenset(own))


@dataclass(kw_only=True)
class Control(RankStep):
    """One If, Loop or Scan, which pauses at each collective in its bodies."""

    bodies: dict[str, Body]

    def execute(self, file: ModelFile, values: Values) -> Execution:
        [node] = self.nodes
        operands = [file.value(name, values) for name in node.input]
        captured = {name: values[name] for name in self.reads if name in values}
        try:
            results = yield from RUNS[node.op_type](self, operands, captured)
        except (ValueError, LookupError) as error:
            message = f"{node.op_type} cannot run on these operands: {error}"
            raise MeshwrightError(message, Place(node=label(node))) from None
        for body in self.bodies.values():
            for name, port in zip(node.output[::-1], body.graph.output[::-1], strict=False):
                if port.type.WhichOneof("value") not in (None, "tensor_type"):
                    file.containers[name] = port.type
        values.update((name, y) for name, y in zip(node.output, results, strict=False) if name)
        return values


def _item(value: Any) -> Any:
    return np.asarray(on_host(value)).item()


def _if(step: Control, operands: list[Any], captured: Values) -> _Run:
    branch = step.bodies["then_branch" if _item(operands[0]) else "else_branch"]
    return (yield from branch.run(captured))


def _loop(step: Control, operands: list[Any], captured: Values) -> _Run:
    body, (limit, first), states = step.bodies["body"], [*operands, None][:2], operands[2:]
    shapes = [[1] * len(port.type.tensor_type.shape.dim) for port in body.graph.input[:2]]
    goes_on, turns = first is None or _item(first), list[list[Any]]()
    limit = np.inf if limit is None else _item(limit)
    while goes_on and len(turns) < limit:
        counter, condition = np.full(shapes[0], len(turns), np.int64), np.full(shapes[1], True)
        again, *results = yield from body.run(captured, [counter, condition, *states])
        goes_on, states = _item(again), results[: len(states)]
        turns.append(results[len(states) :])
    start = 1 + len(states)
    stacked = range(len(body.graph.output) - start)
    return [*states, *(body.stack(start + i, [turn[i] for turn in turns]) for i in stacked)]


def _scan(step: Control, operands: list[Any], captured: Values) -> _Run:
    body, attrs = step.bodies["body"], attributes(step.nodes[0])
    count = len(operands) - attrs["num_scan_inputs"]

    def option(name: str, index: int) -> int:
        return attrs[f"scan_{name}"][index] if f"scan_{name}" in attrs else 0

    states, turns = operands[:count], list[list[Any]]()
    inputs = [
        np.moveaxis(on_host(x), option("input_axes", i), 0) for i, x in enumerate(operands[count:])
    ]
    inputs = [x[::-1] if option("input_directions", i) else x for i, x in enumerate(inputs)]
    for slices in zip(*inputs, strict=True):
        results = yield from body.run(captured, [*states, *(np.array(x) for x in slices)])
        states = results[:count]
        turns.append(results[count:])
    for i in range(len(body.graph.output) - count):
        column = [turn[i] for turn in (turns[::-1] if option("output_directions", i) else turns)]
        states.append(body.stack(count + i, column, option("output_axes", i)))
    return states


RUNS: Final[Mapping[str, Callable[[Control, list[Any], Values], _Run]]] = {
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
}
