"""Finds the ops that treat each row by itself, and builds them again for other rows.

A value's rows are its leading axes, however many: `[T, k, N]` has the same `T * k` rows as
`[T * k, N]`.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue

from ...base.dims import Dim, Shape, product
from ...dialects.collective.ops import MeshOp
from ...dialects.tensor.routing import REGROUPINGS
from ...ir.builder import Builder
from ...ir.factors import Factor, Role, axes_with, factors_of
from ...ir.names import name_of, set_name
from ...ir.op import Op
from ...ir.query import known_shape
from ...ir.traits import is_repeatable
from ...ir.types import ValueType, dtype_of, shape_of, tensor
from .division import layout_at


def row_axes(value: SSAValue, rows: Dim) -> int:
    """How many leading axes make up `rows`; 0 if none do, or if a dim is unknown."""
    shape = shape_of(value)
    if shape is None or None in shape:
        return 0
    return next((n for n in range(1, len(shape) + 1) if product(shape[:n]) == rows), 0)


def row_operands(op: Op, rows: Dim) -> list[bool] | None:
    """Which of `op.inputs` have the rows, if each row of the results needs only that row."""
    [count, *others] = {row_axes(result, rows) for result in op.results} or {0}
    if not count or others or not is_repeatable(op) or isinstance(op, MeshOp):
        return None
    if op.kind in REGROUPINGS:
        have = [index == 0 for index in range(len(op.inputs))]
        return have if row_axes(op.operands[0], rows) else None
    if (factors := factors_of(op)) is None:
        return None
    lead = list((factors.results[0] or ())[:count])
    own = [axis for axis in lead if isinstance(axis, Factor) and axis.role is Role.PARALLEL]
    results = factors.results[: len(op.results)]
    if len(own) != count or any(list((layout or ())[:count]) != lead for layout in results):
        return None
    have = list[bool]()
    for index in range(len(op.inputs)):
        found = [axes_with(layout_at(factors.operands, index), factor) for factor in own]
        if any(found) and found != [[axis] for axis in range(count)]:
            return None
        have.append(any(found))
    return have


def with_rows(value: SSAValue, rows: Dim, new: Dim) -> Shape:
    """The shape of `value` with `new` rows on its first axis. Its rank stays, and so do axes."""
    count = row_axes(value, rows)
    return (new, *[1] * (count - 1), *known_shape(value)[count:])


def copy_op(
    b: Builder, op: Op, inputs: Sequence[SSAValue | None], shapes: Sequence[Shape] | None = None
) -> Sequence[SSAValue]:
    """The op again, on other operands. `shapes` are those of its results, where they change."""
    shapes = list(map(known_shape, op.results)) if shapes is None else shapes
    if op.kind in REGROUPINGS and inputs[0] is not None:
        return [b.reshape(inputs[0], shapes[0])]
    types: list[ValueType] = list(map(tensor, map(dtype_of, op.results), shapes))
    copy = Builder(b.where, op.location).create(op.kind, inputs, op.attrs, types)
    for new, old in zip(copy.results, op.results, strict=True):
        set_name(new, name_of(old))
    return copy.results
