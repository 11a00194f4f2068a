"""Stage 3: turn each change of sharding into collectives. Shapes are still global."""

from __future__ import annotations

from xdsl.ir import SSAValue

from ...dialects.collective.ops import AllGatherOp, AllReduceOp, AllToAllOp, SliceOp
from ...ir.builder import Builder
from ...ir.edit import merge_duplicates, replace
from ...ir.graph import GraphOp
from ...ir.op import Op
from ...ir.sharding import Sharding
from ...ir.types import tensor, type_of
from ..analysis.cuts import Cuts, can_gather, contains, is_even
from .annotations import is_annotation
from .reductions import place_reductions


def cuts_of(value: SSAValue | None) -> Cuts:
    sharding = None if value is None else type_of(value).sharding
    return sharding.cuts if sharding else ()


def insert_collectives(graph: GraphOp, mesh_axis: str) -> None:
    for op in graph.ops:
        if is_annotation(op, mesh_axis):
            replace(op, [_communicate(op, mesh_axis)])
    merge_duplicates(graph.block, only=lambda op: op.name.startswith("collective."))
    place_reductions(graph, mesh_axis)


def _communicate(op: Op, mesh_axis: str) -> SSAValue:
    value, need, builder = op.operands[0], cuts_of(op.results[0]), Builder(op)
    kind, held = type_of(value), cuts_of(value)

    def step(x: SSAValue, collective: type[Op], cuts: Cuts, **attributes: object) -> SSAValue:
        result = tensor(kind.dtype, kind.shape, Sharding(mesh_axis, cuts) if cuts else None)
        attributes["over"] = mesh_axis
        return builder.create(collective.name, [x], attributes, [result]).results[0]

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
