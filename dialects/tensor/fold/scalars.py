"""Elementwise ops on single symbolic values. Each raises `UnprovenError` rather than guess."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Final

from ....base import dims
from ....base.dims import Dim, is_nonnegative


class UnprovenError(Exception):
    """The value depends on something that is known only at run time."""


@dataclass(frozen=True)
class Ratio:
    """A float made from sizes. Sizes are taken to be small enough for a float to hold exactly."""

    top: Dim
    bottom: Dim = 1

    @staticmethod
    def exact(value: Ratio | float) -> Ratio:
        """`value`, if no rounding went into it. A rounded quotient can only be made an integer."""
        if not isinstance(value, Ratio):
            require(math.isfinite(value))
            value = Ratio(*float(value).as_integer_ratio())
        require(value.bottom in (1, 2, 4, 8, 16, 32, 64))
        return value


def require(condition: bool) -> None:
    if not condition:
        raise UnprovenError


def truncate(a: Dim, b: Dim) -> Dim:
    """`a / b` rounded towards zero."""
    require(b != 0)
    if (exact := dims.exact_div(a, b)) is not None:
        return exact
    signs = [1 if is_nonnegative(x) else -1 if is_nonnegative(-x) else 0 for x in (a, b)]
    require(0 not in signs)
    return signs[0] * signs[1] * dims.floor_div(signs[0] * a, signs[1] * b)


def _modulo(a: Dim, b: Dim) -> Dim:
    require(b != 0)
    return a % b


def _less(a: Dim, b: Dim) -> bool:
    require(is_nonnegative(b - a - 1) or is_nonnegative(a - b))
    return is_nonnegative(b - a - 1)


def _equal(a: Dim, b: Dim) -> bool:
    require(a == b or is_nonnegative(b - a - 1) or is_nonnegative(a - b - 1))
    return a == b


def _power(a: Dim, b: Dim) -> Dim:
    if not isinstance(b, int) or not 0 <= b <= 4:
        raise UnprovenError
    return math.prod([a] * b)


_BINARY: Final[Mapping[str, Callable[[Dim, Dim], Dim]]] = {
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
    "Div": truncate,
    "Mod": _modulo,
    "fmod": lambda a, b: a - truncate(a, b) * b,
    "Pow": _power,
    "Min": dims.minimum,
    "Max": dims.maximum,
    "Equal": _equal,
    "Less": _less,
    "Greater": lambda a, b: _less(b, a),
    "LessOrEqual": lambda a, b: not _less(b, a),
    "GreaterOrEqual": lambda a, b: not _less(a, b),
}
_UNARY: Final[Mapping[str, Callable[[Dim], Dim]]] = {
    "Neg": lambda a: -a,
    "Abs": lambda a: dims.maximum(a, -a),
    "Relu": lambda a: dims.maximum(a, 0),
}
INTEGER_OPS: Final[Mapping[str, Callable[..., Dim]]] = {**_BINARY, **_UNARY}


def _sum(a: Ratio | float, b: Ratio | float, sign: int) -> Ratio:
    x, y = Ratio.exact(a), Ratio.exact(b)
    return Ratio(x.top * y.bottom + sign * y.top * x.bottom, x.bottom * y.bottom)


def _product(a: Ratio | float, b: Ratio | float) -> Ratio:
    x, y = Ratio.exact(a), Ratio.exact(b)
    return Ratio(x.top * y.top, x.bottom * y.bottom)


def _quotient(a: Ratio | float, b: Ratio | float) -> Ratio:
    x, y = Ratio.exact(a), Ratio.exact(b)
    require(y.top != 0 and is_nonnegative(y.top))
    return Ratio(x.top * y.bottom, x.bottom * y.top)


def _as_ratio(value: Ratio | float) -> Ratio:
    return value if isinstance(value, Ratio) else Ratio.exact(value)


def _round(value: Ratio | float, divide: Callable[[Dim, Dim], Dim]) -> Ratio:
    ratio = _as_ratio(value)
    return Ratio(divide(ratio.top, ratio.bottom))


def to_integer(value: Ratio | float) -> Dim:
    ratio = _as_ratio(value)
    return truncate(ratio.top, ratio.bottom)


FLOAT_OPS: Final[Mapping[str, Callable[..., Ratio]]] = {
    "Add": partial(_sum, sign=1),
    "Sub": partial(_sum, sign=-1),
    "Mul": _product,
    "Div": _quotient,
    "Floor": partial(_round, divide=dims.floor_div),
    "Ceil": partial(_round, divide=dims.ceil_div),
}
