"""Which values differ between the ranks of a mesh axis, in a graph whose shapes are local."""

from __future__ import annotations

from collections.abc import Set
from typing import Any

from xdsl.ir import SSAValue

from ...dialects.collective.ops import AllGatherOp, AllReduceOp, BroadcastOp, MeshOp
from ...ir.graph import GraphOp, nested_ops
from ...ir.names import name_of
from ...ir.op import Op
from ...ir.per_rank import depends_on_rank, for_rank


def differs_over(said: Any, mesh_axis: str) -> bool:
    """Whether an attribute value, weight or type depends on the position along this axis."""
    return depends_on_rank(said) and for_rank(said, {mesh_axis: 0}) != said


def differing_values(graph: GraphOp, mesh_axis: str) -> set[SSAValue]:
    """The top-level values that the ranks of one group may not hold alike."""
    split = set(graph.ports_over(mesh_axis))
    values: set[SSAValue] = {value for value in graph.block.args if name_of(value) in split}
    for op in graph.ops:
        if isinstance(op, MeshOp) and op.over == mesh_axis:
            unites = isinstance(op, AllReduceOp | AllGatherOp | BroadcastOp)
            differs = not unites or op.ranks != graph.axes[mesh_axis]
        else:
            said = (_says_so(each, mesh_axis) for each in (op, *nested_ops(op)))
            differs = not values.isdisjoint(op.reads()) or any(said)
        if differs:
            values.update(op.results)
    return values


def _says_so(op: Op, mesh_axis: str) -> bool:
    if isinstance(op, MeshOp) and op.over == mesh_axis:
        return True
    return differs_over((*op.attrs.values(), *(result.type for result in op.results)), mesh_axis)


def expert_ops(graph: GraphOp, mesh_axis: str) -> Set[Op]:
    """The ops that `ep-shard` has made differ over this axis. Other passes leave them whole."""
    if mesh_axis not in graph.experts:
        return frozenset()
    values = differing_values(graph, mesh_axis)
    ops = [op for op in graph.ops[:-1] if not values.isdisjoint((*op.reads(), *op.results))]
    return {each for op in ops for each in (op, *nested_ops(op))}
