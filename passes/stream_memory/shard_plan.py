"""Decides which of the optimizer's ops work on flat shards.

The graph is as `ShardState` first leaves it: every op is whole, reads of a shard go through a
gather, and writes through a `memory.shard`. Whether an op can be divided comes from the op table.

- An op whose tensors can all be shards works on shards, and so may the producers of its operands. A
  norm leaves out the padding and gains an all-reduce. Any other op reads a gather.
- An all-reduce that feeds only shards becomes a reduce-scatter.
- A whole weight that is updated from shards is sliced, updated and gathered.
- A sharded weight that is written from a whole value is gathered, updated and sliced. For other
  state that is an error, as is writing a value that differs between replicas.
"""

from __future__ import annotations

from typing import Final

from xdsl.ir import SSAValue

from ...base.groups import Groups
from ...dialects.collective.ops import (
    AllGatherOp,
    AllReduceOp,
    BroadcastOp,
    CollectiveOp,
    MeshOp,
    ShardOp,
)
from ...dialects.memory.ops import GatherShardsOp, KeepShardOp, UpdateOp, VariableOp, tensor_name
from ...ir.factors import Role, factors_in, factors_of
from ...ir.graph import GraphOp
from ...ir.names import name_of
from ...ir.op import Op
from ...ir.query import producer
from ...ir.traits import Stochastic
from ...ir.types import dtype_of, type_of
from .tensors import Persistent, persistent_tensors

_MEAN_AND_LENGTH: Final = ("ReduceMean", "ReduceL2")
_UNIFYING: Final = (AllReduceOp, AllGatherOp, BroadcastOp)


def static_size(value: SSAValue) -> int:
    """The number of elements; 0 if that is not static."""
    size = type_of(value).size
    return size if isinstance(size, int) else 0


def declared_inputs(op: Op) -> list[SSAValue] | None:
    """The operands that an elementwise op needs as shards. None if it is not elementwise.

    Scalars and other broadcast operands are exempt.
    """
    if len(op.results) != 1 or static_size(op.results[0]) < 2 or isinstance(op, MeshOp):
        return None
    is_integer_division = op.kind in ("Div", "Mod") and not dtype_of(op.results[0]).is_float
    if op.has_trait(Stochastic) or is_integer_division:  # Padding would divide by zero.
        return None
    if (factors := factors_of(op)) is None or (result := factors.results[0]) is None:
        return None
    wanted = [[*factors_in(axis)] for axis in result]
    if factors.counts or any(
        len(axis) != 1 or axis[0].role is not Role.PARALLEL for axis in wanted
    ):
        return None
    layouts = [*factors.operands, *[None] * len(op.inputs)]
    for value, layout in zip(op.inputs, layouts, strict=False):
        if value is None or (layout is not None and static_size(value) == 1):
            continue
        if layout is None or len(layout) > len(wanted):
            return None
        pairs = zip(reversed(layout), reversed(wanted), strict=False)
        if any([*factors_in(axis)] not in ([], factor) for axis, factor in pairs):
            return None
    return [value for value in op.operands if static_size(value) == static_size(op.results[0])]


def is_norm(op: Op) -> bool:
    """Whether an op reduces all of one tensor to one number, in a way that parts combine."""
    if not op.kind.startswith("Reduce") or static_size(op.results[0]) != 1:
        return False
    factors = factors_of(op)
    if factors is None or static_size(op.operands[0]) < 2:
        return False
    roles = {factor.role for axis in factors.operands[0] or () for factor in factors_in(axis)}
    return Role.REDUCED in roles or (Role.STATISTIC in roles and op.kind in _MEAN_AND_LENGTH)


class ShardPlan:
    """Planned for one grouping after another; an op belongs to the first that takes it."""

    def __init__(self, graph: GraphOp, over: str) -> None:
        self.graph, self.over = graph, over
        self.ops: dict[Op, Groups] = {}
        """The elementwise ops and norms that work on shards."""
        tensors = [t for t in persistent_tensors(graph) if isinstance(t.op, VariableOp)]
        self.variables = {version: tensor.op for tensor in tensors for version in tensor.versions}
        """The declaration of each version of a variable."""
        # The state's grouping goes first: a weight can always be gathered and sliced again.
        ordered = sorted(self.variables.values(), key=lambda op: op.attr("role") == "weight")
        for groups in dict.fromkeys(map(self.grouping, ordered)):
            if groups is not None:
                _Planner(self, groups).run()

    def grouping(self, variable: Op, key: str = "sharded") -> Groups | None:
        if variable.attr("over") != self.over or variable.attr(key) is None:
            return None
        return Groups.parse(variable.attr(key), self.graph.axes[self.over])

    def shard_of(self, value: SSAValue, groups: Groups) -> SSAValue | None:
        """The variable's shard that `value` is gathered from."""
        op = producer(value, GatherShardsOp.name)
        variable = op and self.variables.get(op.operands[0])
        return op.operands[0] if op and variable and self.grouping(variable) == groups else None

    def spans(self, op: Op | None, groups: Groups) -> bool:
        """Whether a collective is among all replicas, or exactly within `groups`."""
        if not isinstance(op, MeshOp) or op.attr("over") != self.over:
            return False
        return op.groups == groups or op.ranks == groups.ranks


