"""Elementwise ops of several operands: arithmetic, comparison, logic and selection."""

from __future__ import annotations

import math
from functools import partial

from ....base.dtypes import DType
from ....ir.types import dtype_of
from ..call import Call, Operand, Value, widened
from ..registry import aten


def direct(kind: str, c: Call, *operands: Operand, dtype: DType | None = None) -> Value:
    """A torch op that is the ONNX op `kind`, in `dtype` or else in the promoted type."""
    return c.apply(kind, *operands, dtype=dtype)


def _times(c: Call, x: Operand, alpha: Operand) -> Operand:
    return x if alpha == 1 else c.mul(x, alpha)


@aten("add")
def add(c: Call, a: Operand, b: Operand, alpha: Operand = 1) -> Value:
    if isinstance(a, Value) and b == 0 and type(b) is int:
        return a
    return c.arithmetic("Add", a, _times(c, b, alpha), c.promote(a, b))


@aten("sub", "subtract")
def sub(c: Call, a: Operand, b: Operand, alpha: Operand = 1) -> Value:
    return c.arithmetic("Sub", a, _times(c, b, alpha), c.promote(a, b))


@aten("rsub")
def rsub(c: Call, a: Operand, b: Operand, alpha: Operand = 1) -> Value:
    return sub(c, b, a, alpha)


@aten("mul", "multiply")
def mul(c: Call, a: Operand, b: Operand) -> Value:
    return a if isinstance(a, Value) and b == 1 else c.mul(a, b)


