"""The `shard-collectives` pass."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.ir import SSAValue

from ...dialects.collective.ops import (
    AllGatherOp,
    AllReduceOp,
    AllToAllOp,
    MeshOp,
    ShardOp,
    SliceOp,
)
from ...ir.builder import Builder
from ...ir.edit import merge_duplicates, replace
from ...ir.graph import GraphOp, sharded_axes
from ...ir.op import Op
from ...ir.sharding import Sharding
from ...ir.types import type_of
from ...rewrite.passes import Session
from ..analysis.cuts import Cuts, can_gather, contains, is_even
from .annotations import annotations_in
from .reductions import place_reductions
from .stage import ShardingStage, cuts_of, held_as


@dataclass(frozen=True)
class ShardCollectives(ShardingStage):
    """Turns each change of sharding into collectives. Shapes are still global.

    All-reduces then move past linear ops, to where partial sums have met and are smallest.

    over: the mesh axis; by default that of the sharded types.
    """

    name = "shard-collectives"

    def run_over(self, graph: GraphOp, axis: str, session: Session) -> None:
        changes = annotations_in(graph, axis)
        for op in changes:
            if op.axis is not None or (op.sharding or Sharding(axis)).cuts != cuts_of(op.y):
                late = axis in sharded_axes(graph)
                advice = (
                    "add it before types have shardings" if late else "run shard-propagate first"
                )
                raise op.error(f"the types do not follow this annotation; {advice}")
        for op in changes:
            replace(op, [_communicate(op, axis)])
        if changes:
            merge_duplicates(graph.block, only=lambda op: isinstance(op, MeshOp | ShardOp))
            place_reductions(graph, axis)


def _communicate(op: ShardOp, mesh_axis: str) -> SSAValue:
    value, need, builder = op.x, cuts_of(op.y), Builder(op)
    kind, held = type_of(value), cuts_of(value)

    def step(x: SSAValue, collective: type[Op], cuts: Cuts, **attributes: object) -> SSAValue:
        attributes["over"] = mesh_axis
        return builder.create(
            collective.name, [x], attributes, [held_as(x, mesh_axis, cuts)]
        ).results[0]

    if kind.sharding and (reduction := kind.sharding.partial):
        value = step(value, AllReduceOp, (), reduce=None if reduction == "sum" else reduction)
    if _is_exchange(held, need):
        return step(value, AllToAllOp, need, split_axis=need[0][0], concat_axis=held[0][0])
    if not contains(held, need):
        if not can_gather(held):
            raise op.error(f"cannot gather {kind}: its parts must cover one axis")
        value, held = step(value, AllGatherOp, (), axis=min(dict(held))), ()
    for axis, cut in need:
        if dict(held).get(axis) != cut:
            held = tuple(sorted({**dict(held), axis: cut}.items()))
            value = step(value, SliceOp, held, axis=axis)
    return value


def _is_exchange(held: Cuts, need: Cuts) -> bool:
    """Whether the division only moves from one axis to another, in equal consecutive parts."""
    if len(held) != 1 or len(need) != 1 or held[0][0] == need[0][0]:
        return False
    return all(is_even(cut) and cut.outer == 1 for _, cut in (*held, *need))
