"""The `shard-state` pass."""

from __future__ import annotations

from dataclasses import dataclass

from ...base.dims import ceil_div, per_rank, product
from ...base.errors import MeshwrightError
from ...base.groups import Groups
from ...base.weights import Weight
from ...base.weights.views import Concat, Fill, Reshape, Take
from ...dialects.memory.ops import KeepShardOp, UpdateOp, VariableOp
from ...ir.builder import Builder
from ...ir.edit import redirect, replace
from ...ir.graph import GraphOp
from ...ir.names import name_of, set_name
from ...ir.per_rank import for_rank
from ...ir.types import tensor, type_of
from ...ir.xdsl_internals import set_type
from ...rewrite.passes import Session
from .draft import Draft, RankCount, StreamingStage
from .locations import Override, Words
from .shard_ops import ShardRewriter, among, gather_after
from .shard_plan import ShardPlan
from .tensors import Placement, Tensor


@dataclass(frozen=True)
class ShardState(StreamingStage):
    """Stores weights and training state divided across replicas, and runs the optimizer on shards.

    Each read gathers the shard, and each update keeps the local part of the new value. Then the
    optimizer's ops move onto the shards, where the op table allows. The options are those of
    stream-memory, as in `optimizer=sharded`; only their groupings and minima count here.
    """

    name = "shard-state"

    weights: tuple[Words, ...] = ()
    optimizer: tuple[Words, ...] = ()
    accumulators: tuple[Words, ...] = ()
    place: tuple[Override, ...] = ()
    replicas: RankCount | None = None
    over: str = "dp"

    def placement(self, graph: GraphOp, session: Session) -> Placement:
        words = {
            "weight": self.weights,
            "optimizer": self.optimizer,
            "accumulator": self.accumulators,
        }
        placement = Placement("on-chip", words, self.place, self.over)
        placement.add_replicas(graph, self.replicas, session.ranks)
        return placement

    def edit(self, draft: Draft) -> None:
        graph, over = draft.graph, draft.placement.over
        for item in draft.tensors:
            if item.location.sharded is None or item.op.attr("sharded") is not None:
                continue
            try:
                whole, groups = item.value, Groups.parse(item.location.sharded, graph.axes[over])
            except MeshwrightError as error:
                raise item.op.error(f"cannot shard {item.name}: {error.message}") from None
            _check_domains(item, groups, over)
            _shard(item, groups, over)
            draft.annotations.carry(whole, item.value)
        if any(item.location.sharded for item in draft.tensors):
            ShardRewriter(ShardPlan(graph, over)).run()


def shard_weight(whole: Weight, over: str, groups: Groups) -> Weight:
    """Each replica's flat, zero-padded part of a weight."""
    count = product(whole.shape)
    assert count is not None
    size, flat = ceil_div(count, groups.size), Reshape(whole, (count,))
    if size * groups.size != count:
        flat = Concat((flat, Fill(whole.dtype, (groups.size,), 0)), 0)
    start = size * per_rank(over, [groups.index(replica) for replica in range(groups.ranks)])
    return Take(flat, 0, ((start, start + size),))


def _check_domains(item: Tensor, groups: Groups, over: str) -> None:
    shared = Groups.parse(item.op.attr("shared", "all"), groups.ranks)
    if str(shared) not in ("all", str(groups)):
        raise item.op.error(
            f"{item.name} is equal within {shared} groups, so it cannot be sharded over "
            f"{groups}; give it the location {shared}"
        )
    held = (type_of(item.value), item.op.attr("value"))
    if for_rank(held, {over: 0}) != held:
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
    [variable] = Builder(old).create(VariableOp.name, [], attributes, [shard]).results
    set_name(variable, name_of(item.value))
    replace(old, [variable])
    item.versions[0] = variable
    replicas = among(over, groups)
    for version in item.versions:
        set_type(version, shard)
        if reads := [u for u in version.uses if u.index or not isinstance(u.operation, UpdateOp)]:
            redirect(reads, gather_after(version, whole, replicas))
    for update in updates:
        keep = Builder(update).create(KeepShardOp.name, [update.operands[1]], replicas, [shard])
        update.operands[1] = keep.results[0]
