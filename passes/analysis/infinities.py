"""Which values may hold 0 or infinity, where multiplying a sum's terms differs from the sum.

Infinity comes from inputs, small constants, and ops such as a division. Weights are taken to be
finite, and sums and products of finite numbers not to overflow.
"""

from __future__ import annotations

from typing import Final

import numpy as np
from xdsl.ir import SSAValue

from ...ir.op import Op
from ...ir.query import array_of, origin_of, producer
from ...ir.traits import MovesData
from ...ir.types import dtype_of

_VIEWS: Final = ("Expand", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_BOUNDED: Final = frozenset(
    {"Cos", "Erf", "HardSigmoid", "Sigmoid", "Sign", "Sin", "Softmax", "Tanh"}
    | {"LayerNormalization", "RMSNormalization"}
)
_UNBOUNDED: Final = frozenset(
    {"Atanh", "Cosh", "Exp", "Log", "Log1p", "LogSoftmax", "ReduceLogSum", "Sinh"}
)
_NEVER_NEGATIVE: Final = frozenset(
    {"Abs", "Exp", "ReduceL1", "ReduceL2", "Relu", "Sigmoid", "Softmax", "Softplus", "Sqrt"}
)
_KEEP_SIGN: Final = frozenset(
    {"Add", "Cast", "Div", "Mul", "ReduceMean", "ReduceSum", "ScatterElements", "TopK", "Where"}
)
_MAX_DEPTH: Final = 12


def may_be_zero(value: SSAValue) -> bool:
    array = array_of(value)
    return not (_is_positive(value) if array is None else array.all())


def may_be_infinite(value: SSAValue) -> bool:
    todo, seen = [value], {value}
    while todo:
        value = todo.pop()
        if not dtype_of(value).is_float:
            continue
        if (op := producer(value)) is None or _makes_infinity(op):
            return True
        if op.kind not in _BOUNDED and not (op.kind == "Div" and _is_share(*op.operands)):
            todo += [operand for operand in op.operands if operand not in seen]
            seen.update(op.operands)
    return False


def _makes_infinity(op: Op) -> bool:
    """Whether the result can be infinite although the operands are not."""
    if op.kind == "Constant":
        array = array_of(op.results[0])
        return array is not None and bool(np.isinf(array).any())
    if op.kind == "ConstantOfShape":
        return op.attr("value") is not None and bool(np.isinf(op.attr("value").array()).any())
    if op.kind == "Div":
        return may_be_zero(op.operands[1]) and not _is_share(*op.operands)
    if op.kind in ("Pow", "Reciprocal"):
        is_inverse = op.kind == "Reciprocal" or not _is_nonnegative(op.operands[1])
        return is_inverse and may_be_zero(op.operands[0])
    return op.kind in _UNBOUNDED or bool(op.regions)


def _is_share(part: SSAValue, total: SSAValue) -> bool:
    """Whether `total` is at least the sum of the parts, as where a router's weights are scaled."""
    total = origin_of(total, *_VIEWS)
    if (addition := producer(total, "Add")) and _is_nonnegative(addition.operands[1]):
        total = addition.operands[0]
    op = producer(origin_of(total, *_VIEWS), "ReduceL1", "ReduceSum")
    return op is not None and op.operands[0] is part and _is_nonnegative(part)


def _is_nonnegative(value: SSAValue, depth: int = _MAX_DEPTH) -> bool:
    if (array := array_of(value)) is not None:
        return bool((array >= 0).all())
    if (op := producer(value)) is None or depth == 0:
        return False
    if op.kind == "Pow":
        power = array_of(op.operands[1])
        return power is not None and bool((power % 2 == 0).all())
    if op.kind in _NEVER_NEGATIVE or (op.kind == "Mul" and op.operands[0] is op.operands[1]):
        return True
    terms = [operand for operand in op.operands if dtype_of(operand).is_float]
    keeps_sign = op.kind in _KEEP_SIGN or op.has_trait(MovesData)
    return keeps_sign and bool(terms) and all(_is_nonnegative(term, depth - 1) for term in terms)


def _is_positive(value: SSAValue | None) -> bool:
    value = value and origin_of(value, *_VIEWS, "Sqrt")
    if (array := array_of(value)) is not None:
        return bool((array > 0).all())
    if (op := producer(value, "Add", "Clip", "Max")) is None:
        return False
    is_above_zero = [array_of(each) is not None and _is_positive(each) for each in op.inputs]
    if op.kind == "Clip":
        return len(is_above_zero) > 1 and all(is_above_zero[1:])
    return any(is_above_zero) and (op.kind == "Max" or all(map(_is_nonnegative, op.operands)))
