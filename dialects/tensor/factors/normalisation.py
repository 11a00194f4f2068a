"""Rows for ops that keep their shape but look along an axis."""

from __future__ import annotations

from ....base.dtypes import DType
from ....ir.factors import (
    Axis,
    Factor,
    FactorMap,
    NoFactorsError,
    Role,
    aligned,
    axis_of,
    factors_for,
    fresh,
    ranked,
)
from ....ir.op import Op
from .layout import static_ints


def _along(op: Op, axis: int) -> FactorMap:
    layout = fresh(ranked(op.operands[0]))
    return FactorMap([layout], [layout]).whole(axis_of(op, axis, len(layout)))


@factors_for("Softmax", "LogSoftmax", "Hardmax", "LpNormalization")
def _softmax(op: Op) -> FactorMap:
    return _along(op, op.attr("axis"))


@factors_for("CumSum", "CumProd")
def _cumulative(op: Op) -> FactorMap:
    axes = static_ints(op, 1)
    if len(axes) != 1:
        raise op.error("needs one axis")
    return _along(op, axes[0])


@factors_for("LayerNormalization", "RMSNormalization")
def _layer_norm(op: Op) -> FactorMap:
    layout = fresh(ranked(op.operands[0]))
    axis = axis_of(op, op.attr("axis"), len(layout))
    for factor in layout[axis:]:
        factor.role = Role.STATISTIC if len(op.results) == 1 else Role.WHOLE
    statistics: list[Axis] = [*layout[:axis], *[()] * (len(layout) - axis)]
    parameters = [None if v is None else aligned(ranked(v), layout) for v in op.inputs[1:]]
    stash = DType(op.attr("stash_type")) if len(op.results) > 1 else None
    return FactorMap([layout, *parameters], [layout, statistics, statistics], [None, stash, stash])


@factors_for("BatchNormalization", "InstanceNormalization")
def _channel_norm(op: Op) -> FactorMap:
    layout = fresh(ranked(op.operands[0]))
    if op.attr("training_mode") or len(layout) < 2:
        raise NoFactorsError
    factors = FactorMap([layout, *[layout[1:2]] * (len(op.operands) - 1)], [layout])
    return factors if op.kind == "BatchNormalization" else factors.mark(Role.WHOLE, layout[2:])


@factors_for("GroupNormalization")
def _group_norm(op: Op) -> FactorMap:
    shape = ranked(op.operands[0])
    layout: list[Factor] = [*fresh(shape[:1]), *fresh(shape[1:], Role.WHOLE)]
    return FactorMap([layout], [layout])
