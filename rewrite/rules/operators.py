"""Arithmetic and comparisons. A comparison holds only if it is provable."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any, Final, cast

from xdsl.ir import SSAValue

from ...base import dims
from ...base.dims import Expr
from ...ir.attributes import freeze
from ...ir.query import weight_of


def equal(a: Any, b: Any) -> bool:
    """Whether two bindings are provably the same. Constants with one value are."""
    if isinstance(a, SSAValue) or isinstance(b, SSAValue):
        if a is b or not (isinstance(a, SSAValue) and isinstance(b, SSAValue)):
            return a is b
        weight = weight_of(cast("SSAValue", a))
        return weight is not None and weight == weight_of(cast("SSAValue", b))
    if isinstance(a, tuple) and isinstance(b, tuple):
        left, right = cast("tuple[Any, ...]", a), cast("tuple[Any, ...]", b)
        # Inside a shape None is an unknown dim, which equals nothing.
        return len(left) == len(right) and None not in left and all(map(equal, left, right))
    if isinstance(a, float) and isinstance(b, float):
        return a == b or freeze(a) == b or a == freeze(b)
    return bool(a == b)


def _comparable(a: Any, b: Any) -> bool:
    """Whether both are known. None is what an unknown dim or the `scalar` of an input gives."""
    for one, other in ((a, b), (b, a)):
        if isinstance(one, SSAValue) and isinstance(other, int | float | Expr | tuple):
            raise TypeError("a tensor is not a number; compare scalar(x), splat(x) or elements(x)")
    return a is not None and b is not None


def _same(a: Any, b: Any) -> bool:
    return _comparable(a, b) and equal(a, b)


def _different(a: Any, b: Any) -> bool:
    if not _comparable(a, b):
        return False
    if isinstance(a, tuple) and isinstance(b, tuple):
        left, right = cast("tuple[Any, ...]", a), cast("tuple[Any, ...]", b)
        return len(left) != len(right) or any(map(_different, left, right))
    if isinstance(a, Expr) or isinstance(b, Expr):
        return dims.differ(cast("Any", a), b)
    return not equal(a, b)


def _at_most(a: Any, b: Any, margin: int) -> bool:
    if not _comparable(a, b):
        return False
    if isinstance(a, Expr) or isinstance(b, Expr):
        return dims.is_nonnegative(b - a - margin)
    return not margin if equal(a, b) else a < b


def _divide(a: Any, b: Any) -> Any:
    if b == 0:
        return None
    return a / b if isinstance(a, float) or isinstance(b, float) else dims.exact_div(a, b)


def _arithmetic(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def apply(a: Any, b: Any) -> Any:
        if a is None or b is None:
            return None
        if not (isinstance(a, int | float | Expr) and isinstance(b, int | float | Expr)):
            raise TypeError("arithmetic takes numbers and dims; on tensors use an op such as Mul")
        symbolic = isinstance(a, Expr) or isinstance(b, Expr)
        return None if symbolic and float in (type(a), type(b)) else function(a, b)

    return apply


OPERATORS: Final[Mapping[str, Callable[[Any, Any], Any]]] = {
    "+": _arithmetic(operator.add),
    "-": _arithmetic(operator.sub),
    "*": _arithmetic(operator.mul),
    "/": _arithmetic(_divide),
    "%": _arithmetic(lambda a, b: None if b == 0 else a % b),
    "==": _same,
    "!=": _different,
    "<": lambda a, b: _at_most(a, b, 1),
    "<=": lambda a, b: _at_most(a, b, 0),
    ">": lambda a, b: _at_most(b, a, 1),
    ">=": lambda a, b: _at_most(b, a, 0),
    "in": lambda a, items: any(_same(a, item) for item in items or ()),
}
