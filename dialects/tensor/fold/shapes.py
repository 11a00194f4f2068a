"""Moves shape operands into result types."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

from xdsl.ir import SSAValue

from ....base import dims
from ....base.dims import Dim
from ....ir.inference import infer
from ....ir.op import Op
from ....ir.query import dims_of
from ....ir.traits import OperandInTypes
from ....ir.types import TensorType, ValueType, dtype_of, shape_of, tensor
from ..factors.layout import reshape_target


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
