"""Rows for the grouped ops. Their columns and contraction divide as a MatMul's do."""

from __future__ import annotations

from dataclasses import replace

from ....base.dims import Shape
from ....base.dtypes import DType
from ....ir.factors import (
    Factor,
    FactorMap,
    Role,
    axis_of,
    broadcast_operand,
    factors_for,
    fresh,
    ranked,
    unify,
)
from ....ir.op import Op


def _grouped(op: Op, stack_rank: int) -> tuple[list[Factor], Factor, Shape]:
    """The layout of `x`, the factor that counts groups, and the shape of one group's operand."""
    shape, stack, sizes = ranked(op.operands[0]), ranked(op.operands[1]), op.attr("sizes")
    if len(shape) < 2 or len(stack) != stack_rank:
        raise op.error(f"needs operands of rank 2 or more and of rank {stack_rank}")
    layout, axis = fresh(shape), axis_of(op, op.attr("axis"), len(shape))
    if axis == len(shape) - 1:
        raise op.error("the groups cannot lie along the last axis")
    unify(op, shape[axis], sum(sizes))
    layout[axis].role = Role.WHOLE
    layout[-1].size = unify(op, shape[-1], stack[1])
    return layout, Factor(unify(op, stack[0], len(sizes)), Role.WHOLE), stack[1:]


@factors_for("tensor.grouped_matmul")
def _grouped_matmul(op: Op) -> FactorMap:
    layout, groups, matrix = _grouped(op, 3)
    inner, columns = layout[-1], Factor(matrix[1])
    inner.role = Role.REDUCED
    return FactorMap(
        [layout, [groups, inner, columns]],
        [[*layout[:-1], columns]],
        linear=((0,), (1,)),
        is_matmul=True,
    )


@factors_for("tensor.grouped_matmul_integer")
def _grouped_matmul_integer(op: Op) -> FactorMap:
    factors = _grouped_matmul(op)
    groups_and_columns = (factors.operands[1] or ())[::2]
    zeros = broadcast_operand(op.input("w_zeros"), groups_and_columns)
    return replace(
        factors, operands=[*factors.operands, None, zeros], dtypes=[DType.I32], linear=()
    )


@factors_for("tensor.grouped_bias")
def _grouped_bias(op: Op) -> FactorMap:
    layout, groups, _ = _grouped(op, 2)
    return FactorMap([layout, [groups, layout[-1]]], [layout])
