"""Ops that write at computed positions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Final

from ....base.dims import product
from ....base.dtypes import DType
from ....ir.types import dtype_of
from ..call import Call, Operand, Value, rank, shape
from ..registry import aten
from .indexing import Indexing, flatten

_REDUCTIONS: Final = {
    None: "none",
    "add": "add",
    "sum": "add",
    "mean": "add",
    "multiply": "mul",
    "prod": "mul",
    "amax": "max",
    "amin": "min",
}


@aten("index_put", "_unsafe_index_put")
def index_put(
    c: Call, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False
) -> Value:
    values, mask = c.cast(values, dtype_of(x)), indices[0]
    masked = len(indices) == 1 and mask is not None and dtype_of(mask) is DType.BOOL
    if masked and mask is not None and product(shape(values)) == 1:
        fill, mask = c.reshape(values, []), c.unsqueeze(mask, *range(rank(mask), rank(x)))
        return c.choose(mask, c.add(x, fill) if accumulate else fill, x, dtype_of(x))
    plan = Indexing.of(c, x, indices)
    data, order = c.transpose(x, plan.perm), plan.result_order()
    onnx_shape = [*plan.index_shape, *shape(data)[len(plan.indices) :]]
    values = c.reshape(values, shape(values)[max(rank(values) - len(order), 0) :])
    values = c.expand(values, [onnx_shape[axis] for axis in order])
    values = c.transpose(values, _inverse(order))
    if accumulate:
        return c.transpose(_accumulate(c, data, plan, values), _inverse(plan.perm))
    return c.transpose(c.op("ScatterND", data, plan.stacked(c), values), _inverse(plan.perm))


def _accumulate(c: Call, data: Value, plan: Indexing, values: Value) -> Value:
    """Positions may repeat, which a ScatterND that runs on several threads is not safe for."""
    rows, depth = c.dims(0), len(plan.indices)
    for index, size in zip(plan.indices.values(), shape(data), strict=False):
        rows = c.add(c.mul(rows, size), c.apply("Mod", index, size))
    rest = shape(data)[depth:]
    table = c.reshape(data, [product(shape(data)[:depth]), *rest])
    values = c.reshape(values, [product(plan.index_shape), *rest])
    return c.reshape(index_add(c, table, 0, flatten(c, rows), values), shape(data))


def _inverse(perm: Sequence[int]) -> list[int]:
    return [perm.index(axis) for axis in range(len(perm))]


def _along(c: Call, x: Value, dim: int, index: Value) -> list[Value | None]:
    return [*[None] * dim, c.reshape(index, shape(index) or [1])]


@aten("index_add")
def index_add(c: Call, x: Value, dim: int, index: Value, source: Value, alpha: float = 1) -> Value:
    line = [shape(source)[dim] if axis == dim else 1 for axis in range(rank(x))]
    positions = c.expand(c.reshape(index, line), shape(source))
    return scatter(c, x, dim, positions, c.scaled(source, alpha), "add")


@aten("index_copy")
def index_copy(c: Call, x: Value, dim: int, index: Value, source: Value) -> Value:
    return index_put(c, x, _along(c, x, dim, index), source)


@aten("index_fill")
def index_fill(c: Call, x: Value, dim: int, index: Value, value: Operand) -> Value:
    return index_put(c, x, _along(c, x, dim, index), c.tensor(value, dtype_of(x)))


@aten("scatter")
def scatter(
    c: Call, x: Value, dim: int, index: Value, src: Operand, reduce: str | None = None
) -> Value:
    updates = c.tensor(src, dtype_of(x))
    for axis in range(rank(updates)):  # torch ignores what lies beyond the index.
        updates = c.slice(updates, axis, 0, shape(index)[axis])
    updates = c.expand(updates, shape(index))
    reduction = _REDUCTIONS[reduce]
    if dtype_of(x) is DType.BOOL:  # onnxruntime only adds and multiplies booleans.
        reduction = {"max": "add", "min": "mul"}.get(reduction, reduction)
    return c.op("ScatterElements", x, index, updates, axis=dim, reduction=reduction)


aten("scatter_add")(partial(scatter, reduce="add"))


@aten("scatter_reduce")
def scatter_reduce(
    c: Call, x: Value, dim: int, index: Value, src: Value, reduce: str, include_self: bool = True
) -> Value:
    if not include_self:
        # Any one of the updates is a neutral start for a maximum or a minimum.
        x = scatter(c, x, dim, index, {"sum": 0, "mean": 0, "prod": 1}.get(reduce, src))
    total = scatter(c, x, dim, index, src, reduce)
    if reduce != "mean":
        return total
    if not c.dtype.is_float:
        raise c.refuse("the mean of integers is not supported")
    counts = scatter(c, c.full(c.shape, int(include_self), c.dtype), dim, index, 1, "add")
    return c.div(total, c.apply("Max", counts, 1))


@aten("masked_scatter")
def masked_scatter(c: Call, x: Value, mask: Value, source: Value) -> Value:
    mask = c.expand(mask, c.shape)
    counts = c.op("CumSum", c.cast(flatten(c, mask), DType.I64), c.dims(0))
    padded = c.concat([c.full([1], 0, c.dtype), flatten(c, source)], 0)
    return c.choose(mask, c.reshape(c.op("Gather", padded, counts), c.shape), x)


@aten("bincount")
def bincount(c: Call, x: Value, weights: Value | None = None, minlength: int = 0) -> Value:
    length = c.apply("Max", c.add(c.reduce("ReduceMax", c.cast(x, DType.I64), [0]), 1), minlength)
    zeros = c.typed("Expand", [c.tensor(0, c.dtype), length], c.dtype, c.shape)
    return scatter(c, zeros, 0, x, 1 if weights is None else weights, "add")
