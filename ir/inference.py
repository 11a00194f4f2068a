"""Result types: from the op table where it has a rule, and otherwise from ONNX's own inference."""

from __future__ import annotations

from collections.abc import Callable
from typing import Final, TypeAlias

from ..base.dtypes import DType
from ..dialects.tensor.onnx_inference import infer_with_onnx
from ..dialects.tensor.standard import ConstantOp, OnnxOp
from .factors import FactorMap, factors_of, size_of
from .op import Op
from .signature import parameter_at
from .types import NONE, UNKNOWN, ValueType, dtype_of, tensor, value_type

TypeRow: TypeAlias = Callable[[Op], list[ValueType]]
_TYPE_ROWS: Final[dict[str, TypeRow]] = {}


def result_types(*kinds: str) -> Callable[[TypeRow], TypeRow]:
    """Register the inference of an op that has no factors, such as an If or a store."""

    def register(row: TypeRow) -> TypeRow:
        _TYPE_ROWS.update(dict.fromkeys(kinds, row))
        return row

    return register


def infer(op: Op) -> list[ValueType]:
    """What the operands and attributes prove about each result. Raises if the op is invalid."""
    if isinstance(op, ConstantOp):
        return [tensor(op.weight.dtype, op.weight.shape)]
    found: list[ValueType] = []
    if op.kind in _TYPE_ROWS:
        found = _TYPE_ROWS[op.kind](op)
    elif (factors := factors_of(op)) is not None:
        for index, layout in enumerate(factors.results[: len(op.results)]):
            shape = None if layout is None else map(size_of, layout)
            found.append(tensor(_dtype(op, factors, index), shape))
    elif isinstance(op, OnnxOp):
        found = infer_with_onnx(op) or [tensor(_dtype(op, None, 0), None)]
    found = [*found, *[UNKNOWN] * len(op.results)]
    return [NONE if r.type is NONE else t for r, t in zip(op.results, found, strict=False)]


def _dtype(op: Op, factors: FactorMap | None, index: int) -> DType:
    if (
        factors is not None
        and index < len(factors.dtypes)
        and (given := factors.dtypes[index]) is not None
    ):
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


@result_types("dims")
def _dims(op: Op) -> list[ValueType]:
    count, declared = len(op.attr("values")), value_type(op.results[0])
    dtype = DType.I32 if dtype_of(op.results[0]) is DType.I32 else DType.I64
    return [declared if declared == tensor(dtype, []) and count == 1 else tensor(dtype, [count])]
