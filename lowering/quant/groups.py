"""Lowers `quant.dequantize_groups`, which no target has."""

from __future__ import annotations

import numpy as np
from xdsl.ir import SSAValue

from ...base.dims import ceil_div
from ...base.dtypes import DType
from ...base.weights import Dense, Weight, views
from ...base.weights.packing import GroupRows
from ...dialects.quant.build import dequantize_to
from ...dialects.quant.ops import DequantizeGroupsOp
from ...ir.builder import Builder
from ...ir.edit import replace
from ...ir.graph import GraphOp, ops_of
from ...ir.names import name_of
from ...ir.op import Op
from ...ir.query import known_shape, known_weight, users, weight_of
from ...rewrite.passes import Session
from .arithmetic import Arithmetic
from .contents import on_each_rank


def lower_groups(graph: GraphOp, arithmetic: Arithmetic, session: Session) -> None:
    slow: list[DequantizeGroupsOp] = []
    for op in ops_of(graph, DequantizeGroupsOp):
        if (matmuls := _matmuls_along_axis(op)) and _has_whole_blocks(op):
            _sort(op, matmuls)
        else:
            slow.append(op)
    if slow:
        session.remark(
            slow[0],
            f"{len(slow)} of the weights have their groups scattered, and cannot be sorted into "
            "blocks, as when a rank has a part of each; those are dequantized in f32 on every run",
        )
    for op in slow:
        replace(op, [_look_up(op, arithmetic)])


def _matmuls_along_axis(op: DequantizeGroupsOp) -> list[Op]:
    """The readers of a matrix, if all of them contract the grouped axis with an activation."""
    values = [op.y]
    if len(known_shape(op.y)) != 2:
        return []
    if op.axis % 2:
        turns = users(op.y)
        if any(turn.kind != "Transpose" or turn.attr("perm") == (0, 1) for turn in turns):
            return []
        values = [turn.results[0] for turn in turns]
    uses = [(user, value) for value in values for user in users(value)]
    fits = all(user.kind == "MatMul" and user.operands[0] is not value for user, value in uses)
    return [user for user, _ in uses] if fits else []


def _has_whole_blocks(op: DequantizeGroupsOp) -> bool:
    length, groups = known_shape(op.q)[op.axis], weight_of(op.groups)
    if groups is None or weight_of(op.q) is None or not isinstance(length, int):
        return False
    is_vector = groups.shape[1 - op.axis % 2] == 1
    if not is_vector or known_shape(op.scale)[op.axis] != ceil_div(length, op.block):
        return False
    blocks = np.arange(length) // op.block
    return all((np.sort(part.array(), None) == blocks).all() for part in on_each_rank(groups))


def _sort(op: DequantizeGroupsOp, matmuls: list[Op]) -> None:
    """The weight's rows and the activations' columns are put in the same new order."""
    b, axis, codes = Builder(op), op.axis % 2, known_weight(op.q)
    groups = views.reshaped(known_weight(op.groups), (codes.shape[axis],))
    first = (axis, 1 - axis)
    rows: Weight = views.transposed(GroupRows(views.transposed(codes, first), groups), first)
    q = b.constant(rows, name=name_of(op.q))
    parameters = [op.scale, *filter(None, [op.zero])]
    attributes = {"axis": axis, "block": op.block, "accuracy_level": op.accuracy_level}
    positions = Dense.of(np.arange(groups.static_shape[0]), DType.I32)
    order = b.constant(GroupRows(positions, groups), name=name_of(op.groups))
    for matmul in matmuls:
        x, w = matmul.operands
        matmul.set_inputs([Builder(matmul).op("Gather", x, order, axis=-1), w])
    replace(op, [dequantize_to(b, op.to, q, *parameters, **attributes)])


def _look_up(op: DequantizeGroupsOp, arithmetic: Arithmetic) -> SSAValue:
    b, shape, groups = Builder(op), known_shape(op.q), known_shape(op.groups)
    axis = op.axis % len(shape)
    is_vector = all(size == 1 for each, size in enumerate(groups) if each != axis)
    numbers = b.reshape(op.groups, [shape[axis]]) if is_vector else b.expand(op.groups, shape)

    def spread(parameter: SSAValue) -> SSAValue:
        kind = "Gather" if is_vector else "GatherElements"
        return b.op(kind, arithmetic.codes(parameter), numbers, axis=axis)

    codes = arithmetic.codes(op.q)
    codes = codes if op.zero is None else b.op("Sub", codes, spread(op.zero))
    return b.cast(b.op("Mul", codes, spread(op.scale)), op.to)
