"""Stores tensors divided across replicas.

`shard_tensors` leaves a graph that is right as it stands: each read gathers the shard, and each
update keeps the local part of the new value. Stages that let ops work on the shards come after it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from xdsl.ir import SSAValue

from ...base.dims import PerRank, ceil_div, per_rank, product
from ...base.errors import MeshwrightError
from ...base.groups import Groups
from ...base.weights import Weight
from ...base.weights.views import Concat, Fill, Reshape, Take
from ...ir.builder import Builder
from ...ir.edit import replace
from ...ir.graph import GraphOp
from ...ir.names import name_of, set_name
from ...ir.types import TensorType, tensor, type_of
from ...ir.xdsl_internals import set_type
from .tensors import Tensor


def shard_weight(whole: Weight, over: str, groups: Groups) -> Weight:
    """Each replica's flat, zero-padded part of a weight."""
    count = product(whole.shape)
    assert count is not None
    size, flat = ceil_div(count, groups.size), Reshape(whole, (count,))
    if size * groups.size != count:
        flat = Concat((flat, Fill(whole.dtype, (groups.size,), 0)), 0)
    start = size * per_rank(over, [groups.index(replica) for replica in range(groups.ranks)])
    return Take(flat, 0, ((start, start + size),))


def shard_tensors(graph: GraphOp, tensors: Sequence[Tensor], over: str) -> None:
    """Turn each tensor whose location is sharded into a `memory.variable` of its shard."""
    for item in tensors:
        if item.location.sharded is not None and item.op.attr("sharded") is None:
            try:
                groups = Groups.parse(item.location.sharded, graph.axes[over])
            except MeshwrightError as error:
                raise item.op.error(f"cannot shard {item.name}: {error.message}") from None
            _check_domains(item, groups, over)
            _shard(item, groups, over)


def _check_domains(item: Tensor, groups: Groups, over: str) -> None:
    shared = Groups.parse(item.op.attr("shared", "all"), groups.ranks)
    if str(shared) not in ("all", str(groups)):
        raise item.op.error(
            f"{item.name} is equal within {shared} groups, so it cannot be sharded over "
            f"{groups}; give it the location {shared}"
        )
    if any(
        isinstance(dim, PerRank) and dim.axis == over for dim in type_of(item.value).shape or ()
    ):
        raise item.op.error(f'{item.name} is already divided over "{over}"')


def _shard(item: Tensor, groups: Groups, over: str) -> None:
    old, whole, updates = item.op, type_of(item.value), item.updates
    assert whole.size is not None
    shard = tensor(whole.dtype, [ceil_div(whole.size, groups.size)])
    value: Weight | None = old.attr("value")
    attributes = old.attrs | {
        "role": item.role,
        "value": value and shard_weight(value, over, groups),
        "over": over,
        "sharded": str(groups),
        "shape": whole.shape,
    }
    [variable] = Builder(old).create("memory.variable", [], attributes, [shard]).results
    set_name(variable, name_of(item.value))
    replace(old, [variable])
    item.versions[0] = variable
    replicas = {"over": over, "group": None if groups.size == groups.ranks else str(groups)}
    for version in item.versions:
        set_type(version, shard)
        _gather_for_readers(version, whole, replicas)
    for update in updates:
        [part] = (
            Builder(update).create("memory.shard", [update.operands[1]], replicas, [shard]).results
        )
        update.operands[1] = part


def _gather_for_readers(version: SSAValue, whole: TensorType, replicas: dict[str, Any]) -> None:
    uses = [u for u in version.uses if (u.operation.name, u.index) != ("memory.update", 0)]
    if uses:
        [gathered] = (
            Builder.after(version).create("memory.gather", [version], replicas, [whole]).results
        )
        for use in uses:
            use.operation.operands[use.index] = gathered
