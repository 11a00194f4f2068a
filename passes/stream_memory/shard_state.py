"""The `shard-state` pass."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, cast

from xdsl.ir import SSAValue

from ...base.dims import ceil_div, per_rank, product
from ...base.errors import MeshwrightError
from ...base.groups import Groups
from ...base.weights import Weight
from ...base.weights.views import Concat, Fill, Reshape, Take
from ...dialects.collective.ops import AllReduceOp, ReduceScatterOp
from ...dialects.memory.ops import GatherShardsOp, KeepShardOp, ReshardOp, UpdateOp, VariableOp
from ...dialects.memory.slots import slot_of_ops
from ...ir.builder import Builder
from ...ir.edit import erase, insert_after, redirect, replace
from ...ir.factors import factors_of
from ...ir.graph import GraphOp
from ...ir.names import name_of, set_name
from ...ir.op import Op
from ...ir.per_rank import for_rank
from ...ir.query import known_shape, users
from ...ir.types import TensorType, tensor, type_of
from ...ir.xdsl_internals import set_type
from ...rewrite.passes import Session
from .draft import Draft, RankCount, StreamingStage
from .shard_plan import ShardPlan, is_norm, static_size
from .tensors import Override, Placement, Tensor, Words
from .views import erase_unused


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
            _Rewriter(ShardPlan(graph, over)).run()


def shard_weight(whole: Weight, over: str, groups: Groups) -> Weight:
    """Each replica's flat, zero-padded part of a weight."""
    count = product(whole.shape)
    assert count is not None
    size, flat = ceil_div(count, groups.size), Reshape(whole, (count,))
    if padding := size * groups.size - count:
        # After tp-shard, the padding differs from rank to rank.
        zeros = Take(Fill(whole.dtype, (groups.size,), 0), 0, ((0, padding),))
        flat = Concat((flat, zeros), 0)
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


def among(over: str, groups: Groups) -> dict[str, Any]:
    """The attributes of a collective within these groups."""
    return {"over": over, "group": None if groups.size == groups.ranks else str(groups)}


def gather_after(shard: SSAValue, whole: TensorType, replicas: dict[str, Any]) -> SSAValue:
    return Builder.after(shard).create(GatherShardsOp.name, [shard], replicas, [whole]).results[0]


