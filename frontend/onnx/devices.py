"""Reads ONNX's multi-device annotations as `collective.shard` ops and a placement of nodes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from onnx import DeviceConfigurationProto, ShardedDimProto, ShardingSpecProto
from xdsl.ir import SSAValue

from ...base.dims import Dim, exact_div
from ...base.dtypes import Array
from ...base.errors import MeshwrightError, Place
from ...base.wording import counted
from ...dialects.collective.ops import FROM_FILE, ShardOp
from ...ir.builder import Builder
from ...ir.declined import Declined
from ...ir.edit import redirect
from ...ir.graph import MAX_RANKS, GraphOp
from ...ir.op import Op
from ...ir.query import content_of, known_shape
from ...ir.sharding import Cut, Sharding
from ...ir.types import dtype_of, type_of
from .declared import text
from .source import SourceNode

_MOST_SHARDS = 1 << 16


class _Request(NamedTuple):
    node: str
    spec: ShardingSpecProto
    value: SSAValue
    is_result: bool


@dataclass
class DeviceRequests:
    """What the nodes ask for under the model's first configuration.

    The annotations are added once the graph is complete, so that they hinder no folding.
    """

    configurations: Sequence[DeviceConfigurationProto]
    requests: list[_Request] = field(default_factory=list[_Request])
    stages: dict[str, int] = field(default_factory=dict[str, int])

    def note(self, node: SourceNode, name: str, tensors: dict[str, SSAValue | None]) -> None:
        """`name` is that of the node's ops, and `tensors` has its inputs and outputs."""
        known = [each.name for each in self.configurations]
        for own in node.devices:
            if own.configuration_id not in known:
                raise MeshwrightError(f'no device configuration "{text(own.configuration_id)}"')
            if own.configuration_id != known[0]:
                continue
            if own.HasField("pipeline_stage"):
                self.stages[name] = own.pipeline_stage
            for spec in own.sharding_spec:
                if (value := tensors.get(tensor := text(spec.tensor_name))) is None:
                    raise MeshwrightError(f'it shards "{tensor}", which it neither reads nor gives')
                self.requests.append(_Request(name, spec, value, tensor in node.outputs))

    def apply(self, graph: GraphOp, warnings: list[str]) -> None:
        if not (self.requests or self.stages):
            return
        first, *others = self.configurations
        name, devices = text(first.name), first.num_devices
        if others:
            warnings.append(f'of {len(others) + 1} device configurations, only "{name}" is read')
        if not 1 <= devices <= MAX_RANKS:
            raise MeshwrightError(f'the configuration "{name}" must have 1 to {MAX_RANKS} devices')
        numbers = sorted(set(self.stages.values()))
        if len(numbers) > 1:
            graph.placement = {node: numbers.index(n) for node, n in self.stages.items()}
        axis, width = "cp" if name == "cp" else "tp", max(devices // (len(numbers) or 1), 1)
        dropped: list[str] = []
        # A result's annotation takes over all its uses, so those of operands come first.
        for request in sorted(self.requests if width > 1 else (), key=lambda r: r.is_result):
            try:
                holders = _holders(request.spec, devices, width)
                _annotate(request, Sharding(axis, _cuts(request.spec, request.value, holders)))
            except Declined as error:
                dropped.append(
                    f'"{text(request.spec.tensor_name)}" at {request.node} {error.reason}'
                )
            except MeshwrightError as error:
                message = f'the sharding of "{text(request.spec.tensor_name)}": {error.message}'
                raise MeshwrightError(message, Place(node=request.node)) from None
        if dropped:
            warnings.append(f"{counted(len(dropped), 'sharding')} not followed: {dropped[0]}")


def _annotate(request: _Request, sharding: Sharding) -> None:
    value = request.value
    # Ops read their axes and their small numbers while compiling, and these are never divided.
    is_setting = not dtype_of(value).is_float or type_of(value).size == 1
    if not sharding.cuts and is_setting and content_of(value) is not None:
        return
    uses = [
        use
        for use in value.uses
        if request.is_result
        or (isinstance(op := use.operation, Op) and op.node_name == request.node)
    ]
    if not uses and sharding.cuts and not request.is_result:
        raise Declined("is folded or repacked as it is read")
    if uses:
        attributes = {"over": sharding.mesh_axis, "sharding": sharding}
        shard = Builder.after(value).create(ShardOp.name, [value], attributes, [type_of(value)])
        shard.node_name = FROM_FILE + request.node
        redirect(uses, shard.results[0])


def _holders(spec: ShardingSpecProto, devices: int, width: int) -> Array:
    """Which of a stage's `width` ranks hold each shard, as booleans of shape [ranks, shards]."""
    groups = {entry.key: list(entry.value) for entry in spec.index_to_device_group_map}
    members = [groups.get(device, [device]) for device in spec.device]
    named = sorted({device for group in members for device in group})
    for device in named:
        if not 0 <= device < devices:
            raise MeshwrightError(f"there is no device {device} among {devices}")
    if len(named) not in (width, devices):
        raise Declined(f"is on {len(named)} of {width} devices, and all ranks run every op")
    holders = np.zeros((width, len(members)), bool)
    for shard, group in enumerate(members):
        if not group:
            raise MeshwrightError(f"no device holds shard {shard}")
        holders[[named.index(device) % width for device in group], shard] = True
    return holders


def _cuts(spec: ShardingSpecProto, value: SSAValue, holders: Array) -> tuple[tuple[int, Cut], ...]:
    counts = [[part.num_shards for part in dim.simple_sharding] for dim in spec.sharded_dim]
    totals, shape = [*map(math.prod, counts)], known_shape(value) if counts else ()
    if any(not 0 < count <= _MOST_SHARDS for each in counts for count in each):
        raise MeshwrightError(f"num_shards must be from 1 to {_MOST_SHARDS}")
    if any(part.dim_value < 0 for dim in spec.sharded_dim for part in dim.simple_sharding):
        raise MeshwrightError("a dim_value is negative")
    axes = [
        dim.axis % len(shape) for dim in spec.sharded_dim if -len(shape) <= dim.axis < len(shape)
    ]
    if len(set(axes)) != len(counts):
        raise MeshwrightError(f"it must name different axes of {value.type}")
    if math.prod(totals) == 1:  # Copies may be listed as one group, or device by device.
        return ()
    if math.prod(totals) != holders.shape[1]:
        raise MeshwrightError(f"it has {math.prod(totals)} shards for {holders.shape[1]} devices")
    grid, places = holders.reshape(len(holders), *totals), range(1, len(totals) + 1)
    shadows: list[Array] = [
        np.asarray(grid.any(tuple(other for other in places if other != i))) for i in places
    ]
    if sum(not shadow.all() for shadow in shadows) > 1:
        raise Declined("is divided along several axes, and a mesh axis divides one")
    if not np.array_equal(np.prod([each.sum(1) for each in shadows], 0), holders.sum(1)):
        raise Declined("gives a device shards that do not form one block")
    cuts = zip(axes, spec.sharded_dim, shadows, strict=True)
    return tuple((axis, cut) for axis, dim, own in cuts if (cut := _cut(dim, shape[axis], own)))


def _cut(dim: ShardedDimProto, size: Dim | None, holders: Array) -> Cut | None:
    """Several parts are the factors of a fused dim. Shards that cannot be equal differ by one."""
    if holders.all():
        return None
    parts = list(dim.simple_sharding)
    sizes: list[Dim | None] = [part.dim_value or None for part in parts]
    if len(parts) == 1:
        if sizes[0] is not None and isinstance(size, int) and sizes[0] != size:
            raise MeshwrightError(f"axis {dim.axis} has {size} elements, not {sizes[0]}")
        sizes = [size]
        if size is not None and not isinstance(size, int):
            if not np.array_equal(holders, np.eye(len(holders), dtype=bool)):
                raise Declined("has a dynamic size, and not one shard for each device in order")
            return Cut.even(len(holders), size)
    while parts[0].num_shards == 1:
        del parts[0], sizes[0]
    static = [n for n in sizes if isinstance(n, int)]
    outer = None if size is None else exact_div(size, math.prod(static))
    if len(static) != len(sizes) or outer is None:
        raise Declined("has factors whose sizes are unknown, or do not make up its dim")
    mask, inner = holders.reshape(len(holders), *(part.num_shards for part in parts)), 1
    for place, (part, length) in enumerate(zip(parts, static, strict=True), 1):
        each, extra = divmod(length, part.num_shards)
        if place == len(parts) and not extra:
            inner = each
        elif each and math.prod(static) <= _MOST_SHARDS << 8:
            mask = np.repeat(mask, each + (np.arange(part.num_shards) < extra), place)
        else:
            raise Declined(f"cannot be cut into {part.num_shards} shards")
    return Cut.from_mask(mask.reshape(len(mask), -1), outer, inner)
