"""Result types: from the op table where it has a row, and otherwise from the op itself."""

from __future__ import annotations

from collections.abc import Callable

from ..base.dtypes import DType
from .factors import FactorMap, factors_of, size_of
from .op import Op
from .signature import parameter_at
from .traits import Hook
from .types import NONE, UNKNOWN, ValueType, dtype_of, tensor


class HasResultTypes(Hook[Callable[[Op], list[ValueType]]]):
    """The result types of an op whose factors do not give them, such as an If or a store."""


def infer(op: Op) -> list[ValueType]:
    """What the operands and attributes prove about each result. Raises if the op is invalid."""
    if (own := op.get_trait(HasResultTypes)) is not None:
        types = own.function(op)
    elif (factors := factors_of(op)) is not None:
        types = [
            tensor(_dtype(op, factors, index), None if layout is None else map(size_of, layout))
            for index, layout in enumerate(factors.results[: len(op.results)])
        ]
    elif (types := op.fallback_types()) is None:
        types = [tensor(_dtype(op, None, 0), None)]
    types = [*types, *[UNKNOWN] * len(op.results)]
    return [NONE if r.type is NONE else t for r, t in zip(op.results, types, strict=False)]


def _dtype(op: Op, factors: FactorMap | None, index: int) -> DType:
    dtypes = factors.dtypes if factors else ()
    if index < len(dtypes) and (given := dtypes[index]) is not None:
        return given
    signature = op.signature()
    result = parameter_at(signature.results, index)
    if result is None or result.dtypes is None:
        return dtype_of(op.operands[0]) if op.operands else DType.UNKNOWN
    if len(result.dtypes) == 1:
        return next(iter(result.dtypes))
    for position, value in enumerate(op.inputs):
        operand = parameter_at(signature.operands, position)
        tied = operand and result.variable and operand.variable == result.variable
        if value is not None and tied and dtype_of(value):
            return dtype_of(value)
    return DType.UNKNOWN
