"""Rewrites the optimizer's ops to work on flat shards, as `ShardPlan` decides.

An all-reduce that feeds shards becomes a reduce-scatter, a whole weight is sliced locally, and an
op that stays whole reads a gather.
"""

from __future__ import annotations

from typing import Any

from xdsl.ir import SSAValue

from ...base.dims import ceil_div, per_rank
from ...base.groups import Groups
from ...dialects.collective.ops import MeshOp
from ...dialects.memory import slot_of_ops
from ...ir.builder import Builder
from ...ir.edit import erase, replace
from ...ir.factors import factors_of
from ...ir.graph import GraphOp
from ...ir.op import Op
from ...ir.query import producer, users
from ...ir.types import TensorType, dtype_of, shape_of, tensor, type_of
from ...ir.xdsl_internals import set_type
from .shard_plan import ShardPlan, elements, is_norm


def shard_ops(graph: GraphOp, over: str) -> None:
    _Rewriter(ShardPlan(graph, over)).run()


def _shard_type(whole: SSAValue, groups: Groups) -> TensorType:
    return tensor(dtype_of(whole), [ceil_div(elements(whole), groups.size)])


class _Rewriter:
    def __init__(self, plan: ShardPlan) -> None:
        self.plan, self.slots = plan, slot_of_ops(plan.graph)
        self.shards: dict[tuple[SSAValue, Groups], SSAValue] = {}
        self.slices: dict[object, SSAValue] = {}
        self.norms: set[Op] = set()
        """The all-reduces that complete norms."""

    def run(self) -> None:
        graph = self.plan.graph
        for op in graph.ops:
            if op.name == "collective.all_reduce":
                self.scatter(op)
            elif op.name == "memory.shard":
                self.keep_shard(op)
            elif op in self.plan.ops:
                (self.norm if is_norm(op) else self.elementwise)(op, self.plan.ops[op])
            elif op.kind in ("Sum", "Add"):
                self.merge_norms(op)
        for op in reversed(graph.ops):
            if op.name in ("memory.gather", "memory.shard") and not op.results[0].first_use:
                erase(op)

    def among(self, groups: Groups) -> dict[str, Any]:
        group = None if groups.size == groups.ranks else str(groups)
        return {"over": self.plan.over, "group": group}

    def gather(self, shard: SSAValue, whole: TensorType, groups: Groups) -> SSAValue:
        """The whole tensor, for the readers that need it. It goes again if there are none."""
        op = Builder.after(shard).create("memory.gather", [shard], self.among(groups), [whole])
        self.shards[op.results[0], groups] = shard
        return op.results[0]

    def shard(self, reader: Op, value: SSAValue, groups: Groups) -> SSAValue:
        """The shard of an operand: the one it was gathered from, or else a local slice."""
        found = self.shards.get((value, groups)) or self.plan.shard_of(value, groups)
        is_broadcast = elements(value) < elements(reader.results[0])
        if found is not None and not is_broadcast:
            return found
        builder, shape = Builder(reader), shape_of(reader.results[0]) or ()
        key = (value, groups, shape, self.slots[reader])
        if key not in self.slices:
            whole = builder.expand(value, shape) if is_broadcast else value
            self.slices[key] = builder.op("memory.shard", whole, **self.among(groups))
        return self.slices[key]

    def keep_shard(self, op: Op) -> None:
        """Cutting what was just gathered gives the shard back."""
        assert isinstance(op, MeshOp)
        if op.attr("over") == self.plan.over:
            whole = op.operands[0]
            if found := self.shards.get((whole, op.groups)) or self.plan.shard_of(whole, op.groups):
                replace(op, [found])

    def scatter(self, op: Op) -> None:
        """An all-reduce becomes a reduce-scatter, unless something needs the whole result."""
        assert isinstance(op, MeshOp)
        [result], builder = op.results, Builder(op)
        wanted = {self.wanted_grouping(user, result) for user in users(result)}
        if len(wanted) != 1 or (groups := wanted.pop()) is None or not self.plan.spans(op, groups):
            return
        count, reduce = elements(result), op.attrs.get("reduce")
        shard = builder.reshape(op.operands[0], [count])
        if padding := -count % groups.size:
            shard = builder.op("Pad", shard, [0, padding])
        if groups.size > 1:
            options = {"axis": 0, "reduce": reduce, **self.among(groups)}
            shard = builder.op("collective.reduce_scatter", shard, **options)
        if groups.size < op.ranks:  # The replicas with the same shard hold the rest of the sum.
            options = {"reduce": reduce, **self.among(groups.complement)}
            shard = builder.op("collective.all_reduce", shard, **options)
        replace(op, [self.gather(shard, type_of(result), groups)])

    def wanted_grouping(self, user: Op, value: SSAValue) -> Groups | None:
        if isinstance(user, MeshOp):
            cuts = user.name == "memory.shard" and user.attr("over") == self.plan.over
            return user.groups if cuts and elements(value) else None
        if user not in self.plan.ops or elements(value) < max(elements(user.results[0]), 2):
            return None
        return self.plan.ops[user]

    def elementwise(self, op: Op, groups: Groups) -> None:
        [result], builder = op.results, Builder(op)
        for index, value in enumerate(op.operands):
            if elements(value) > 1:
                op.operands[index] = self.shard(op, value, groups)
            elif len(shape_of(value) or ()) > 1:
                op.operands[index] = builder.reshape(value, [])
        whole, uses = type_of(result), list(result.uses)
        set_type(result, _shard_type(result, groups))
        gathered = self.gather(result, whole, groups)
        for use in uses:
            use.operation.operands[use.index] = gathered

    def norm(self, op: Op, groups: Groups) -> None:
        builder, factors, count = Builder(op), factors_of(op), elements(op.operands[0])
        assert factors is not None
        shard = self.shard(op, op.operands[0], groups)
        # Arithmetic on a shard need not leave its padding neutral, so the padding is cut off.
        size = elements(shard)
        starts = [size * groups.index(replica) for replica in range(groups.ranks)]
        lengths = per_rank(self.plan.over, [min(max(count - start, 0), size) for start in starts])
        kind = {"ReduceMean": "ReduceSum", "ReduceL2": "ReduceSumSquare"}.get(op.kind, op.kind)
        total = builder.op(kind, builder.slice(shard, 0, 0, lengths), keepdims=0)
        if groups.size > 1:
            reduce = None if factors.reduction == "sum" else factors.reduction
            total = builder.op("collective.all_reduce", total, reduce=reduce, **self.among(groups))
            self.norms.update([producer(total) or op] if reduce is None else [])
        if op.kind == "ReduceMean":
            total = builder.op("Div", total, builder.like(count, total))
        elif op.kind == "ReduceL2":
            total = builder.op("Sqrt", total)
        replace(op, [builder.reshape(total, shape_of(op.results[0]) or ())])

    def merge_norms(self, op: Op) -> None:
        """Partial sums meet before they are sent: a global norm takes one all-reduce."""
        sent = [producer(value) if len(list(value.uses)) == 1 else None for value in op.operands]
        parts = [part for part in sent if part is not None and part in self.norms]
        if len(parts) < 2 or len({part.attr("group") for part in parts}) > 1:
            return
        builder = Builder(op)
        local = builder.op(op.kind, *(part.operands[0] for part in parts))
        merged = builder.create("collective.all_reduce", [local], parts[0].attrs)
        self.norms.add(merged)
        others = [value for value in op.operands if producer(value) not in parts]
        replace(op, [builder.op("Sum", *merged.results, *others)] if others else merged.results)
        for part in parts:
            erase(part)
