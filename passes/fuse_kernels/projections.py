"""Joins the matmuls that read one value, such as Q, K and V, into one matmul and a Split."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from os.path import commonprefix

from xdsl.ir import SSAValue

from ...base.weights import Weight, views
from ...dialects.quant.ops import DequantizeOp
from ...dialects.tensor.factors.layout import permutation
from ...ir.builder import Builder
from ...ir.edit import replace
from ...ir.graph import GraphOp
from ...ir.names import name_of
from ...ir.op import Op
from ...ir.query import known_dims, known_weight, producer, users, weight_of
from ...ir.types import dtype_of, shape_of


def join_projections(graph: GraphOp) -> None:
    siblings: dict[tuple[SSAValue, object], list[Op]] = defaultdict(list)
    for op in graph.ops:
        if op.kind == "MatMul" and shape_of(op.results[0]) and (form := _form(op.operands[1])):
            siblings[op.operands[0], form].append(op)
    for (x, _), ops in siblings.items():
        if len(ops) > 1:
            _join(x, ops)


def _is_own(value: SSAValue) -> bool:
    """A weight that has other readers would be stored twice."""
    return len(users(value)) == 1


def _form(w: SSAValue) -> object:
    """Equal for the matrices that can be joined, and None for a value that is no such matrix.

    Their contractions must be written alike: only the ranks' own sizes could tell otherwise.
    """
    if len(shape := shape_of(w) or ()) != 2 or not _is_own(w):
        return None
    if weight_of(w) is not None:
        return ("stored", shape[0])
    op, columns = _dequantize_of(w)
    if op is None or not all(weight_of(v) and _is_own(v) for v in op.operands) or not _is_own(op.y):
        return None
    is_along_columns = op.axis is not None and op.axis % 2 == columns
    if op.axis is None or is_along_columns == bool(op.block):
        return None  # Each column needs scales of its own.
    return shape[0], columns, *op.attrs.items(), *map(dtype_of, op.operands)


def _dequantize_of(w: SSAValue) -> tuple[DequantizeOp | None, int]:
    """With the axis of its operands that holds the columns of `w`."""
    turn = producer(w, "Transpose")
    is_turned = turn is not None and permutation(turn) == (1, 0)
    op = producer(turn.operands[0] if turn and is_turned else w)
    return op if isinstance(op, DequantizeOp) else None, int(not is_turned)


def _lies_transposed(weight: Weight) -> bool:
    """Whether its file has it with the axes swapped, as torch stores a Linear's."""
    if isinstance(weight, views.Transpose):
        return True
    return isinstance(weight, views.View) and _lies_transposed(weight.source)


def _name(values: Sequence[SSAValue]) -> str:
    stem = commonprefix([name_of(value) or "" for value in values]).rstrip("._/")  # noqa: RUF071
    return stem and f"{stem}.joined"


def _joined_floats(builder: Builder, values: Sequence[SSAValue]) -> SSAValue:
    weights, name = tuple(map(known_weight, values)), _name(values)
    if all(map(_lies_transposed, weights)):  # Writing it is then a plain copy, at twice the speed.
        rows = tuple(views.transposed(weight, (1, 0)) for weight in weights)
        return builder.transpose(builder.constant(views.Concat(rows, 0), name=name), (1, 0))
    return builder.constant(views.Concat(weights, 1), name=name)


def _joined_codes(builder: Builder, values: Sequence[SSAValue]) -> SSAValue:
    found = [_dequantize_of(value) for value in values]
    ops, columns = [op for op, _ in found if op is not None], found[0][1]
    operands: list[SSAValue] = []
    every = zip(*(op.operands for op in ops), strict=True)
    for parts, suffix in zip(every, ("quantized", "scale", "zero_point"), strict=False):
        weights, name = tuple(map(known_weight, parts)), _name([op.q for op in ops])
        joined = views.Concat(weights, columns if len(weights[0].shape) == 2 else 0)
        operands.append(builder.constant(joined, name=name and f"{name}_{suffix}"))
    matrix = builder.op(ops[0].kind, *operands, **ops[0].attrs)
    return builder.transpose(matrix, (1 - columns, columns))


def _join(x: SSAValue, ops: list[Op]) -> None:
    values, builder = [op.operands[1] for op in ops], Builder(ops[0])
    joined = (_joined_floats if weight_of(values[0]) else _joined_codes)(builder, values)
    parts = builder.split(builder.op("MatMul", x, joined), -1, [known_dims(w)[1] for w in values])
    for op, part in zip(ops, parts, strict=True):
        replace(op, [part])
