"""Joins the matmuls that read one value, such as Q, K and V, into one matmul and a Split."""

from __future__ import annotations

from collections import defaultdict
from os.path import commonprefix

from xdsl.ir import SSAValue

from ...base.weights import Weight, views
from ...ir.builder import Builder
from ...ir.edit import replace
from ...ir.graph import GraphOp
from ...ir.names import name_of
from ...ir.op import Op
from ...ir.query import known_weight, users, weight_of
from ...ir.types import shape_of


def join_projections(graph: GraphOp) -> None:
    siblings: dict[SSAValue, list[Op]] = defaultdict(list)
    for op in filter(_is_projection, graph.ops):
        siblings[op.operands[0]].append(op)
    for x, ops in siblings.items():
        if len(ops) > 1:
            _join(x, ops)


def _is_projection(op: Op) -> bool:
    """A weight that has other readers would be stored twice."""
    if op.kind != "MatMul" or (weight := weight_of(op.operands[1])) is None:
        return False
    is_own = len(users(op.operands[1])) == 1
    return is_own and len(weight.shape) == 2 and bool(shape_of(op.results[0]))


def _lies_transposed(weight: Weight) -> bool:
    """Whether its file has it with the axes swapped, as torch stores a Linear's."""
    if isinstance(weight, views.Transpose):
        return True
    return isinstance(weight, views.View) and _lies_transposed(weight.source)


def _join(x: SSAValue, ops: list[Op]) -> None:
    weights, builder = tuple(known_weight(op.operands[1]) for op in ops), Builder(ops[0])
    if len({weight.shape[0] for weight in weights}) > 1:
        return  # Only the ranks' own sizes can tell that they are equal.
    stem = commonprefix([name_of(op.operands[1]) or "" for op in ops]).rstrip("._/")  # noqa: RUF071
    name = stem and f"{stem}.joined"
    if all(map(_lies_transposed, weights)):  # Writing it is then a plain copy, at twice the speed.
        rows = tuple(views.transposed(weight, (1, 0)) for weight in weights)
        joined = builder.transpose(builder.constant(views.Concat(rows, 0), name=name), (1, 0))
    else:
        joined = builder.constant(views.Concat(weights, 1), name=name)
    parts = builder.split(builder.op("MatMul", x, joined), -1, [w.shape[1] for w in weights])
    for op, part in zip(ops, parts, strict=True):
        replace(op, [part])
