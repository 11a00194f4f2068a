"""One rank: its graph cut into steps, and the running of them."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, Final

import numpy as np
import onnx

from ..base.errors import MeshwrightError, Place
from .backend import Backend
from .buffers import usable_memory
from .caches import Cache, Caches, Replays, keep_in_place
from .collectives import Execution
from .cutting import Cutter, connect
from .interface import Span
from .model import read_rank
from .plan import Plan
from .session import CPU, SessionSettings
from .steps import ModelFile, RankStep, Segment, Values, run_steps, stored_in

_ROOM: Final = 0.6
"""The part of the machine's memory that copies of the weights may take."""


class Rank:
    """Runs the model file of rank `index` of a plan."""

    def __init__(self, plan: Plan, index: int, settings: SessionSettings, backend: Backend) -> None:
        self.plan, self.index, path = plan, index, plan.ranks[index]
        model = read_rank(plan, index)
        self.graph = graph = model.graph
        containers = {v.name: v.type for v in graph.input if not v.type.HasField("tensor_type")}
        if settings.optimize is None and not _can_fold(graph, settings, len(plan.ranks)):
            settings = replace(settings, optimize=False)
        self.file = ModelFile(path, model, settings, backend, stored_in(graph), containers)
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
        cutter = Cutter(self.index, self.plan.communicator(self.index))
        try:
            steps = cutter.group(self.graph, self.file, boundaries)
        except MeshwrightError as error:
            raise self.located(error) from None
        inputs = (value.name for value in self.graph.input)
        sparse = (tensor.values.name for tensor in self.graph.sparse_initializer)
        for name in sorted(
            connect(steps, self.outputs).difference(self.file.stored, inputs, sparse)
        ):
            raise self.located(MeshwrightError(f"{name} is used before any node computes it"))
        for step in (step for step in steps if isinstance(step, Segment)):
            made = {name for node in step.nodes for name in node.output}
            step.in_place = {new: old for new, old in self.caches.inputs.items() if new in made}
        only = steps[0] if len(steps) == 1 else None
        if isinstance(only, Segment) and not (cutter.rewritten or boundaries or self.caches.inputs):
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
        yield from run_steps(self.steps, self.file, values)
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
                yield from run_steps([step], self.file, values)
        results = {name: self.file.value(name, values) for name in self.outputs}
        for name in results.keys() - self.caches.inputs.keys():
            if isinstance(results[name], np.ndarray):  # The next token may overwrite it.
                results[name] = results[name].copy()
        return results

    def close(self) -> None:
        self.steps = []

    def located(self, error: MeshwrightError) -> MeshwrightError:
        rank = f"rank {self.index}: " if len(self.plan.ranks) > 1 else ""
        place = Place(error.place.file or str(self.file.path), node=error.place.node)
        return type(error)(rank + error.message, place)


def _can_fold(graph: onnx.GraphProto, settings: SessionSettings, ranks: int) -> bool:
    """Whether the optimisers may copy the weights, which on a CPU they widen to 32 bits."""
    widened = 4 * ranks * sum(math.prod(tensor.dims) for tensor in graph.initializer)
    return settings.prepack and (settings.provider != CPU or widened <= _ROOM * usable_memory())
