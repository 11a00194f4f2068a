"""Elementwise functions of one tensor."""

from __future__ import annotations

import math
from functools import partial
from typing import Final

from ....base.dtypes import DType
from ....ir.types import dtype_of
from ..call import Call, Value, limits
from ..registry import aten
from .arithmetic import trunc


def _in_result_type(kind: str, c: Call, x: Value) -> Value:
    return c.apply(kind, x, dtype=c.dtype)


def rounding(kind: str, c: Call, x: Value) -> Value:
    return c.op(kind, x) if dtype_of(x).is_float else x


_SAME_NAME: Final = """Abs Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp Log Mish Neg Reciprocal
    Selu Sigmoid Sin Sinh Sqrt Tan Tanh"""
_OTHER_NAME: Final = {"special_erf": "Erf", "special_expit": "Sigmoid"}
for _name, _kind in ({kind.lower(): kind for kind in _SAME_NAME.split()} | _OTHER_NAME).items():
    aten(_name)(partial(_in_result_type, _kind))
for _name, _kind in (("floor", "Floor"), ("ceil", "Ceil"), ("round.default", "Round")):
    aten(_name)(partial(rounding, _kind))


@aten("sign", "sgn")
def sign(c: Call, x: Value) -> Value:
    """torch gives a NaN the sign 0."""
    if c.dtype is DType.BOOL:
        return x
    return c.choose(c.op("IsNaN", x), 0, c.op("Sign", x)) if c.dtype.is_float else c.op("Sign", x)


@aten("round.decimals")
def round_decimals(c: Call, x: Value, decimals: int) -> Value:
    return c.div(c.op("Round", c.mul(x, 10.0**decimals)), 10.0**decimals)


@aten("frac")
def frac(c: Call, x: Value) -> Value:
    return c.sub(x, trunc(c, x))


@aten("rsqrt")
def rsqrt(c: Call, x: Value) -> Value:
    return c.op("Reciprocal", c.op("Sqrt", x if dtype_of(x).is_float else c.cast(x, c.dtype)))


@aten("square")
def square(c: Call, x: Value) -> Value:
    return c.mul(x, x)


@aten("exp2")
def exp2(c: Call, x: Value) -> Value:
    return c.apply("Pow", 2, x, dtype=c.dtype)


def _logarithm(base: int, c: Call, x: Value) -> Value:
    """Exact at the base's powers, where a floor or ceiling that follows would show a rounding."""
    x = c.wide(c.cast(x, c.dtype))
    estimate = c.div(c.op("Log", x), math.log(base))
    nearest = c.op("Round", estimate)
    return c.choose(c.op("Equal", c.apply("Pow", base, nearest), x), nearest, estimate)


aten("log2")(partial(_logarithm, 2))
aten("log10")(partial(_logarithm, 10))


@aten("log1p")
def log1p(c: Call, x: Value) -> Value:
    """TensorRT has no Log1p. Scaling by `x / ((1 + x) - 1)` undoes the rounding of the sum."""
    x = c.wide(c.cast(x, c.dtype))
    total = c.add(x, 1)
    kept = c.sub(total, 1)
    correction = c.choose(c.op("Equal", kept, x), 1, c.div(x, kept))
    return c.choose(c.apply("Equal", kept, 0), x, c.mul(c.op("Log", total), correction))


@aten("expm1")
def expm1(c: Call, x: Value) -> Value:
    """TensorRT has no Expm1. This form of it does not cancel near zero."""
    x = c.wide(c.cast(x, c.dtype))
    return c.mul(c.op("Tanh", c.mul(x, 0.5)), c.add(c.op("Exp", x), 1))


@aten("erfc")
def erfc(c: Call, x: Value) -> Value:
    return c.sub(1, _in_result_type("Erf", c, x))


def _test(kind: str, c: Call, x: Value, **attributes: int) -> Value:
    if not dtype_of(x).is_float:
        return c.full(c.shape, False, DType.BOOL)
    return c.op(kind, x, **attributes)


aten("isnan")(partial(_test, "IsNaN"))
aten("isinf")(partial(_test, "IsInf"))
aten("isposinf")(partial(_test, "IsInf", detect_negative=0))
aten("isneginf")(partial(_test, "IsInf", detect_positive=0))


@aten("isfinite")
def isfinite(c: Call, x: Value) -> Value:
    return c.op("Not", c.op("Or", _test("IsNaN", c, x), _test("IsInf", c, x)))


@aten("nan_to_num")
def nan_to_num(
    c: Call,
    x: Value,
    nan: float | None = None,
    posinf: float | None = None,
    neginf: float | None = None,
) -> Value:
    if not c.dtype.is_float:
        return x
    low, high = limits(c.dtype)
    y = c.choose(c.op("IsNaN", x), nan or 0, x)
    y = c.choose(c.apply("Equal", x, math.inf), high if posinf is None else posinf, y)
    return c.choose(c.apply("Equal", x, -math.inf), low if neginf is None else neginf, y)
