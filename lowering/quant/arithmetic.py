"""Spells the quant ops that a target lacks in f32 arithmetic, with exactly the same results.

The *codes* of a quantized tensor are its elements as f32. Every narrow type fits f32 exactly, so
computing with codes changes no rounding. Constants stay narrow and are decoded in the graph.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Final, cast

import ml_dtypes
import numpy as np
from xdsl.ir import SSAValue

from ...base.dims import exact_div
from ...base.dtypes import DType
from ...base.quant_formats import COMPUTE_TYPES, LIMITS, SIGNED
from ...base.weights import Weight, views
from ...base.weights.packing import Reinterpret, recentre
from ...dialects.quant.build import from_bits
from ...dialects.quant.ops import DequantizeOp, QuantizeOp, ScalingOp
from ...ir.builder import Builder
from ...ir.edit import remove_dead
from ...ir.graph import GraphOp
from ...ir.names import name_of
from ...ir.op import Op
from ...ir.query import known_shape, producer, users, weight_of
from ...ir.types import dtype_of, shape_of, tensor, type_of
from .support import Support, moved_operands, precision_of

_BITS: Final = {4: DType.U4, 8: DType.U8}
F32: Final = DType.F32


def _widen(b: Builder, q: SSAValue) -> SSAValue:
    return b.op("quant.dequantize", q, number(b, 1))


class Arithmetic:
    def __init__(self, support: Support) -> None:
        self.support = support
        self.known: dict[SSAValue, SSAValue] = {}
        """The codes made so far. Each is defined just after the value that it stands for."""

    def codes(self, value: SSAValue) -> SSAValue:
        if value not in self.known:
            self.known[value] = self._decode(Builder.after(value), value)
        return self.known[value]

    def forget_unused(self, graph: GraphOp) -> None:
        """Remove dead ops, among them codes that nothing reads."""
        remove_dead(graph)
        self.known = {value: codes for value, codes in self.known.items() if codes.first_use}

    def parameter(self, b: Builder, value: SSAValue) -> SSAValue:
        """The codes of a scale or zero point. Short constants are simply stored as f32."""
        weight = weight_of(value)
        if weight is not None and weight.dtype is not F32 and len(weight.shape) < 2:
            return b.constant(views.Cast(weight, F32), name=name_of(value))
        return self.codes(value)

    def dequantize(self, op: DequantizeOp) -> SSAValue:
        b = Builder(op)

        def compute(q: SSAValue, scale: SSAValue, zero: SSAValue | None = None) -> SSAValue:
            return b.op("Mul", q if zero is None else b.op("Sub", q, zero), scale)

        return b.cast(self._with_parameters(b, op, compute), dtype_of(op.y))

    def _decode(self, b: Builder, value: SSAValue) -> SSAValue:
        dtype, op = dtype_of(value), producer(value)
        if dtype in (*COMPUTE_TYPES, DType.F64, DType.I32):
            return b.cast(value, F32)
        if (weight := weight_of(value)) is not None:
            return self._decode_constant(b, weight, name_of(value))
        if isinstance(op, QuantizeOp):
            return self._quantize(b, op)
        if op is not None and moved_operands(op) and dtype not in self.support.movable:
            return self._move(b, op, value)
        if op is not None and op.kind == "BitCast" and dtype_of(op.operands[0]) is DType.U8:
            return from_bits(b, b.cast(op.operands[0], F32), dtype)
        can_cast = dtype in (DType.I8, DType.U8) or not self.support.strict
        if dtype in self.support.elements and (dtype.is_float or not can_cast):
            return _widen(b, value)
        if can_cast:
            return b.cast(value, F32)
        user = op or users(value)[0]
        raise user.error(f"{self.support.name} cannot read {dtype} data that is not constant")

    def _decode_constant(self, b: Builder, weight: Weight, name: str | None) -> SSAValue:
        dtype = weight.dtype
        if not self.support.packs(dtype, weight):
            byte = DType.F8E4M3FN if dtype.is_float else DType.I8
            return self._decode_constant(b, views.Cast(weight, byte), name)
        if dtype in self.support.elements:
            return _widen(b, b.constant(weight, name=name))
        if dtype.is_float:
            bits = self._decode_constant(b, Reinterpret(weight, _BITS[dtype.bits]), name)
            return from_bits(b, bits, dtype)
        if dtype in SIGNED:
            centred = self._decode_constant(b, recentre(weight), name)
            return b.op("Add", centred, number(b, 1 << dtype.bits - 1))
        if dtype.bits < 8:
            return self._decode_constant(b, views.Cast(weight, DType.I8), name)
        return b.constant(views.Cast(weight, F32), name=name)

    def _move(self, b: Builder, op: Op, value: SSAValue) -> SSAValue:
        """Move the codes instead, for all of the op's results at once."""
        count = len(moved_operands(op))
        inputs = [*map(self.codes, op.operands[:count]), *op.inputs[count:]]
        moved = [r for r in op.results if dtype_of(r) is dtype_of(value)]
        types = [tensor(F32, shape_of(r)) if r in moved else type_of(r) for r in op.results]
        twin = b.create(op.kind, inputs, op.attrs, types)
        self.known.update((old, twin.results[old.index]) for old in moved)
        return self.known[value]

    def _quantize(self, b: Builder, op: QuantizeOp) -> SSAValue:
        to = op.to
        if self.support.strict and to.is_float and to.bits == 8 and not op.saturate:
            raise op.error(f"{self.support.name} always saturates; set saturate = 1")

        def rounded(value: SSAValue) -> SSAValue:
            return b.cast(b.cast(value, precision_of(op)), F32)

        def compute(x: SSAValue, scale: SSAValue, zero: SSAValue | None = None) -> SSAValue:
            if op.precision:
                x, scale = rounded(x), rounded(scale)
            y = rounded(b.op("Div", x, scale))
            y = b.op("Round", y) if to.is_integer else y
            return y if zero is None else b.op("Add", y, zero)

        y = self._with_parameters(b, op, compute)
        if to.is_integer:
            return _clip(b, y, *LIMITS[to])
        if self.support.strict or to not in self.support.elements:
            return _round_to(b, y, to)
        saturate = op.attrs.get("saturate")
        return _widen(b, b.op("quant.quantize", y, number(b, 1), to=to, saturate=saturate))

    def _with_parameters(
        self, b: Builder, op: ScalingOp, compute: Callable[..., SSAValue]
    ) -> SSAValue:
        """`compute(data, scale, zero)` on codes, in shapes that broadcast."""
        x = self.codes(op.operands[0])
        parameters = [self.parameter(b, value) for value in op.operands[1:]]
        shape, axis, block = shape_of(op.operands[0]), op.axis, op.block
        if axis is None:
            return compute(x, *(b.reshape(p, ()) if shape == () else p for p in parameters))
        if shape is None:
            raise op.error(f"{self.support.name} needs the data's rank; declare it in the model")
        axis %= len(shape)
        if block is None:
            ones = [1] * (len(shape) - axis - 1)
            return compute(x, *(b.op("Reshape", p, [-1, *ones]) if ones else p for p in parameters))
        size = shape[axis]
        count = None if size is None or None in shape else exact_div(size, block)
        if count is None:
            owners = _block_numbers(b, x, axis, block)
            return compute(x, *(b.op("Gather", p, owners, axis=axis) for p in parameters))
        grouped = b.reshape(x, (*shape[:axis], count, block, *shape[axis + 1 :]))
        spread = [b.op("Unsqueeze", p, [axis + 1]) for p in parameters]
        return b.reshape(compute(grouped, *spread), shape)


