"""The `shard-collectives` pass."""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import dataclass
from functools import reduce
from typing import Final

from xdsl.ir import SSAValue

from ...base.dims import symbols
from ...base.dtypes import DType
from ...dialects.collective.ops import AllReduceOp
from ...ir.builder import Builder
from ...ir.edit import erase, insert_after, replace
from ...ir.factors import factors_of
from ...ir.graph import GraphOp, block_ops, graph_of, sharded_axes
from ...ir.names import name_of, set_name
from ...ir.op import Op
from ...ir.query import array_of, producer, users
from ...ir.regions import open_blocks
from ...ir.sharding import Sharding
from ...ir.types import dtype_of, type_of
from ...rewrite.passes import Session
from ..analysis.graph_facts import elements
from ..analysis.infinities import may_be_infinite, may_be_zero
from .annotations import annotations_in
from .caches import divide_caches
from .differences import expert_ops
from .imposing import is_whole
from .reshard import reshard
from .scattering import scatter_tokens
from .stage import ShardingStage, cuts_of, mark_partial

_SUMMABLE: Final = (DType.F16, DType.BF16, DType.F32)
_LATENCY: Final = 1 << 12
"""What starting an all-reduce costs, in elements."""
_UNBOUNDED: Final = 1 << 60


@dataclass(frozen=True)
class ShardCollectives(ShardingStage):
    """Turns each change of sharding into the cheapest collectives. Shapes are still global.

    Reductions first move past linear ops, to where partial sums have met and are smallest. The
    graph's `caches` are divided by position.

    over: the mesh axis; by default that of the sharded types.
    sequence: divide the tokens after each reduction, as tp-shard{sequence} does.
    """

    name = "shard-collectives"

    sequence: bool = False

    def run_over(self, graph: GraphOp, axis: str, session: Session) -> None:
        for op in annotations_in(graph, axis):
            if op.axis is not None or (op.sharding or Sharding(axis)).cuts != cuts_of(op.y):
                late = axis in sharded_axes(graph)
                advice = (
                    "add it before types have shardings" if late else "run shard-propagate first"
                )
                raise op.error(f"the types do not follow this annotation; {advice}")
        if axis in graph.caches.values():
            divide_caches(graph, axis)
        if annotations_in(graph, axis):
            experts = expert_ops(graph, axis)
            reshard(graph, axis, only_reductions=True)
            place_reductions(graph, axis, experts)
            if self.sequence:
                scatter_tokens(graph, axis, session)
            reshard(graph, axis)


@dataclass
class _Pending:
    """A value that could be held as a partial sum, as could its `terms`, which only it reads."""

    op: Op
    terms: list[_Pending]
    cost: int
    """The cheapest way to have the value whole."""
    reduce_here: bool


def place_reductions(graph: GraphOp, mesh_axis: str, fixed: Set[Op] = frozenset()) -> None:
    """Move all-reduces past linear ops, to where partial sums have met and are smallest.

    None passes the `fixed` ops, whose other operands differ between the ranks.
    """
    for block in open_blocks(graph.block):
        _place_among(block_ops(block), mesh_axis, fixed)


def _place_among(ops: Sequence[Op], mesh_axis: str, fixed: Set[Op]) -> None:
    pending: dict[SSAValue, _Pending] = {}
    for op in ops:
        if isinstance(op, AllReduceOp) and op.over == mesh_axis:
            if op.reduce == "sum":
                pending[op.results[0]] = _Pending(op, [], _cost(op), True)
        elif op in fixed:
            continue
        elif _is_addition(op):
            if not _extend(op, pending) and not _feeds_addition(op):
                _regroup(op, pending)
        elif not pending.keys().isdisjoint(op.operands):
            _extend(op, pending)
    todo = list(pending.values())
    while todo:
        node = todo.pop()
        if not node.reduce_here:
            todo += node.terms
        elif node.terms:
            _reduce_at(node, mesh_axis)


