"""Reductions, scans and sorting."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from ....base.dims import Dim, product
from ....base.dtypes import DType
from ....ir.types import dtype_of, tensor
from ..call import Call, Value, limits, rank, replaced, shape
from ..registry import aten
from .indexing import flatten

Axes = int | Sequence[int] | None


def axes_of(x: Value, dim: Axes) -> list[int]:
    """None and the empty list both mean every axis."""
    written = [dim] if isinstance(dim, int) else dim or range(rank(x))
    return sorted(written)


def _reduce(
    kind: str,
    c: Call,
    x: Value,
    dim: Axes = None,
    keepdim: bool = False,
    dtype: DType | None = None,
) -> Value:
    x = c.cast(x, DType.I32 if c.dtype is DType.BOOL else c.dtype)
    return c.reduce(kind, x, axes_of(x, dim), keepdim)


aten("sum")(partial(_reduce, "ReduceSum"))
aten("mean")(partial(_reduce, "ReduceMean"))
aten("logsumexp")(partial(_reduce, "ReduceLogSumExp"))
aten("prod")(partial(_reduce, "ReduceProd"))
aten("amax", "max.default")(partial(_reduce, "ReduceMax"))
aten("amin", "min.default")(partial(_reduce, "ReduceMin"))


def _count(c: Call, flags: Value, dim: Axes, keepdim: bool) -> Value:
    axes = [] if dim == [] else axes_of(flags, dim)
    return c.reduce("ReduceSum", c.cast(flags, DType.I64), axes, keepdim)


@aten("any")
def any_(c: Call, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    return c.apply("Greater", _count(c, c.cast(x, DType.BOOL), dim, keepdim), 0)


@aten("all")
def all_(c: Call, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    return c.apply("Equal", _count(c, c.op("Not", c.cast(x, DType.BOOL)), dim, keepdim), 0)


@aten("count_nonzero")
def count_nonzero(c: Call, x: Value, dim: Axes = None) -> Value:
    return _count(c, c.cast(x, DType.BOOL), None if dim == [] else dim, False)


def _ordered(c: Call, x: Value) -> Value:
    return c.cast(x, DType.I32) if dtype_of(x) is DType.BOOL else x


def _argument(kind: str, c: Call, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    x = flatten(c, x) if dim is None else x
    positions = c.op(kind, _ordered(c, x), axis=dim or 0, keepdims=0)
    if dtype_of(x).is_float:  # torch takes the first NaN, where a runtime may pass over it.
        is_nan = c.cast(c.op("IsNaN", x), DType.I32)
        first = c.op("ArgMax", is_nan, axis=dim or 0, keepdims=0)
        positions = c.choose(c.reduce("ReduceMax", is_nan, [dim or 0], False), first, positions)
    return c.reshape(positions, c.shape)


def _extreme(which: str, c: Call, x: Value, dim: int, keepdim: bool = False) -> list[Value]:
    values = _reduce(f"Reduce{which}", c, x, dim, keepdim)
    return [values, _argument(f"Arg{which}", c, x, dim, keepdim)]


aten("argmax")(partial(_argument, "ArgMax"))
aten("argmin")(partial(_argument, "ArgMin"))
aten("max.dim")(partial(_extreme, "Max"))
aten("min.dim")(partial(_extreme, "Min"))


def moments(c: Call, x: Value, axes: Sequence[int]) -> tuple[Value, Value, Value]:
    """The mean, the differences from it and the biased variance, in a wide type."""
    x = c.wide(x)
    mean = c.reduce("ReduceMean", x, axes)
    centred = c.sub(x, mean)
    return mean, centred, c.reduce("ReduceMean", c.mul(centred, centred), axes)


@aten("var", "var_mean")
def variance(
    c: Call,
    x: Value,
    dim: Axes | bool = None,
    unbiased: bool = True,
    keepdim: bool = False,
    correction: float | None = None,
) -> list[Value]:
    dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
    axes, lost = axes_of(x, dim), int(unbiased) if correction is None else correction
    mean, _, spread = moments(c, x, axes)
    if lost:
        count = c.tensor(product(shape(x)[axis] for axis in axes) or 0, dtype_of(spread))
        spread = c.div(c.mul(spread, count), c.apply("Max", c.sub(count, lost), 0))
    return [c.reshape(spread, c.shape), c.reshape(mean, c.shape)]


@aten("std", "std_mean")
def deviation(c: Call, x: Value, *args: Any, **kwargs: Any) -> list[Value]:
    spread, mean = variance(c, x, *args, **kwargs)
    return [c.op("Sqrt", spread), mean]


@aten("linalg_vector_norm", "norm")
def vector_norm(
    c: Call,
    x: Value,
    ord: float | None = 2,
    dim: Axes = None,
    keepdim: bool = False,
    dtype: DType | None = None,
) -> Value:
    x, axes, ord = c.wide(c.cast(x, c.dtype)), axes_of(x, dim), 2 if ord is None else ord
    if ord == 2:
        return c.op("Sqrt", c.reduce("ReduceSum", c.mul(x, x), axes, keepdim))
    if ord == 0:
        return _count(c, c.cast(x, DType.BOOL), axes, keepdim)
    if math.isinf(ord):
        sizes = c.op("Abs", x)
        total = c.reduce(
            "ReduceSum", sizes, axes, keepdim
        )  # It keeps a NaN, as an extreme may not.
        extreme = c.reduce("ReduceMax" if ord > 0 else "ReduceMin", sizes, axes, keepdim)
        return c.choose(c.op("IsNaN", total), total, extreme)
    total = c.reduce("ReduceSum", c.apply("Pow", c.op("Abs", x), ord), axes, keepdim)
    return c.apply("Pow", total, 1 / ord)


@aten("linalg_norm.default")
def linalg_norm(
    c: Call, x: Value, ord: float | None = None, dim: Axes = None, *args: Any, **kwargs: Any
) -> Value:
    if ord is not None and len(axes_of(x, dim)) > 1:
        raise c.refuse("matrix norms are not supported")
    return vector_norm(c, x, ord, dim, *args, **kwargs)


@aten("cosine_similarity")
def cosine_similarity(c: Call, a: Value, b: Value, dim: int = 1, eps: float = 1e-8) -> Value:
    def unit(x: Value) -> Value:
        return c.div(x, c.apply("Max", vector_norm(c, x, 2, dim, True), eps))

    whole = shape(c.mul(a, b))
    products = c.mul(unit(c.expand(a, whole)), unit(c.expand(b, whole)))
    return c.reduce("ReduceSum", products, axes_of(products, dim), keep=False)


@aten("cdist", "_cdist_forward")
def distances(c: Call, a: Value, b: Value, p: float = 2, compute_mode: int | None = None) -> Value:
    return vector_norm(c, c.sub(c.unsqueeze(a, -2), c.unsqueeze(b, -3)), p, len(c.shape))


@aten("cumsum")
def cumsum(c: Call, x: Value, dim: int, dtype: DType | None = None) -> Value:
    x = c.wide(c.cast(x, c.dtype))
    return c.op("CumSum", x, c.dims(dim))


@aten("cummax")
def cummax(c: Call, x: Value, dim: int) -> list[Value]:
    """Of equal elements torch takes the last."""
    prefixes = _prefixes(c, x, dim, float("-inf") if c.dtype.is_float else limits(c.dtype)[0])
    values = c.reduce("ReduceMax", prefixes, [-1])
    positions = c.iota(shape(prefixes)[-1])
    is_best = c.op("And", c.op("Equal", prefixes, values), _is_earlier(c, positions))
    indices = c.reduce("ReduceMax", c.choose(is_best, positions, 0), [-1], keep=False)
    return [c.move(each, -1, dim) for each in (c.op("Squeeze", values, [-1]), indices)]


def _prefixes(c: Call, x: Value, dim: int, fill: float) -> Value:
    """`dim` becomes the last two axes: for each position, the elements up to it and then `fill`."""
    x = c.move(c.wide(c.cast(x, c.dtype)), dim, -1)
    return c.choose(_is_earlier(c, c.iota(shape(x)[-1])), c.unsqueeze(x, -2), fill)


def _is_earlier(c: Call, positions: Value) -> Value:
    return c.op("LessOrEqual", positions, c.unsqueeze(positions, 1))


@aten("cumprod")
def cumprod(c: Call, x: Value, dim: int, dtype: DType | None = None) -> Value:
    """TensorRT has no CumProd, so each prefix is multiplied out."""
    prefixes = _prefixes(c, x, dim, 1)
    return c.move(c.reduce("ReduceProd", prefixes, [-1], keep=False), -1, dim)


@aten("topk")
def topk(
    c: Call, x: Value, k: Dim | Value, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Value]:
    x, sizes = _ordered(c, x), replaced(shape(x), dim, c.shape[dim])
    types = [tensor(dtype_of(x), sizes), tensor(DType.I64, sizes)]
    attributes = {"axis": dim, "largest": int(largest)}
    return list(c.create("TopK", [x, c.vector([k])], attributes, types).results)


@aten("sort")
def sort(
    c: Call, x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> list[Value]:
    return topk(c, x, shape(x)[dim], dim, descending)


@aten("argsort")
def argsort(
    c: Call, x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> Value:
    return sort(c, x, dim, descending)[1]
