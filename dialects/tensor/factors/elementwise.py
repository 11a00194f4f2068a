"""Rows for ops that work element by element, with broadcasting."""

from __future__ import annotations

from dataclasses import replace
from typing import Final

from ....base.dtypes import DType
from ....ir.factors import (
    FactorMap,
    NoFactorsError,
    aligned,
    broadcast_shapes,
    factors_for,
    fresh,
    ranked,
)
from ....ir.inference import HasResultTypes
from ....ir.lookup import find_op
from ....ir.op import Op
from ....ir.query import array_of
from ....ir.traits import Elementwise, Unary, attach
from ....ir.types import ValueType, dtype_of, shape_of, tensor

_UNARY: Final = frozenset(
    """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Cos Cosh Elu Erf Exp Floor
    Gelu HardSigmoid HardSwish IsInf IsNaN LeakyRelu Log Mish Not Reciprocal Relu Round Selu
    Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu""".split()  # noqa: SIM905
) | {*filter(find_op, ("Expm1", "Log1p"))}  # These and GeGLU exist from onnx 1.24 on.
_BROADCASTING: Final = frozenset(
    """And BitShift BitwiseAnd BitwiseOr BitwiseXor Clip Equal Greater GreaterOrEqual Less
    LessOrEqual Max Mean Min Mod Or Pow PRelu SwiGLU Xor""".split()  # noqa: SIM905
) | {*filter(find_op, ["GeGLU"])}
attach(Unary(), *_UNARY, "Cast", "Identity", "Neg")
attach(Elementwise(), *_BROADCASTING, "Add", "Div", "Mul", "Sub", "Sum", "Where")


def elementwise(op: Op, *linear: tuple[int, ...]) -> FactorMap:
    shapes = [None if value is None else ranked(value) for value in op.inputs]
    result = fresh(broadcast_shapes(op, [shape for shape in shapes if shape is not None]))
    if len(shapes) == 1:
        return FactorMap([result], [result], linear=linear)
    operands = [None if shape is None else aligned(shape, result) for shape in shapes]
    return FactorMap(operands, [result], linear=linear)


factors_for(*_UNARY, *_BROADCASTING)(elementwise)


@factors_for("Add", "Sub", "Sum", "Neg", "Identity")
def _additive(op: Op) -> FactorMap:
    return elementwise(op, tuple(range(len(op.operands))))


@factors_for("Mul")
def _mul(op: Op) -> FactorMap:
    return elementwise(op, (0,), (1,))


@factors_for("Div")
def _div(op: Op) -> FactorMap:
    return elementwise(op, (0,)) if dtype_of(op.operands[0]).is_float else elementwise(op)


@factors_for("Where")
def _where(op: Op) -> FactorMap:
    for kept, other in ((1, 2), (2, 1)):
        fill = array_of(op.input(other))
        if fill is not None and fill.dtype != object and not fill.any():
            return elementwise(op, (kept,))
    return elementwise(op, (1, 2))


@factors_for("Cast", "BitCast")
def _cast(op: Op) -> FactorMap:
    if not isinstance(op.attr("to"), DType):
        raise op.error(f"{op.attr('to')} is not an element type")
    return replace(elementwise(op), dtypes=[op.attr("to")])


@factors_for("CastLike")
def _cast_like(op: Op) -> FactorMap:
    layout = fresh(ranked(op.operands[0]))
    return FactorMap([layout], [layout])


@factors_for("Dropout")
def _dropout(op: Op) -> FactorMap:
    if op.input("training_mode") is not None:
        training = array_of(op.input("training_mode"))
        if training is None or training.any():
            raise NoFactorsError
    layout = fresh(ranked(op.operands[0]))
    return FactorMap([layout], [layout, layout])


@HasResultTypes.on("Shape")
def _shape(op: Op) -> list[ValueType]:
    shape = shape_of(op.operands[0])
    count = None if shape is None else len(shape[op.attr("start") : op.attr("end")])
    return [tensor(DType.I64, [count])]
