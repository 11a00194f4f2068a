"""Computes small tensors while compiling.

A value is a numpy array: of its own element type where it is constant, and of objects (dims, or
for floats `Ratio`s) where it depends on sizes.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, cast

import numpy as np
from xdsl.ir import OpResult, SSAValue

from ....base import dims
from ....base.dims import Expr
from ....base.dtypes import Array, DType
from ....ir.core_ops import DimsOp
from ....ir.op import Op
from ....ir.query import array_of, producer
from ....ir.traits import Hook, attach
from ....ir.types import dtype_of, shape_of, type_of
from ..factors.indexing import slice_spans
from ..factors.layout import permutation
from .scalars import FLOAT_OPS, INTEGER_OPS, Ratio, UnprovenError, require, to_integer

MAX_ELEMENTS: Final = 64
"""Larger tensors are data, not shape arithmetic, and are never folded."""

_MAX_DEPTH: Final = 8
_MAX_TEXT: Final = 400  # Repeated products of sums grow exponentially.
_SIZES: Final = (DType.I64, DType.I32)
_WIDE_FLOATS: Final = (DType.F32, DType.F64)
# Narrower types hold quantized values, whose arithmetic must stay visible.
_DTYPES: Final = frozenset({*_SIZES, *_WIDE_FLOATS, DType.F16, DType.BF16, DType.BOOL})


class Evaluable(Hook[Callable[[Op, Sequence[Array]], Any]]):
    """Computes the op's result from the arrays of its operands."""


def evaluate(op: Op) -> list[Array] | None:
    """The results of `op`, if they are small and follow from constants and sizes."""
    if not op.has_trait(Evaluable) or not all(map(_is_small, op.results)):
        return None
    try:
        with np.errstate(all="ignore"):
            return _results(op, {}, _MAX_DEPTH)
    except UnprovenError:
        return None


def _is_small(value: SSAValue) -> bool:
    dtype, shape, _ = type_of(value).data
    if shape is None or dtype not in _DTYPES or not all(type(dim) is int for dim in shape):
        return False
    counts = cast("tuple[int, ...]", shape)
    return len(counts) <= 8 and math.prod(max(n, 1) for n in counts) <= MAX_ELEMENTS


def _shape(value: SSAValue) -> tuple[int, ...]:
    return cast("tuple[int, ...]", shape_of(value))


def _value(value: SSAValue, known: dict[Op, list[Array]], depth: int) -> Array:
    """Looks through ops too: symbolic floats and matrices have no constant form to fold into."""
    op = producer(value)
    if op is None or not _is_small(value):
        raise UnprovenError
    if isinstance(op, DimsOp):
        return _settle(np.array(op.values, object).reshape(_shape(value)), value)
    if (array := array_of(value)) is not None:
        return array
    require(depth > 0 and op.has_trait(Evaluable) and all(map(_is_small, op.results)))
    if op not in known:
        known[op] = _results(op, known, depth - 1)
    return known[op][cast("OpResult", value).index]


def _results(op: Op, known: dict[Op, list[Array]], depth: int) -> list[Array]:
    read = () if op.kind in ("Shape", "Size") else op.operands
    arrays = [_value(value, known, depth) for value in read]
    try:
        computed = cast("Evaluable", op.get_trait(Evaluable)).function(op, arrays)
    except (IndexError, ValueError, OverflowError):  # The op fails when it runs, if it ever does.
        raise UnprovenError from None
    parts = computed if op.kind == "Split" else [computed]
    return [_settle(np.asarray(a), result) for a, result in zip(parts, op.results, strict=True)]


def _settle(array: Array, result: SSAValue) -> Array:
    """`array` in the result's element type, unless it is symbolic."""
    require(array.shape == shape_of(result))
    if array.dtype == object:
        symbolic = [item for item in array.flat if isinstance(item, Expr | Ratio)]
        require(all(len(str(item)) <= _MAX_TEXT for item in symbolic))
        if symbolic:
            return array
    try:
        return array.astype(dtype_of(result).numpy)
    except OverflowError:
        raise UnprovenError from None


def _constant(array: Array) -> Array:
    require(array.dtype != object)
    return array


def _each(function: Callable[..., Any], *arrays: Array) -> Array:
    objects = [array.astype(object) for array in arrays]
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*objects), object)


@Evaluable.on("Shape", "Size")
def _sizes(op: Op, _: Sequence[Array]) -> Array:
    shape = shape_of(op.operands[0])
    if shape is None or None in (shape := shape[op.attr("start") : op.attr("end")]):
        raise UnprovenError
    return np.array(shape if op.kind == "Shape" else dims.product(shape), object)


@Evaluable.on("Reshape", "Squeeze", "Unsqueeze", "Flatten")
def _reshape(op: Op, arrays: Sequence[Array]) -> Array:
    return arrays[0].reshape(_shape(op.results[0]))


