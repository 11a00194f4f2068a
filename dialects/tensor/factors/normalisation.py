"""Rows for ops that keep their shape but look along an axis."""

from __future__ import annotations

from xdsl.ir import SSAValue

from ....base.dtypes import DType
from ....ir.factors import (
    Axis,
    Factor,
    FactorMap,
    NoFactorsError,
    Role,
    axis_of,
    broadcast_operand,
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
    axes = static_ints(op, "axis")
    if len(axes) != 1:
        raise op.error("needs one axis")
    return _along(op, axes[0])


def layer_norm(op: Op, x: SSAValue, axis: int, role: Role) -> FactorMap:
    """A norm over the axes from `axis` on, whose results are `x` normalised and two statistics."""
    layout = fresh(ranked(x))
    axis = axis_of(op, axis, len(layout))
    for factor in layout[axis:]:
        factor.role = role
    statistics: list[Axis] = [*layout[:axis], *[()] * (len(layout) - axis)]
    parameters = [broadcast_operand(value, layout) for value in op.inputs[1:]]
    return FactorMap([layout, *parameters], [layout, statistics, statistics])


@factors_for("LayerNormalization", "RMSNormalization")
def _layer_norm(op: Op) -> FactorMap:
    stash = DType(op.attr("stash_type")) if len(op.results) > 1 else None
    role = Role.STATISTIC if stash is None else Role.WHOLE
    factors = layer_norm(op, op.operands[0], op.attr("axis"), role)
    factors.dtypes = [None, stash, stash]
    return factors


@factors_for("BatchNormalization", "InstanceNormalization")
def _channel_norm(op: Op) -> FactorMap:
    layout = fresh(ranked(op.operands[0]))
    if op.attr("training_mode") or len(layout) < 2:
        raise NoFactorsError
    factors = FactorMap([layout, *[layout[1:2]] * (len(op.operands) - 1)], [layout])
    return factors if op.kind == "BatchNormalization" else factors.mark(Role.WHOLE, layout[2:])


@factors_for("GroupNormalization")
def _group_norm(op: Op) -> FactorMap:
    shape, groups = ranked(op.operands[0]), Factor(op.attr("num_groups"))
    layout: list[Axis] = [*fresh(shape[:1]), *fresh(shape[1:], Role.WHOLE)]
    channels, count = shape[1] if len(shape) > 1 else None, op.attr("num_groups")
    if not isinstance(channels, int) or count < 1 or channels % count:
        return FactorMap([layout], [layout])
    layout[1] = (groups, Factor(channels // count, Role.WHOLE))
    return FactorMap([layout, layout[1:2], layout[1:2]], [layout], counts={"num_groups": groups})
