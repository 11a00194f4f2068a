"""Writes annotations and a placement of nodes as ONNX's multi-device messages."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from onnx import ModelProto, NodeDeviceConfigurationProto, ShardedDimProto, ShardingSpecProto
from xdsl.ir import SSAValue

from ..base.dims import Dim
from ..dialects.collective.ops import ShardOp, annotated_ranks
from ..ir.graph import GraphOp, ReturnOp
from ..ir.op import Op
from ..ir.query import producer, users
from ..ir.sharding import Cut, Order, Sharding

_FIRST_IR_VERSION = 11


class DeviceWriter:
    """For a graph that is marked `annotated`. Each stage has consecutive devices."""

    def __init__(self, graph: GraphOp) -> None:
        self._name, self._placement = graph.annotated or "", graph.placement
        self._width = annotated_ranks(graph, self._name) or 1
        self._stages = max(self._placement.values(), default=0) + 1

    def declare(self, model: ModelProto) -> None:
        model.configuration.add(name=self._name, num_devices=self._width * self._stages)
        model.ir_version = max(model.ir_version, _FIRST_IR_VERSION)

    def of_node(self, op: Op, names: Mapping[SSAValue, str]) -> list[NodeDeviceConfigurationProto]:
        """How the op's operands are held, and those of its results that the graph returns."""
        notes = [producer(value) for value in op.operands]
        after = (user for value in op.results for user in users(value) if user.results)
        notes += [n for n in after if any(isinstance(u, ReturnOp) for u in users(n.results[0]))]
        stage = self._placement.get(op.node_name or "")
        specs = {
            names[note.x]: spec
            for note in notes
            if isinstance(note, ShardOp) and note.over == self._name
            if (spec := self._spec(names[note.x], note.sharding, stage)) is not None
        }
        if stage is None and not specs:
            return []
        return [
            NodeDeviceConfigurationProto(
                configuration_id=self._name, sharding_spec=specs.values(), pipeline_stage=stage
            )
        ]

    def _spec(self, name: str, how: Sharding | None, stage: int | None) -> ShardingSpecProto | None:
        """Unequal parts are equal shards, of which a device has several. None if no form fits."""
        if (
            how is None
            or len(how.cuts) > 1
            or any(cut.order is not Order.CHUNKS for _, cut in how.cuts)
        ):
            return None
        spec, mask = ShardingSpecProto(tensor_name=name), np.ones((self._width, 1), bool)
        for axis, cut in how.cuts:
            mask = np.eye(cut.ranks, dtype=bool) if cut.parts is None else cut.mask
            spec.sharded_dim.append(_sharded_dim(axis, cut))
        stages = range(self._stages) if stage is None else [stage]
        keys: dict[tuple[int, ...], int] = {}
        for column in mask.T:
            holders: list[int] = np.flatnonzero(column).tolist()
            group = tuple(index * self._width + rank for index in stages for rank in holders)
            if not group:
                return None
            spec.device.append(group[0] if len(group) == 1 else keys.setdefault(group, ~len(keys)))
        for group, key in keys.items():
            spec.index_to_device_group_map.add(key=key, value=group)
        return spec


def _sharded_dim(axis: int, cut: Cut) -> ShardedDimProto:
    factors: list[tuple[Dim, int]] = (
        [(cut.extent * cut.inner, cut.mask.shape[1])]
        if cut.parts
        else [(cut.extent, cut.ranks), (cut.inner, 1)]
    )
    dim = ShardedDimProto(axis=axis)
    for size, shards in ((cut.outer, 1), *factors):
        if isinstance(size, int) and size != 1:
            dim.simple_sharding.add(dim_value=size, num_shards=shards)
        elif size != 1:
            dim.simple_sharding.add(dim_param=str(size), num_shards=shards)
    return dim
