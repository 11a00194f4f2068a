"""The pieces that a rank's graph is cut into."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper

from ..base.dtypes import DType
from ..base.errors import MeshwrightError, Place
from ..base.files import check_unchanged, version_of
from .backend import Backend, Program, on_host
from .collectives import Collective, CollectiveCall, Execution
from .model import all_nodes, attributes, label, read_tensor, side_file, subgraphs
from .references import Kernel
from .replay import Replay
from .session import MissingKernel, SessionSettings
from .widening import widen

Values: TypeAlias = dict[str, Any]


@dataclass
class ModelFile:
    """A rank's model as it was read, with what all its steps share."""

    path: Path
    model: onnx.ModelProto
    settings: SessionSettings
    backend: Backend
    stored: dict[str, onnx.TensorProto]
    """Initializers and Constant nodes, by name."""
    containers: dict[str, onnx.TypeProto]
    """The types of values that are not tensors."""
    own: frozenset[str] = frozenset()
    """In a subgraph, its own stored tensors, which hide outer values of the same names."""

    def __post_init__(self) -> None:
        # Files are opened on first use, by when another compilation may have replaced them.
        paths = {side_file(tensor, self.path) for tensor in self.stored.values()}
        self._sides = {path: version_of(path) for path in paths if path is not None}
        self._own = {self.path: version_of(self.path)}

    def check_unchanged(self, *, with_model: bool = False) -> None:
        check_unchanged(self._own | self._sides if with_model else self._sides)

    @cached_property
    def overridable(self) -> set[str]:
        """The stored tensors that are only the defaults of inputs."""
        return {value.name for value in self.model.graph.input if value.name in self.stored}

    def value(self, name: str, values: Mapping[str, Any]) -> Any:
        """A computed or fed value, or else the stored one. None for an omitted operand."""
        if name in values or name not in self.stored:
            return values.get(name)
        if self.stored[name].external_data:
            self.check_unchanged()
        return read_tensor(self.stored[name], self.path.parent)


def is_stored(node: onnx.NodeProto) -> bool:
    constant = node.op_type == "Constant" and not node.domain and len(node.output) == 1
    return constant and [attribute.name for attribute in node.attribute] == ["value"]