def _block_numbers(b: Builder, x: SSAValue, axis: int, block: int) -> SSAValue:
    """For each position along `axis`, the block that it is in."""
    size = known_shape(x)[axis]
    length = b.op("Gather", b.op("Shape", x), b.dims(axis)) if size is None else b.dims(size)
    positions = b.create("Range", [b.dims(0), length, b.dims(1)], {}, [tensor(DType.I64, [size])])
    return b.op("Div", positions.results[0], b.dims(block))


def number(b: Builder, value: float) -> SSAValue:
    return b.constant(value, F32)


def _clip(b: Builder, x: SSAValue, low: float, high: float) -> SSAValue:
    return b.op("Clip", x, b.like(low, x), b.like(high, x))


def _log2(b: Builder, x: SSAValue) -> SSAValue:
    return b.op("Mul", b.op("Log", x), number(b, 1 / math.log(2)))


def next_power_of_two(b: Builder, x: SSAValue, low: int = -127, high: int = 127) -> SSAValue:
    """The first of `2^low ... 2^high` that is not below `x`.

    A logarithm is not exact, so it only finds the nearest power, which a comparison corrects.
    """
    x = _clip(b, x, 2.0**low, 2.0**high)
    position = b.op("Sub", b.op("Round", _log2(b, x)), number(b, low))
    index = _clip(b, b.cast(position, DType.I32), 0, high - low)  # NaN casts to anything.
    nearest = b.op("Gather", b.constant(np.exp2(np.arange(low, high + 1.0)), F32), index)
    return b.op("Where", b.op("Less", nearest, x), b.op("Add", nearest, nearest), nearest)


def _round_to(b: Builder, x: SSAValue, to: DType) -> SSAValue:
    """The nearest value of a narrow float type, with ties to even and saturation."""
    x = _clip(b, x, *LIMITS[to])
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
