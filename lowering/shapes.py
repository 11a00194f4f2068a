"""Recovers from result types the shape operands that the IR leaves out."""

from __future__ import annotations

from typing import NamedTuple

from ..base.dims import Dim, PerRank, Shape, is_nonnegative, same
from ..ir.op import Op
from ..ir.traits import OperandInTypes
from ..ir.types import shape_of


class ShapeOperand(NamedTuple):
    """The operand to append to an op's others."""

    values: tuple[Dim, ...]
    allow_zero: bool = False
    """Whether a Reshape must take 0 as a size, and not as "copy this dim"."""


def shape_operand(op: Op) -> ShapeOperand | None:
    """None for an op that lacks nothing."""
    kind, implied = op.kind, op.get_trait(OperandInTypes)
    if implied is None or len(op.operands) != implied.index or "num_outputs" in op.attributes:
        return None
    shapes = [shape for result in op.results if (shape := shape_of(result)) is not None]
    if len(shapes) != len(op.results):
        raise op.error("has neither a shape operand nor a result type of known rank")
    if kind == "Split":
        axis: int = op.attr("axis")
        return ShapeOperand(_known(op, tuple(shape[axis] for shape in shapes)))
    if kind == "ConstantOfShape":
        return ShapeOperand(_known(op, shapes[0]))
    source = shape_of(op.operands[0]) or ()
    return _reshape(op, source, shapes[0]) if kind == "Reshape" else _expand(op, source, shapes[0])


def _known(op: Op, shape: Shape) -> tuple[Dim, ...]:
    known = tuple(dim for dim in shape if dim is not None)
    if len(known) != len(shape):
        raise op.error("its result has an unknown dim; name the dim, or give the shape operand")
    return known


def _is_static(dim: Dim | None) -> bool:
    return isinstance(dim, int) or (isinstance(dim, PerRank) and all(map(_is_static, dim.values)))


def _reshape(op: Op, source: Shape, target: Shape) -> ShapeOperand:
    """A constant target wherever 0 and -1 can spell one that also suits empty tensors."""
    dynamic = [axis for axis, dim in enumerate(target) if not _is_static(dim)]
    static = [dim for dim in target if dim is not None and _is_static(dim)]
    if all(is_nonnegative(dim - 1) for dim in static):
        copied = all(axis < len(source) and same(source[axis], target[axis]) for axis in dynamic)
        # -1 is undefined beside a dim that may be 0, so the two are never mixed.
        if copied or len(dynamic) == 1:
            mark = 0 if copied else -1
            marked = tuple(mark if axis in dynamic else dim for axis, dim in enumerate(target))
            return ShapeOperand(_known(op, marked))
    return ShapeOperand(_known(op, target), allow_zero=True)


def _expand(op: Op, source: Shape, target: Shape) -> ShapeOperand:
    """A 1 keeps a dim that the operand has already, which spares computing it."""
    padded = (1,) * (len(target) - len(source)) + source
    kept = tuple(1 if old == new else new for old, new in zip(padded, target, strict=True))
    return ShapeOperand(_known(op, kept))
