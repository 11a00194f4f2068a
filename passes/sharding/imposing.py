"""Divides ops that propagation has left whole, in a graph whose types have shardings."""

from __future__ import annotations

from collections.abc import Container, Iterable

from xdsl.ir import SSAValue

from ...dialects.collective.ops import ShardOp
from ...ir.builder import Builder
from ...ir.edit import redirect
from ...ir.graph import ReturnOp
from ...ir.names import name_of, set_name
from ...ir.op import Op
from ...ir.query import users
from ...ir.sharding import Sharding
from ...ir.types import type_of
from ...ir.xdsl_internals import set_type
from ..analysis.cuts import Cuts
from ..analysis.division import Division
from .annotations import is_annotation
from .stage import cuts_of, held_as, mark_partial


def is_whole(op: Op) -> bool:
    return not any(type_of(value).sharding for value in (*op.operands, *op.results))


def change(builder: Builder, value: SSAValue, mesh_axis: str, need: Cuts) -> SSAValue:
    """`value` held as `need` says, by a `collective.shard` op for the planner to replace."""
    attributes = {"over": mesh_axis, "sharding": Sharding(mesh_axis, need)}
    kind = held_as(value, mesh_axis, need)
    return builder.create(ShardOp.name, [value], attributes, [kind]).results[0]


def impose(
    divisions: Iterable[Division], mesh_axis: str, returned: Container[SSAValue] = ()
) -> None:
    """Divide these ops, which come in the graph's order. All others get what they had before.

    Only the `returned` values leave the graph in parts.
    """
    by_op = {division.op: division for division in divisions}
    for op, division in by_op.items():
        for index, (value, need) in enumerate(zip(op.inputs, division.needs, strict=True)):
            if value is not None and need != cuts_of(value):
                op.set_input(index, change(Builder.after(value), value, mesh_axis, need))
        for result, cuts in zip(op.results, division.gives, strict=True):
            uses = list(result.uses)
            if division.partial:
                redirect(uses, total := change(Builder.after(result), result, mesh_axis, ()))
                set_name(total, name_of(result))
                mark_partial(result, mesh_axis, division.partial)
            elif cuts:
                set_type(result, held_as(result, mesh_axis, cuts))
                served = {op for op in users(result) if op in by_op or is_annotation(op, mesh_axis)}
                if result in returned:
                    served.update(op for op in users(result) if isinstance(op, ReturnOp))
                if uses := [use for use in uses if use.operation not in served]:
                    redirect(uses, change(Builder.after(result), result, mesh_axis, ()))