def _cost(op: Op) -> int:
    """Of reducing the op's result. One whose size depends on data, as an expert's, goes last."""
    graph = graph_of(op)
    assert graph is not None
    sizes = symbols(type_of(op.results[0]).size)
    unnamed = {name for name in sizes if name.startswith("?")}
    for value in graph.block.args if unnamed else ():
        unnamed -= symbols(type_of(value).size)
    return _UNBOUNDED if unnamed else elements(op.results[0]) + _LATENCY


def _is_addition(op: Op | None) -> bool:
    return op is not None and op.kind == "Add" and is_whole(op)


def _feeds_addition(op: Op) -> bool:
    user = users(op.results[0])[0] if op.results[0].has_one_use() else None
    return _is_addition(user) and user is not None and user.parent is op.parent


def _is_zero(value: SSAValue | None) -> bool:
    op = producer(value)
    if op is not None and op.kind in ("Expand", "Reshape"):
        return _is_zero(op.operands[0])
    if op is not None and op.kind == "ConstantOfShape":
        return op.attr("value") is None or not op.attr("value").array().any()
    array = array_of(value)
    return array is not None and not array.any()


def _may_give_infinity(op: Op, group: tuple[int, ...]) -> bool:
    """Partial sums of opposite signs would then add up to NaN, where the whole is infinite."""
    if op.kind == "Div":
        return may_be_zero(op.operands[1])
    others = (value for index, value in enumerate(op.inputs) if index not in group)
    return any(value is not None and may_be_infinite(value) for value in others)


def _linear_groups(op: Op) -> Sequence[tuple[int, ...]]:
    """A cast among floats counts too, but for rounding, unless a part could overflow in it."""
    if op.kind == "Cast":
        source, target = dtype_of(op.operands[0]), dtype_of(op.results[0])
        return [(0,)] if source in _SUMMABLE and target in (DType.F32, DType.BF16) else []
    factors = factors_of(op)
    return factors.linear if factors else ()


def _extend(op: Op, pending: dict[SSAValue, _Pending]) -> bool:
    """Note that the op's result could be partial, if it is linear in operands that could be."""
    inputs = op.inputs
    free = {
        i: v for i, v in enumerate(inputs) if v is not None and v in pending and v.has_one_use()
    }
    for group in _linear_groups(op) if free and len(op.results) == 1 and is_whole(op) else ():
        is_partial = free.keys() & group and all(i in free or _is_zero(inputs[i]) for i in group)
        if is_partial and not _may_give_infinity(op, group):
            terms = [pending.pop(free[i]) for i in group if i in free]
            earlier, here = sum(term.cost for term in terms), _cost(op)
            pending[op.results[0]] = _Pending(op, terms, min(earlier, here), here < earlier)
            return True
    return False


def _regroup(root: Op, pending: dict[SSAValue, _Pending]) -> None:
    """Reorder a tree of additions so that its partial sums are added to each other first."""
    inner, leaves, todo = [root], list[SSAValue](), list(root.operands)[::-1]
    while todo:
        value = todo.pop()
        op = producer(value)
        if op is not None and value not in pending and _is_addition(op) and _feeds_addition(op):
            inner.append(op)
            todo += list(op.operands)[::-1]
        else:
            leaves.append(value)
    partial = [value for value in leaves if value in pending and value.has_one_use()]
    if len(partial) < 2 or not dtype_of(root.results[0]).is_float:
        return
    builder = Builder(root)
    sums = [partial[0]]
    for value in partial[1:]:
        sums.append(builder.op("Add", sums[-1], value))
    rest = (value for value in leaves if value not in partial)
    replace(root, [reduce(lambda a, b: builder.op("Add", a, b), rest, sums[-1])])
    for op in inner[1:]:
        erase(op)
    for op in filter(None, map(producer, sums[1:])):
        _extend(op, pending)


def _reduce_at(node: _Pending, mesh_axis: str) -> None:
    [result], todo = node.op.results, [node]
    attributes, types = {"over": mesh_axis}, [type_of(result)]
    total = insert_after(
        result, lambda b: b.create(AllReduceOp.name, [result], attributes, types).results[0]
    )
    set_name(total, name_of(result))
    while todo:
        step = todo.pop()
        todo += step.terms
        if step.terms:
            mark_partial(step.op.results[0], mesh_axis, "sum")
        else:
            replace(step.op, step.op.operands)
