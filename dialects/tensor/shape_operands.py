"""Moves shape operands into result types, and recovers them from there for a written file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from xdsl.ir import SSAValue

from ...base import dims
from ...base.dims import Dim, PerRank, Shape
from ...ir.inference import infer
from ...ir.op import Op
from ...ir.query import dims_of
from ...ir.traits import OperandInTypes
from ...ir.types import TensorType, ValueType, dtype_of, shape_of, stated_dims, tensor
from .factors.layout import reshape_target


def proven_types(op: Op) -> list[ValueType] | None:
    """Result types that say all that the op's shape operand or `num_outputs` does."""
    if (implied := op.get_trait(OperandInTypes)) is None:
        return None
    written = dims_of(op.input(implied.index))
    if written is None and "num_outputs" not in op.attributes:
        return None
    if op.kind == "Reshape":
        target = _reshape_target(op, written or ())
        return None if target is None else [tensor(dtype_of(op.operands[0]), target)]
    types = infer(op)
    for kind in types:
        if not isinstance(kind, TensorType) or kind.shape is None or None in kind.shape:
            return None
    return types


def without_shape(op: Op) -> tuple[list[SSAValue | None], dict[str, Any]]:
    """The operands and attributes that remain once the result types are proven."""
    kept = {k: v for k, v in op.attrs.items() if k not in ("allowzero", "num_outputs")}
    return op.inputs[: cast("OperandInTypes", op.get_trait(OperandInTypes)).index], kept


def _reshape_target(op: Op, written: Sequence[Dim]) -> list[Dim | None] | None:
    target, source = reshape_target(op), shape_of(op.operands[0])
    if target is None:
        return None
    total = None if source is None else dims.product(source)
    if -1 in written and target[axis := written.index(-1)] is None:
        target[axis] = _remaining(total, target[:axis] + target[axis + 1 :])
    if None in target:
        return None
    # A computed size that comes out as -1 would be a wildcard.
    if all(dim == -1 or _is_size(dim) for dim in written):
        return target
    return target if -1 not in written and dims.same(total, dims.product(target)) else None


def _is_size(dim: Dim) -> bool:
    """Whether `dim` is never negative, empty inputs aside."""
    if dims.is_nonnegative(dim):
        return True
    shifted = {name: dims.symbol(name) + 1 for name in dims.symbols(dim)}
    return dims.is_nonnegative(dims.substitute(dim, shifted))


def _remaining(total: Dim | None, others: Sequence[Dim | None]) -> Dim | None:
    """What -1 stands for. The op runs only where the division is exact."""
    divisor: Dim = 1
    for dim in others:
        if total is None or dim is None or dim == 0:
            return None
        quotient = dims.exact_div(total, dim)
        total, divisor = (total, divisor * dim) if quotient is None else (quotient, divisor)
    if total is None or (isinstance(total, int) and isinstance(divisor, int) and total % divisor):
        return None
    return dims.floor_div(total, divisor)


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
    source = stated_dims(op.operands[0])  # With none stated, no dim is copied.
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
    if all(dims.is_nonnegative(dim - 1) for dim in static):
        copied = all(
            axis < len(source) and dims.same(source[axis], target[axis]) for axis in dynamic
        )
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