class _Planner:
    def __init__(self, plan: ShardPlan, groups: Groups) -> None:
        self.plan, self.groups, self.ops = plan, groups, plan.graph.ops
        self.varying = self._varying()
        self.inputs: dict[Op, list[SSAValue]] = {}
        """Each op that could work on shards, with the operands that it then needs as shards."""
        self.available: set[SSAValue] = set()
        """The values whose shard can be had without sending more than the graph does now."""

    def run(self) -> None:
        for op in self.ops:
            self._note(op)
        written = [op for op in self.ops if isinstance(op, UpdateOp)]
        targets = {op: self._written_whole(op) for op in written}
        for op, whole in targets.items():
            if whole is not None:
                self._check_write(op, whole)
        ends = [whole or op.operands[1] for op, whole in targets.items()]
        wanted = self._reach([*map(producer, ends), *filter(is_norm, self.inputs)])
        seeds = [v for op in wanted for v in self.inputs[op] if self.plan.shard_of(v, self.groups)]
        seeds += [whole for whole in targets.values() if whole is not None]
        self.plan.ops.update(dict.fromkeys(self._connected(wanted, seeds), self.groups))

    def _varying(self) -> set[SSAValue]:
        """The values that are known to differ within a group."""
        plan, split = self.plan, self.plan.graph.split
        divided = {name for name, entry in split.items() if entry.over == plan.over}
        varying: set[SSAValue] = {v for v in plan.graph.block.args if name_of(v) in divided}
        for op in self.ops:
            if isinstance(op, VariableOp):
                shared = plan.grouping(op, "shared") or self.groups
                differs = shared != self.groups and shared.size != shared.ranks
            elif isinstance(op, _UNIFYING) and plan.spans(op, self.groups):
                differs = False
            elif isinstance(op, UpdateOp):
                differs = op.operands[0] in varying
            else:
                is_part = isinstance(op, CollectiveOp | ShardOp) and not isinstance(op, _UNIFYING)
                differs = is_part and op.attr("over") == plan.over
                differs |= op.has_trait(Stochastic) or not varying.isdisjoint(op.reads())
            if differs and self.groups.size > 1:
                varying.update(op.results)
        return varying

    def _note(self, op: Op) -> None:
        if not op.results or op.results[0] in self.varying or op in self.plan.ops:
            return
        is_stored = isinstance(op, Persistent | GatherShardsOp)
        if is_stored or (isinstance(op, AllReduceOp) and self.plan.spans(op, self.groups)):
            self.available.add(op.results[0])
            return
        inputs = [op.operands[0]] if is_norm(op) else declared_inputs(op)
        if inputs is not None and self.available.issuperset(inputs):
            self.inputs[op] = inputs
            self.available.add(op.results[0])

    def _written_whole(self, update: Op) -> SSAValue | None:
        """The whole value of which an update keeps its shard, if that is in this grouping."""
        variable = self.plan.variables[update.operands[0]]
        cut = producer(update.operands[1], KeepShardOp.name)
        return cut.operands[0] if cut and self.plan.grouping(variable) == self.groups else None

    def _check_write(self, update: Op, whole: SSAValue) -> None:
        """Only a weight may be gathered, updated whole and cut again."""
        variable = self.plan.variables[update.operands[0]]
        name, op = tensor_name(variable), producer(whole) or update
        if whole in self.varying:
            raise op.error(
                f"it writes {name}, which is sharded, with a value that differs between replicas; "
                f'all-reduce the value first, or declare {name} with shared = "none"'
            )
        is_exempt = variable.attr("role") == "weight" or static_size(whole) == 1
        if is_exempt or whole in self.available or op in self.plan.ops:
            return
        cause = whole
        while (source := producer(cause)) and (inputs := declared_inputs(source)):
            if (whole_input := next((v for v in inputs if v not in self.available), None)) is None:
                return  # It is computed on the shards of another grouping.
            cause = whole_input
        blocker = f"{source.kind} {source.label}" if source else f"the input {name_of(cause)}"
        raise op.error(
            f"it writes the shard of {name}, but cannot be divided: {blocker} is only available "
            f"whole; all-reduce that value, or keep {name} unsharded"
        )

    def _reach(self, ends: list[Op | None]) -> dict[Op, None]:
        """The divisible ops that lead to updates and norms. Others belong to the model."""
        reached: dict[Op, None] = {}
        while ends:
            if (op := ends.pop()) is not None and op in self.inputs and op not in reached:
                reached[op] = None
                ends += map(producer, self.inputs[op])
        return reached

    def _connected(self, wanted: dict[Op, None], seeds: list[SSAValue]) -> list[Op]:
        """Of `wanted`, the ops that some shard reaches, forwards or backwards."""
        touching: dict[SSAValue, list[Op]] = {}
        for op in wanted:
            for value in (*self.inputs[op], *op.results):
                touching.setdefault(value, []).append(op)
        connected: list[Op] = []
        while seeds:
            for op in touching.pop(seeds.pop(), ()):
                connected.append(op)
                seeds += [*self.inputs[op], *op.results]
        return connected