@aten("div", "divide", "true_divide")
def div(c: Call, a: Operand, b: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return c.div(a, b)
    if rounding_mode == "floor":
        return floor_divide(c, a, b)
    return trunc(c, c.arithmetic("Div", a, b))


@aten("trunc", "fix")
def trunc(c: Call, x: Value) -> Value:
    if not dtype_of(x).is_float:
        return x
    return c.mul(c.op("Sign", x), c.op("Floor", c.op("Abs", x)))


@aten("floor_divide")
def floor_divide(c: Call, a: Operand, b: Operand) -> Value:
    if (dtype := c.promote(a, b)).is_integer and dtype.bits < 64:  # The difference may overflow.
        a, b = (c.cast(c.tensor(x, dtype), DType.I64) for x in (a, b))
    quotient = c.arithmetic("Div", c.sub(a, remainder(c, a, b)), b)
    return c.op("Round", quotient) if dtype_of(quotient).is_float else quotient


@aten("remainder")
def remainder(c: Call, a: Operand, b: Operand) -> Value:
    dtype = c.promote(a, b)
    if not dtype.is_float:
        return c.apply("Mod", a, b)
    rest, divisor = fmod(c, a, b), c.tensor(b, dtype)
    opposed = c.apply("Less", c.mul(c.op("Sign", rest), c.op("Sign", divisor)), 0)
    return c.choose(opposed, c.add(rest, divisor), rest)


@aten("fmod")
def fmod(c: Call, a: Operand, b: Operand) -> Value:
    return c.apply("Mod", a, b, fmod=1)


@aten("pow")
def power(c: Call, base: Operand, exponent: Operand) -> Value:
    """Integers are squared and multiplied, since runtimes take their powers in f64."""
    if c.dtype.is_float:
        return c.apply("Pow", base, exponent)
    square, result = c.tensor(base, DType.I64), c.tensor(1, DType.I64)
    if isinstance(exponent, int):
        result = square if exponent else c.expand(result, c.shape)
        for bit in f"{exponent:b}"[1:]:
            result = c.mul(result, result)
            result = c.mul(result, square) if bit == "1" else result
        return result
    count, rounds = c.tensor(exponent, DType.I64), c.dtype.bits
    is_unit = c.apply("Equal", c.op("Abs", square), 1)
    vanishes = c.op("And", c.apply("Less", count, 0), c.op("Not", is_unit))
    if isinstance(base, int) and base % 2 == 0:  # Its powers wrap round to 0 from the 64th on.
        count, rounds = c.apply("Min", count, 64), 7
    for _ in range(rounds):
        result = c.choose(c.apply("Mod", count, 2), c.mul(result, square), result)
        square, count = c.mul(square, square), c.apply("Div", count, 2)
    return c.choose(vanishes, 0, result)


@aten("addcmul")
def addcmul(c: Call, x: Value, a: Value, b: Value, value: Operand = 1) -> Value:
    return c.add(x, c.scaled(c.mul(a, b), value))


@aten("addcdiv")
def addcdiv(c: Call, x: Value, a: Value, b: Value, value: Operand = 1) -> Value:
    return c.add(x, c.scaled(c.div(a, b), value))


@aten("lerp")
def lerp(c: Call, start: Value, end: Value, weight: Operand) -> Value:
    return c.add(start, c.mul(c.sub(end, start), weight))


@aten("atan2", "arctan2")
def atan2(c: Call, y: Value, x: Value) -> Value:
    def has_minus(z: Value) -> Value:
        """True of -0 too."""
        return c.apply("Less", c.add(z, c.op("Reciprocal", z)), 0)

    y, x = (c.cast(z, widened(c.dtype)) for z in (y, x))
    height, width = c.op("Abs", y), c.op("Abs", x)
    slope = c.choose(c.op("Equal", height, width), c.op("Sign", width), c.div(height, width))
    angle = c.op("Atan", slope)
    angle = c.choose(has_minus(x), c.sub(math.pi, angle), angle)
    return c.choose(has_minus(y), c.op("Neg", angle), angle)


@aten("logaddexp")
def logaddexp(c: Call, a: Value, b: Value) -> Value:
    gap = c.choose(c.apply("Equal", a, b), 0, c.op("Abs", c.sub(a, b)))
    return c.add(c.apply("Max", a, b), c.op("Softplus", c.op("Neg", gap)))


@aten("xlogy")
def xlogy(c: Call, x: Operand, y: Operand) -> Value:
    return c.choose(c.apply("Equal", x, 0), 0, c.mul(x, c.apply("Log", y, dtype=c.dtype)))


def compare(kind: str, c: Call, a: Operand, b: Operand) -> Value:
    dtype = c.promote(a, b)
    narrow = not dtype.is_float and dtype.bits < 32
    a, b = c.tensor(a, dtype), c.tensor(b, dtype)  # A number wraps round, as in torch.
    return c.apply(kind, a, b, dtype=DType.I32 if narrow else dtype)


@aten("ne", "not_equal")
def not_equal(c: Call, a: Operand, b: Operand) -> Value:
    return c.op("Not", compare("Equal", c, a, b))


def bitwise(kind: str, c: Call, *operands: Operand) -> Value:
    return c.apply(kind if c.promote(*operands) is DType.BOOL else f"Bitwise{kind}", *operands)


def _extreme(kind: str, c: Call, a: Operand, b: Operand) -> Value:
    return c.arithmetic(kind, a, b)


aten("eq")(partial(compare, "Equal"))
aten("lt", "less")(partial(compare, "Less"))
aten("le", "less_equal")(partial(compare, "LessOrEqual"))
aten("gt", "greater")(partial(compare, "Greater"))
aten("ge", "greater_equal")(partial(compare, "GreaterOrEqual"))
aten("maximum", "max.other")(partial(_extreme, "Max"))
aten("minimum", "min.other", "clamp_max")(partial(_extreme, "Min"))
aten("logical_not")(partial(direct, "Not", dtype=DType.BOOL))
aten("bitwise_not")(partial(bitwise, "Not"))
for _name in ("and", "or", "xor"):
    aten(f"logical_{_name}")(partial(direct, _name.title(), dtype=DType.BOOL))
    aten(f"bitwise_{_name}", f"__{_name}__")(partial(bitwise, _name.title()))


@aten("bitwise_left_shift.Tensor_Scalar", "__lshift__.Scalar")
def shift_left(c: Call, x: Value, count: int) -> Value:
    return c.mul(x, 1 << count)


@aten("bitwise_right_shift.Tensor_Scalar", "__rshift__.Scalar")
def shift_right(c: Call, x: Value, count: int) -> Value:
    return floor_divide(c, c.cast(x, DType.I64), 1 << count)


@aten("where.self", "where.ScalarSelf", "where.ScalarOther", "where.Scalar")
def where(c: Call, condition: Value, a: Operand, b: Operand) -> Value:
    return c.choose(condition, a, b, c.dtype)


@aten("masked_fill")
def masked_fill(c: Call, x: Value, mask: Value, value: Operand) -> Value:
    return c.choose(mask, value, x, dtype_of(x))


@aten("clamp", "clip", "clamp_min")
def clamp(c: Call, x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    for kind, bound in (("Max", min), ("Min", max)):
        x = x if bound is None else c.arithmetic(kind, x, bound)
    return x


@aten("isclose")
def isclose(
    c: Call, a: Value, b: Value, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Value:
    same = compare("Equal", c, a, b)
    a, b = (x if dtype_of(x).is_float else c.cast(x, DType.F32) for x in (a, b))
    if equal_nan:
        same = c.op("Or", same, c.op("And", c.op("IsNaN", a), c.op("IsNaN", b)))
    gap, allowed = c.op("Abs", c.sub(a, b)), c.add(c.mul(c.op("Abs", b), rtol), atol)
    near = c.op("And", c.apply("LessOrEqual", gap, allowed), c.apply("Less", gap, math.inf))
    return c.op("Or", near, same)