@Evaluable.on("Expand", "ConstantOfShape")
def _broadcast(op: Op, arrays: Sequence[Array]) -> Array:
    if op.kind == "Expand":
        return np.broadcast_to(arrays[0], _shape(op.results[0]))
    fill = op.attr("value")
    require(fill is None or dims.product(fill.shape) == 1)
    return np.broadcast_to(0 if fill is None else fill.array().reshape(()), _shape(op.results[0]))


@Evaluable.on("Slice")
def _slice(op: Op, arrays: Sequence[Array]) -> Array:
    data, spans = arrays[0], slice_spans(op)
    if spans is None:
        raise UnprovenError
    for axis, span in spans.items():
        if not isinstance(span.start, int) or not isinstance(span.length, int):
            raise UnprovenError
        data = data.take([span.start + i * span.step for i in range(span.length)], axis)
    return data


@Evaluable.on("Split")
def _split(op: Op, arrays: Sequence[Array]) -> list[Array]:
    axis: int = op.attr("axis")
    ends = list(itertools.accumulate(_shape(result)[axis] for result in op.results))
    return np.split(arrays[0], ends[:-1], axis)


@Evaluable.on("Range")
def _range(op: Op, arrays: Sequence[Array]) -> Array:
    require(dtype_of(op.results[0]) in _SIZES)
    start, _, step = (array.item() for array in arrays)
    return np.array([start + i * step for i in range(_shape(op.results[0])[0])], object)


@Evaluable.on("ReduceProd", "ReduceSum")
def _reduce(op: Op, arrays: Sequence[Array]) -> Any:
    axes = tuple(_constant(arrays[1]).reshape(-1).tolist()) if len(arrays) > 1 else ()
    if dtype_of(op.results[0]) not in _SIZES or (not axes and op.attr("noop_with_empty_axes")):
        raise UnprovenError
    reduce = np.prod if op.kind == "ReduceProd" else np.sum
    return reduce(arrays[0].astype(object), axes or None, keepdims=bool(op.attr("keepdims")))


@Evaluable.on("ScatterElements")
def _scatter(op: Op, arrays: Sequence[Array]) -> Array:
    """Changes entries of a shape."""
    data, indices, updates = arrays
    require(data.ndim == 1 and op.attr("reduction") == "none" and dtype_of(op.results[0]) in _SIZES)
    changed = data.astype(object)
    changed[_constant(indices)] = updates
    return changed


attach(Evaluable(lambda op, xs: xs[0].take(_constant(xs[1]), op.attr("axis"))), "Gather")
attach(Evaluable(lambda op, xs: np.concatenate(xs, op.attr("axis"))), "Concat")
attach(Evaluable(lambda op, xs: xs[0].transpose(permutation(op))), "Transpose")
attach(Evaluable(lambda op, xs: np.tile(xs[0], _constant(xs[1]))), "Tile")
attach(Evaluable(lambda op, xs: np.where(_constant(xs[0]), xs[1], xs[2])), "Where")


@Evaluable.on("Cast")
def _cast(op: Op, arrays: Sequence[Array]) -> Array:
    [x], source, to = arrays, dtype_of(op.operands[0]), dtype_of(op.results[0])
    if x.dtype != object:
        if source.is_float and to in _SIZES and not (abs(x.astype(np.float64)) < 2**31).all():
            raise UnprovenError
        return x.astype(to.numpy)
    if source in _SIZES and to in _SIZES:
        require(to is DType.I64 or all(abs(n) < 2**31 for n in x.flat if isinstance(n, int)))
        return x
    if source in _SIZES and to in _WIDE_FLOATS:
        return _each(Ratio, x)
    if source in _WIDE_FLOATS and to in _WIDE_FLOATS:
        return _each(Ratio.exact, x)
    if source in _WIDE_FLOATS and to in _SIZES:
        return _each(to_integer, x)
    raise UnprovenError


UFUNCS: Final[Mapping[str, Callable[..., Any]]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Ceil": np.ceil,
    "Div": np.divide,
    "Equal": np.equal,
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Pow": np.power,
    "Reciprocal": np.reciprocal,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Xor": np.logical_xor,
}


@Evaluable.on(*UFUNCS, "Mod", "Relu")
def _elementwise(op: Op, arrays: Sequence[Array]) -> Array:
    kind = "fmod" if op.attr("fmod") else op.kind
    if all(dtype_of(value) in _SIZES for value in op.operands) and kind in INTEGER_OPS:
        function = functools.partial(_each, INTEGER_OPS[kind])
    elif dtype_of(op.operands[0]) in _SIZES:
        raise UnprovenError
    elif all(array.dtype != object for array in arrays) and kind in UFUNCS:
        function = UFUNCS[kind]
    elif kind in FLOAT_OPS:
        function = functools.partial(_each, FLOAT_OPS[kind])
    else:
        raise UnprovenError
    return functools.reduce(function, arrays) if kind in ("Min", "Max") else function(*arrays)
