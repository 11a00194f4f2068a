"""A rank that runs as one TensorRT engine, with its collectives inside."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
from onnx import TensorProto, helper

from ...base.errors import MeshwrightError
from ..backend import on_host
from ..collectives import Collective, Execution, Transport
from ..interface import Port, Span
from ..model import all_nodes, attributes
from ..plan import Plan
from ..rank import Rank
from ..session import SessionSettings
from ..tensorrt_builder import SIZE_INPUT
from .context import Context
from .cuda import CudaBackend
from .device import Gpu
from .engines import BuildError, engine_for, engines_for
from .nccl import OverNccl, check_roll, roll_call
from .profile import Profile


def fed_ports(graph: onnx.GraphProto) -> list[Port]:
    stored = {tensor.name for tensor in graph.initializer}
    return [Port.of(value) for value in graph.input if value.name not in stored]


def groups_of(plan: Plan, index: int, graph: onnx.GraphProto) -> list[tuple[int, ...]]:
    """The groups of ranks that a rank works with, in the order of their first use."""
    devices, groups = plan.communicator(index), dict[tuple[int, ...], None]()
    for node in all_nodes(graph):
        if node.op_type == "DistCollective":
            groups[Collective.of(node, index, devices).group] = None
        elif node.op_type == "Attention" and attributes(node).get("nb_rank", 1) > 1:
            groups[tuple(devices.values())] = None
    return list(groups)


def communicator_order(plan: Plan, index: int) -> tuple[int, ...]:
    """The ranks of a stage, in the order of their numbers in its communicator."""
    devices = plan.communicator(index)
    if sorted(devices) != [*range(len(devices))]:
        raise plan.error(f'"devices" is {list(devices)}, but a communicator counts from 0')
    return tuple(devices[number] for number in range(len(devices)))


class EngineRank(Rank):
    """The engine is built at the first run, and again if the feeds outgrow its profile."""

    def __init__(self, plan: Plan, index: int, gpu: Gpu, transport: Transport) -> None:
        super().__init__(plan, index, SessionSettings(), CudaBackend(gpu))
        self._gpu, self._transport = gpu, transport
        self._stage = communicator_order(plan, index)
        self._profile = Profile(fed_ports(self.graph))
        self._dtypes = {value.name: Port.of(value).dtype for value in self.graph.output}
        memory = plan.memory_of(index)
        self._budget: int | None = memory.tensorrt_weight_streaming_budget if memory else None
        self._communicator: int | None = None
        self._context: Context | None = None
        self._built_for: dict[str, Any] = {}

    def prepare(self) -> None:
        groups = groups_of(self.plan, self.index, self.graph)
        if isinstance(self._transport, OverNccl) and any(self._of_stage(bool(groups))):
            self._communicator = self._transport.communicator(self._stage).handle
            self._check_groups(groups)

    def keep_in_place(self, states: Mapping[str, str]) -> None:
        """The engine appends to its caches itself, and they stay on the GPU."""

    def expect(self, spans: Mapping[str, Span]) -> None:
        self._profile.expect(spans)

    def execute(self, feeds: Mapping[str, Any]) -> Execution:
        yield from ()
        try:
            for name in self.file.overridable.intersection(feeds):
                raise MeshwrightError(f"{name} cannot be fed: TensorRT builds its default in")
            self._gpu.select()
            self._profile.cover(feeds)
            # This also finds a rank that has gone, for which the engine would wait for ever.
            if any(self._of_stage(self._profile.request() != self._built_for)):
                self._load(feeds)
            assert self._context is not None
            results = self._context.run(feeds)
        except MeshwrightError as error:
            raise self.located(error) from None
        for name, dtype in self._dtypes.items():
            if dtype is not None and results[name].dtype != dtype.numpy:
                results[name] = on_host(results[name]).astype(dtype.numpy)
        return results

    def close(self) -> None:
        self._gpu.wait()
        self._context = None

    def _load(self, feeds: Mapping[str, Any]) -> None:
        self.close()
        self._built_for = {}
        self.file.check_unchanged(with_model=True)
        while True:
            shapes = self._profile.request()
            request = self._request(shapes) | {"streams_weights": self._budget is not None}
            try:
                [engine] = engines_for([(self.file.path, request)], self._of_stage)
                break
            except BuildError as error:
                names = [
                    f.removeprefix(SIZE_INPUT) for f in error.faults if f.startswith(SIZE_INPUT)
                ]
                if not names:
                    raise
                self._profile.size_inputs |= {name: on_host(feeds[name]).size for name in names}
                self._profile.cover(feeds)
        self._context = Context(engine, self._gpu, self._communicator, self._budget)
        self._built_for = shapes

    def _check_groups(self, groups: list[tuple[int, ...]]) -> None:
        """One release of TensorRT sums over all ranks, whatever a collective's group."""
        numbers = [[self._stage.index(rank) for rank in group] for group in groups]
        with TemporaryDirectory(prefix="meshwright-") as folder:
            path = Path(folder, "m.onnx")
            path.write_bytes(roll_call_model(numbers, len(self.plan.ranks)).SerializeToString())
            engine = engine_for(path, self._request({"shapes": {}, "values": {}}))
        self._of_stage(True)
        context = Context(engine, self._gpu, self._communicator)
        sums = context.run({"own": roll_call(self.index, len(self.plan.ranks))})
        for position, group in enumerate(groups):
            advice = "use another release of TensorRT, or a mesh of one axis"
            check_roll(group, on_host(sums[f"sum{position}"]), advice)

    def _request(self, shapes: dict[str, Any]) -> dict[str, Any]:
        return shapes | {"device": self._gpu.index, "gpu": self._gpu.name}

    def _of_stage(self, value: bool) -> list[bool]:
        return self._transport.share({self.index: value}, self._stage)


def roll_call_model(groups: list[list[int]], size: int) -> onnx.ModelProto:
    """It sums its input over each group. `groups` has numbers in the communicator."""
    nodes = [helper.make_node("Neg", ["own"], ["alone"])]  # A rank may be in no group.
    for position, group in enumerate(groups):
        how: dict[str, Any] = {"collective_operation": "all_reduce", "reduce_op": "sum", "root": -1}
        how |= {"nb_rank": len(group), "groups": group, "group_size": len(group)}
        nodes.append(
            helper.make_node("DistCollective", ["own"], [f"sum{position}"], domain="trt", **how)
        )
    names = ["own", *(node.output[0] for node in nodes)]
    own, *sums = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [size]) for name in names)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("trt", 1)]
    graph = helper.make_graph(nodes, "roll_call", [own], sums)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)
