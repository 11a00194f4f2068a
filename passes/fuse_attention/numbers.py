"""What is known about the elements of scales and masks."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import product
from typing import Any, Final, cast

import ml_dtypes
import numpy as np
from xdsl.ir import SSAValue

from ...base.dtypes import DType
from ...ir.query import array_of, producer
from ...ir.types import dtype_of

VIEWS: Final = ("Reshape", "Squeeze", "Unsqueeze", "Flatten")
"""The ops that give the same elements in the same order."""

_COPIES: Final = (*VIEWS, "Expand", "Gather", "Slice", "Tile", "Transpose")
_ARITHMETIC: Final[Mapping[str, np.ufunc]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Max": np.maximum,
}
_MAX_DEPTH: Final = 8
_MAX_VALUES: Final = 256


def _limits(dtype: DType) -> Any:
    return cast("Any", ml_dtypes).finfo(dtype.numpy)


def lowest(dtype: DType) -> float:
    return float(_limits(dtype).min)


def above_lowest(dtype: DType) -> float:
    """The second lowest finite value."""
    return float(np.nextafter(_limits(dtype).min, dtype.numpy.type(0)))


def resolution(dtype: DType, value: float) -> float:
    """About how far apart the type's numbers are near `value`."""
    return abs(value) * float(_limits(dtype).eps)


def number(value: SSAValue | None) -> float | None:
    """The value of a constant that has one element."""
    array = array_of(value)
    return float(array.reshape(-1)[0]) if array is not None and array.size == 1 else None


def possible_values(value: SSAValue, depth: int = _MAX_DEPTH) -> set[float] | None:
    """Every value that an element can have, or None if that is not known."""
    if (array := array_of(value)) is not None:
        return set(array.astype(np.float64).reshape(-1).tolist())
    op = producer(value)
    if op is None or depth == 0:
        return None
    if op.kind in _COPIES:
        return possible_values(op.operands[0], depth - 1)
    if op.kind != "Where" and (op.kind not in _ARITHMETIC or len(op.operands) != 2):
        return None
    left, right = (possible_values(operand, depth - 1) for operand in op.operands[-2:])
    if left is None or right is None or len(left) * len(right) > _MAX_VALUES:
        return None
    if op.kind == "Where":
        return left | right
    rounded, combine = dtype_of(value).numpy.type, _ARITHMETIC[op.kind]
    with np.errstate(all="ignore"):
        return {float(combine(rounded(a), rounded(b))) for a, b in product(left, right)}