def stored_in(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    """The graph's initializers and Constant nodes, by name."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    return stored | {n.output[0]: n.attribute[0].t for n in graph.node if is_stored(n)}


@dataclass
class RankStep:
    """Consecutive nodes that run as one."""

    position: int
    """The index in the graph of the first node."""
    nodes: list[onnx.NodeProto]
    reads: list[str] = field(default_factory=list[str])
    """Everything that comes from outside the step, stored tensors included."""
    writes: list[str] = field(default_factory=list[str])
    """The results that are needed afterwards."""
    frees: list[str] = field(default_factory=list[str])
    """The names that no later step needs."""

    def run(self, file: ModelFile, values: Mapping[str, Any]) -> Values:
        raise NotImplementedError

    def execute(self, file: ModelFile, values: Values) -> Execution:
        """Add the results to `values`, with a pause at each collective."""
        values.update(self.run(file, values))
        yield from ()
        return values


def run_steps(steps: Sequence[RankStep], file: ModelFile, values: Values) -> Execution:
    for step in steps:
        yield from step.execute(file, values)
        for name in step.frees:
            values.pop(name, None)
    return values


@dataclass(kw_only=True)
class Exchange(RankStep):
    """A collective, which the transport runs."""

    collective: Collective

    def __post_init__(self) -> None:
        [node] = self.nodes
        self.operand: str = node.input[0]
        self.result: str = node.output[0]

    def execute(self, file: ModelFile, values: Values) -> Execution:
        operand = file.value(self.operand, values)
        values[self.result] = yield CollectiveCall(self.collective, operand)
        return values


@dataclass(kw_only=True)
class HostOp(RankStep):
    """One node that a numpy reference runs."""

    kernel: Kernel

    def run(self, file: ModelFile, values: Mapping[str, Any]) -> Values:
        [node] = self.nodes
        operands = [on_host(file.value(name, values)) for name in node.input]
        try:
            returned = self.kernel(attributes(node), *operands)
        except (ValueError, TypeError, LookupError) as error:
            message = f"{node.op_type} cannot run on these operands: {error}"
            raise MeshwrightError(message, Place(node=label(node))) from None
        results = returned if isinstance(returned, Sequence) else [returned]
        return {name: np.asarray(a) for name, a in zip(node.output, results, strict=False) if name}


@dataclass
class Segment(RankStep):
    """Nodes that onnxruntime runs.

    A stored tensor stays in its file for onnxruntime to map, unless `values` has one of that
    name: then it is fed like an input. Sessions are made on first use, when types are known.
    """

    whole_file: bool = False
    """Whether this is the entire model, which onnxruntime then reads as it lies on disk."""
    in_place: dict[str, str] = field(default_factory=dict[str, str])
    """The results that are written over an operand, each with that operand."""
    sessions: dict[object, Program] = field(default_factory=dict[object, Program])

    def run(self, file: ModelFile, values: Mapping[str, Any]) -> Values:
        return self._run_on(file, self._feeds(values))[1] if self.writes else {}

    def record(self, file: ModelFile, values: Mapping[str, Any]) -> tuple[Replay | None, Values]:
        """Run, and return with the results what runs it again, if anything can."""
        session, results = self._run_on(file, feeds := self._feeds(values))
        return Replay.of(session, feeds, results), results

    def _feeds(self, values: Mapping[str, Any]) -> Values:
        return {name: values[name] for name in self.reads if name in values}

    def _run_on(self, file: ModelFile, feeds: Values) -> tuple[Program, Values]:
        key = tuple(
            (name, getattr(value, "dtype", None), getattr(value, "ndim", None))
            for name, value in feeds.items()
        )
        if (session := self.sessions.get(key)) is None:
            session = self.sessions[key] = self._open(file, feeds)
            file.containers.update(session.container_types())
        return session, session.run(feeds, {new: feeds[old] for new, old in self.in_place.items()})

    def _open(self, file: ModelFile, feeds: Mapping[str, Any]) -> Program:
        folder, settings = file.path.parent, file.settings
        file.check_unchanged(with_model=self.whole_file)
        if settings.optimize is None and _quantizes(self.nodes, file.model):
            settings = replace(settings, optimize=False)
        try:
            model = file.path if self.whole_file else self._model(file, feeds)
            return file.backend.open(model, folder, settings)
        except MissingKernel:
            if (wider := widen(self._model(file, feeds), file.model.graph)) is None:
                raise
            return file.backend.open(wider, folder, settings)

    def _model(self, file: ModelFile, feeds: Mapping[str, Any]) -> onnx.ModelProto:
        model = onnx.ModelProto(ir_version=max(file.model.ir_version, 4))
        model.opset_import.extend(file.model.opset_import)
        model.functions.extend(file.model.functions)
        graph = model.graph
        graph.name = f"from_node_{self.position}"
        graph.node.extend(self.nodes)
        for name in self.reads:
            if name in file.containers:
                graph.input.add(name=name, type=file.containers[name])
            elif name in feeds:
                dtype, shape = DType.of(feeds[name].dtype), [None] * feeds[name].ndim
                if name in file.stored and name not in file.overridable:
                    shape = list(file.stored[name].dims)  # Some ops need a weight's shape.
                graph.input.append(helper.make_tensor_value_info(name, int(dtype), shape))
            elif name in file.stored:
                graph.initializer.append(file.stored[name])
                graph.initializer[-1].name = name
        sparse = file.model.graph.sparse_initializer
        graph.sparse_initializer.extend(t for t in sparse if t.values.name in self.reads)
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in self.writes)
        _state_widths(graph, file.model.graph)
        return model


def _quantizes(nodes: Sequence[onnx.NodeProto], model: onnx.ModelProto) -> bool:
    """onnxruntime's optimisers would change how such nodes round, by percents with 4 bits."""
    called = (node for function in model.functions for node in function.node)
    graph = onnx.GraphProto(node=[*nodes, *called])
    return any(str(node.op_type).lower().endswith("quantizelinear") for node in all_nodes(graph))


def _state_widths(segment: onnx.GraphProto, whole: onnx.GraphProto) -> None:
    """Keep the declared widths of packed heads. ONNX's inference takes an unknown one for 0."""
    nodes = (node for node in segment.node if node.op_type == "Attention" and not node.domain)
    names = {name for node in nodes for name in node.input[:3]}
    ports = {port.name: port for port in (*segment.input, *segment.output)} if names else {}
    for info in (*whole.input, *whole.value_info, *whole.output) if names else ():
        kind = info.type.tensor_type
        if info.name in names and len(kind.shape.dim) == 3:
            shape = [None, None, kind.shape.dim[2].dim_value or None]
            port = ports[info.name] if info.name in ports else segment.value_info.add()
            port.CopyFrom(helper.make_tensor_value_info(info.name, kind.elem_type, shape))


@dataclass(kw_only=True)
class SharedSession(Segment):
    """A segment that runs in the session of an earlier one."""

    first: Segment

    def run(self, file: ModelFile, values: Mapping[str, Any]) -> Values:
        if any(name in file.containers for name in (*self.reads, *self.first.reads)):
            return super().run(file, values)
        pairs = zip(self.reads, self.first.reads, strict=True)
        renamed = {old: values[new] for new, old in pairs if new in values}
        try:
            results = self.first.run(file, renamed)
        except MeshwrightError:
            return super().run(file, values)  # The message then names this segment's own node.
        for new, old in zip(self.writes, self.first.writes, strict=True):
            if old in file.containers:
                file.containers[new] = file.containers[old]
        return {new: results[old] for new, old in zip(self.writes, self.first.writes, strict=True)}


def _structure(segment: Segment, file: ModelFile, moved: Collection[str]) -> object:
    """Equal for segments that compute the same function of their feeds."""
    numbers: dict[str, int] = {"": 0}

    def numbered(names: Sequence[str]) -> tuple[int, ...]:
        return tuple(numbers.setdefault(name, len(numbers)) for name in names)

    def operand(name: str) -> object:
        tensor = file.stored.get(name)
        if tensor is None:
            return None
        if name in file.overridable or not (name in moved or tensor.raw_data):
            return name
        return tensor.data_type, tuple(tensor.dims), None if name in moved else tensor.raw_data

    nodes = tuple(
        (
            (node.domain, node.op_type, node.overload),
            tuple(attribute.SerializeToString() for attribute in node.attribute),
            numbered(node.input),
            numbered(node.output),
        )
        for node in segment.nodes
    )
    return nodes, numbered(segment.reads), numbered(segment.writes), *map(operand, segment.reads)


def _is_shareable(segment: Segment) -> bool:
    """Subgraphs capture values by name, and a session holds the state of its random ops."""
    random = ("Random", "Bernoulli", "Dropout", "Multinomial")
    return not any(n.op_type.startswith(random) or any(subgraphs(n)) for n in segment.nodes)


def share_sessions(
    steps: Sequence[RankStep], file: ModelFile, moved: Collection[str]
) -> list[RankStep]:
    """Let segments that differ only in names share a session.

    Every session has its own threads, and a streamed model has a few segments for each layer.
    `moved` are the stored tensors that are fed to sessions instead of being part of them.
    """
    if file.model.graph.sparse_initializer:
        return list(steps)
    firsts: dict[object, Segment] = {}
    shared: list[RankStep] = []
    for step in steps:
        if isinstance(step, Segment) and _is_shareable(step):
            first = firsts.setdefault(_structure(step, file, moved), step)
            if first is not step:
                step = SharedSession(
                    step.position, step.nodes, step.reads, step.writes, step.frees, first=first
                )
        shared.append(step)
    return shared
