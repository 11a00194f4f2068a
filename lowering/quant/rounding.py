"""Narrow float types in f32 arithmetic: rounding to them, and their bit patterns."""

from __future__ import annotations

import math
from typing import Final, cast

import ml_dtypes
import numpy as np
from xdsl.ir import SSAValue

from ...base.dtypes import DType
from ...base.quant_formats import LIMITS
from ...ir.builder import Builder

F32: Final = DType.F32


def number(b: Builder, value: float) -> SSAValue:
    return b.constant(value, F32)


def clip(b: Builder, x: SSAValue, low: float, high: float) -> SSAValue:
    return b.op("Clip", x, b.like(low, x), b.like(high, x))


def _log2(b: Builder, x: SSAValue) -> SSAValue:
    return b.op("Mul", b.op("Log", x), number(b, 1 / math.log(2)))


def next_power_of_two(b: Builder, x: SSAValue, low: int = -127, high: int = 127) -> SSAValue:
    """The first of `2^low ... 2^high` that is not below `x`.

    A logarithm is not exact, so it only finds the nearest power, which a comparison corrects.
    """
    x = clip(b, x, 2.0**low, 2.0**high)
    position = b.op("Sub", b.op("Round", _log2(b, x)), number(b, low))
    index = clip(b, b.cast(position, DType.I32), 0, high - low)  # NaN casts to anything.
    nearest = b.op("Gather", b.constant(np.exp2(np.arange(low, high + 1.0)), F32), index)
    return b.op("Where", b.op("Less", nearest, x), b.op("Add", nearest, nearest), nearest)


def round_to(b: Builder, x: SSAValue, to: DType) -> SSAValue:
    """The nearest value of a narrow float type, with ties to even and saturation."""
    x = clip(b, x, *LIMITS[to])
    size = b.op("Abs", x)
    if to is DType.F4E2M1:  # Its values are 0.5 apart below 2, 1 apart below 4, and then 2.
        step = number(b, 2)
        for bound, finer in ((4, 1), (2, 0.5)):
            step = b.op("Where", b.op("Less", size, number(b, bound)), number(b, finer), step)
    else:
        facts = cast("np.finfo[np.float32]", ml_dtypes.finfo(to.numpy))
        ceiling = next_power_of_two(b, size, facts.minexp + 1, facts.maxexp)
        step = b.op("Mul", ceiling, number(b, 2.0 ** -(facts.nmant + 1)))
    return b.op("Mul", b.op("Round", b.op("Div", x, step)), step)


def from_bits(b: Builder, bits: SSAValue, dtype: DType) -> SSAValue:
    """The numbers that bit patterns stand for."""
    table = np.arange(1 << dtype.bits, dtype=np.uint8).view(dtype.numpy).astype(np.float32)
    return b.op("Gather", b.constant(table), b.cast(bits, DType.I32))


def to_bits(b: Builder, value: SSAValue, dtype: DType) -> SSAValue:
    """The bytes of numbers that f8e4m3fn or f8e8m0 holds exactly."""
    if dtype is DType.F8E8M0:
        return b.cast(b.op("Add", b.op("Round", _log2(b, value)), number(b, 127)), DType.U8)
    size = b.op("Abs", value)
    ceiling = next_power_of_two(b, size, -5, 9)
    binade = b.op("Add", b.op("Round", _log2(b, ceiling)), number(b, 5))
    steps = b.op("Div", b.op("Mul", size, number(b, 16)), ceiling)
    magnitude = b.op("Add", b.op("Mul", binade, number(b, 8)), steps)
    magnitude = b.op("Where", b.op("IsNaN", value), number(b, 127), magnitude)
    is_negative = b.op("Less", b.op("Reciprocal", value), number(b, 0))  # True for -0.
    sign = b.op("Where", is_negative, number(b, 128), number(b, 0))
    return b.cast(b.op("Add", magnitude, sign), DType.U8)
