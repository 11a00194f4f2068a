"""Rows for collectives, which let one kind of parallelism pass through another's."""

from __future__ import annotations

from typing import cast

from ...ir.factors import Factor, FactorMap, Role, axis_of, factors_for, fresh, ranked
from ...ir.op import Op
from .ops import MeshOp


@factors_for(
    "collective.all_reduce", "collective.broadcast", "collective.shard", "collective.to_partial"
)
def _unchanged(op: Op) -> FactorMap:
    layout = fresh(ranked(op.operands[0]))
    return FactorMap([layout], [layout])


def _resized(op: Op, divided: str | None, joined: str | None) -> FactorMap:
    source, ranks = fresh(ranked(op.operands[0])), cast("MeshOp", op).ranks
    result = list(source)
    for attribute in filter(None, (divided, joined)):
        axis = axis_of(op, op.attr(attribute), len(source))
        size = result[axis].size
        if size is not None and attribute == divided:
            if isinstance(size, int) and size % ranks:
                raise op.error(f"{ranks} ranks do not divide a dim of {size}")
            size = size // ranks
        elif size is not None:
            size = size * ranks
        source[axis].role, result[axis] = Role.WHOLE, Factor(size, Role.WHOLE)
    return FactorMap([source], [result])


@factors_for("collective.all_gather")
def _gather(op: Op) -> FactorMap:
    return _resized(op, None, "axis")


@factors_for("collective.reduce_scatter", "collective.slice")
def _scatter(op: Op) -> FactorMap:
    return _resized(op, "axis", None)


@factors_for("collective.all_to_all")
def _all_to_all(op: Op) -> FactorMap:
    return _resized(op, "split_axis", "concat_axis")
