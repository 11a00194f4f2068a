"""Resize by gathers, for scales that TensorRT would apply differently.

ONNX maps coordinates by the scale. TensorRT maps them by the ratio of the two lengths, which is
another number wherever the new length was rounded down.
"""

from __future__ import annotations

from functools import partial, reduce
from typing import Final

from xdsl.ir import SSAValue

from ...base.dims import Dim, exact_div
from ...base.dtypes import DType
from ...ir.builder import Builder
from ...ir.op import Op
from ...ir.query import array_of, known_shape
from ...ir.types import dtype_of

_F32: Final = DType.F32


def _scales(op: Op) -> list[tuple[int, float | None]]:
    """Each axis with its scale, which is None if it is computed."""
    rank, known = len(known_shape(op.operands[0])), array_of(op.input("scales"))
    axes = [axis % rank for axis in op.attr("axes") or range(rank)]
    return list(zip(axes, [None] * len(axes) if known is None else known.tolist(), strict=False))


def rounds_a_length(op: Op) -> bool:
    def is_whole(length: Dim | None, scale: float | None) -> bool:
        if scale is None or scale.is_integer() or length is None:
            return scale is not None and scale.is_integer()
        above, below = scale.as_integer_ratio()
        return exact_div(length * above, below) is not None

    shape = known_shape(op.operands[0])
    return not all(is_whole(shape[axis], scale) for axis, scale in _scales(op))


def resized_by_gathers(b: Builder, op: Op, scales: SSAValue) -> SSAValue:
    x, is_nearest = op.operands[0], op.attr("mode") == "nearest"
    y = x if is_nearest else b.cast(x, _F32)
    for index, (axis, scale) in enumerate(_scales(op)):
        if scale != 1:
            length = b.op("Gather", b.op("Shape", x), b.dims(axis))
            origins = _origins(b, op, length, b.op("Gather", scales, b.dims(index)))
            y = (_nearest if is_nearest else _interpolated)(b, op, y, axis, length, origins)
    return b.cast(y, dtype_of(x))


def _origins(b: Builder, op: Op, length: SSAValue, scale: SSAValue) -> SSAValue:
    """Where each element of the result lies in the operand."""
    count = b.cast(b.op("Floor", b.op("Mul", b.cast(length, _F32), scale)), DType.I64)
    places = b.cast(b.op("Range", b.dims(0), count, b.dims(1)), _F32)
    if (mode := op.attr("coordinate_transformation_mode")) == "asymmetric":
        return b.op("Div", places, scale)
    origins = _plus(b, b.op("Div", _plus(b, places, 0.5), scale), -0.5)
    if mode == "pytorch_half_pixel":
        return b.op("Where", b.op("Greater", count, b.dims(1)), origins, b.like(0, origins))
    return origins


def _plus(b: Builder, x: SSAValue, number: float) -> SSAValue:
    return b.op("Add", x, b.like(number, x)) if number else x


def _inside(b: Builder, places: SSAValue, length: SSAValue) -> SSAValue:
    return b.op("Max", b.op("Min", b.cast(places, DType.I64), _plus(b, length, -1)), b.dims(0))


def _nearest(
    b: Builder, op: Op, x: SSAValue, axis: int, length: SSAValue, origins: SSAValue
) -> SSAValue:
    rounding, shift = {
        "ceil": ("Ceil", 0),
        "floor": ("Floor", 0),
        "round_prefer_ceil": ("Floor", 0.5),
        "round_prefer_floor": ("Ceil", -0.5),
    }[op.attr("nearest_mode")]
    places = b.op(rounding, _plus(b, origins, shift))
    return b.op("Gather", x, _inside(b, places, length), axis=axis)


def _interpolated(
    b: Builder, op: Op, x: SSAValue, axis: int, length: SSAValue, origins: SSAValue
) -> SSAValue:
    a: float = op.attr("cubic_coeff_a")
    near, far = (a + 2, -a - 3, 0, 1), (a, -5 * a, 8 * a, -4 * a)
    # By neighbour: its weight as a polynomial in its distance, highest power first.
    polynomials = {0: (-1, 1), 1: (-1, 1)}
    if op.attr("mode") == "cubic":
        polynomials = {-1: far, 0: near, 1: near, 2: far}
    below, inner = b.op("Floor", origins), range(1, len(known_shape(x)) - axis)
    terms, weights = list[SSAValue](), list[SSAValue]()
    for offset, (leading, *others) in polynomials.items():
        places = _plus(b, below, offset)
        distance, indices = b.op("Abs", b.op("Sub", origins, places)), _inside(b, places, length)
        weight = b.like(leading, distance)
        for coefficient in others:
            weight = _plus(b, b.op("Mul", weight, distance), coefficient)
        if op.attr("exclude_outside"):
            weight = b.op("Mul", weight, b.cast(b.op("Equal", b.cast(indices, _F32), places), _F32))
        weights.append(b.op("Unsqueeze", weight, inner) if inner else weight)
        terms.append(b.op("Mul", b.op("Gather", x, indices, axis=axis), weights[-1]))
    total = partial(reduce, partial(b.op, "Add"))
    return b.op("Div", total(terms), total(weights)) if op.attr("exclude_outside") else total(terms)