class _Rewriter:
    """Rewrites the optimizer's ops to work on flat shards, as `ShardPlan` decides.

    An all-reduce that feeds shards becomes a reduce-scatter, a whole weight is sliced locally, and
    an op that stays whole reads a gather.
    """

    def __init__(self, plan: ShardPlan) -> None:
        self.plan, self.over, self.slots = plan, plan.over, slot_of_ops(plan.graph)
        self.shards: dict[tuple[SSAValue, Groups], SSAValue] = {}
        self.slices: dict[object, SSAValue] = {}
        self.mergeable_all_reduces: set[SSAValue] = set()
        """The sums that complete norms."""

    def run(self) -> None:
        graph = self.plan.graph
        for op in graph.ops:
            if isinstance(op, AllReduceOp):
                self.scatter(op)
            elif isinstance(op, KeepShardOp):
                if op.over == self.over and (shard := self.known_shard(op.x, op.groups)):
                    replace(op, [shard])  # Cutting what was just gathered gives the shard back.
            elif op in self.plan.ops:
                (self.norm if is_norm(op) else self.elementwise)(op, self.plan.ops[op])
            elif op.kind in ("Sum", "Add"):
                self.merge_norms(op)
        erase_unused(op for op in graph.ops if isinstance(op, ReshardOp))

    def gather(self, shard: SSAValue, whole: TensorType, groups: Groups) -> SSAValue:
        """The whole tensor, for the readers that need it. It goes again if there are none."""
        gathered = gather_after(shard, whole, among(self.over, groups))
        self.shards[gathered, groups] = shard
        return gathered

    def known_shard(self, whole: SSAValue, groups: Groups) -> SSAValue | None:
        return self.shards.get((whole, groups)) or self.plan.shard_of(whole, groups)

    def shard(self, reader: Op, value: SSAValue, groups: Groups) -> SSAValue:
        """The shard of an operand: the one it was gathered from, or else a local slice."""
        known = self.known_shard(value, groups)
        is_broadcast = static_size(value) < static_size(reader.results[0])
        if known is not None and not is_broadcast:
            return known
        builder, shape = Builder(reader), known_shape(reader.results[0])
        key = (value, groups, shape, self.slots[reader])
        if key not in self.slices:
            whole = builder.expand(value, shape) if is_broadcast else value
            self.slices[key] = builder.op(KeepShardOp.name, whole, **among(self.over, groups))
        return self.slices[key]

    def scatter(self, op: AllReduceOp) -> None:
        """An all-reduce becomes a reduce-scatter, unless something needs the whole result."""
        [result], builder = op.results, Builder(op)
        wanted = {self.wanted_grouping(user, result) for user in users(result)}
        if len(wanted) != 1 or (groups := wanted.pop()) is None or not self.plan.spans(op, groups):
            return
        count, reduce = static_size(result), op.attrs.get("reduce")
        shard = builder.reshape(op.operands[0], [count])
        if padding := -count % groups.size:
            shard = builder.op("Pad", shard, [0, padding])
        if groups.size > 1:
            options = {"axis": 0, "reduce": reduce, **among(self.over, groups)}
            shard = builder.op(ReduceScatterOp.name, shard, **options)
        if groups.size < op.ranks:  # The replicas with the same shard hold the rest of the sum.
            options = {"reduce": reduce, **among(self.over, groups.complement)}
            shard = builder.op(AllReduceOp.name, shard, **options)
        replace(op, [self.gather(shard, type_of(result), groups)])

    def wanted_grouping(self, user: Op, value: SSAValue) -> Groups | None:
        if isinstance(user, KeepShardOp):
            return user.groups if user.over == self.over and static_size(value) else None
        if user not in self.plan.ops or static_size(value) < max(static_size(user.results[0]), 2):
            return None
        return self.plan.ops[user]

    def elementwise(self, op: Op, groups: Groups) -> None:
        [result], builder = op.results, Builder(op)
        for index, value in enumerate(op.operands):
            if static_size(value) > 1:
                op.operands[index] = self.shard(op, value, groups)
            elif len(known_shape(value)) > 1:
                op.operands[index] = builder.reshape(value, [])
        whole = type_of(result)
        set_type(result, tensor(whole.dtype, [ceil_div(static_size(result), groups.size)]))
        insert_after(result, lambda _: self.gather(result, whole, groups))

    def norm(self, op: Op, groups: Groups) -> None:
        builder, factors, count = Builder(op), factors_of(op), static_size(op.operands[0])
        assert factors is not None
        shard = self.shard(op, op.operands[0], groups)
        # Arithmetic on a shard need not leave its padding neutral, so the padding is cut off.
        size = static_size(shard)
        starts = [size * groups.index(replica) for replica in range(groups.ranks)]
        lengths = per_rank(self.over, [min(max(count - start, 0), size) for start in starts])
        kind = {"ReduceMean": "ReduceSum", "ReduceL2": "ReduceSumSquare"}.get(op.kind, op.kind)
        total = builder.op(kind, builder.slice(shard, 0, 0, lengths), keepdims=0)
        if groups.size > 1:
            reduce = None if factors.reduction == "sum" else factors.reduction
            total = builder.op(AllReduceOp.name, total, reduce=reduce, **among(self.over, groups))
            if factors.reduction == "sum":
                self.mergeable_all_reduces.add(total)
        if op.kind == "ReduceMean":
            total = builder.op("Div", total, builder.like(count, total))
        elif op.kind == "ReduceL2":
            total = builder.op("Sqrt", total)
        replace(op, [builder.reshape(total, known_shape(op.results[0]))])

    def merge_norms(self, op: Op) -> None:
        """Partial sums meet before they are sent: a global norm takes one all-reduce."""
        sums = [v for v in op.operands if v in self.mergeable_all_reduces and v.has_one_use()]
        parts = [cast("Op", value.owner) for value in sums]
        if len(parts) < 2 or len({part.attr("group") for part in parts}) > 1:
            return
        builder = Builder(op)
        local = builder.op(op.kind, *(part.operands[0] for part in parts))
        merged = builder.create(AllReduceOp.name, [local], parts[0].attrs)
        self.mergeable_all_reduces.update(merged.results)
        others = [value for value in op.operands if value not in sums]
        replace(op, [builder.op("Sum", *merged.results, *others)] if others else merged.results)
        for part in parts:
            erase(part)
