"""Ops that read at computed positions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from ....base import dims
from ....base.dims import Dim
from ....base.dtypes import DType
from ....ir.types import dtype_of
from ..call import Call, Operand, Value, rank, replaced, shape
from ..importer import ImporterCall
from ..registry import Alias, aten


@aten("embedding")
def embedding(c: Call, weight: Value, indices: Value, *_: Any) -> Value:
    return c.op("Gather", weight, indices)


@aten("index_select")
def index_select(c: Call, x: Value, dim: int, index: Value) -> Value:
    return c.op("Gather", x, c.reshape(index, shape(index) or [1]), axis=dim)


@aten("gather")
def gather(c: Call, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    return c.op("GatherElements", x, index, axis=dim)


@aten("take")
def take(c: Call, x: Value, index: Value) -> Value:
    return c.op("Gather", flatten(c, x), index)


@aten("take_along_dim")
def take_along_dim(c: Call, x: Value, indices: Value, dim: int | None = None) -> Value:
    if dim is None:
        return take(c, x, flatten(c, indices))
    data = c.expand(x, replaced(c.shape, dim, shape(x)[dim]))
    return gather(c, data, dim, c.expand(indices, c.shape))


def flatten(c: Call, x: Value) -> Value:
    return c.reshape(x, [dims.product(shape(x))])


def _true_positions(c: Call, mask: Value, count: Dim | None = None) -> Value:
    """One row for each axis, one column for each true element."""
    count = c.sizes.fresh() if count is None else count
    mask = c.reshape(mask, shape(mask) or [1])
    return c.typed("NonZero", [c.cast(mask, DType.BOOL)], DType.I64, [rank(mask), count])


def _rows(c: Call, x: Value) -> list[Value]:
    pieces = [x] if shape(x)[0] == 1 else c.split(x, 0, [1] * dims.estimate(shape(x)[0]))
    return [c.reshape(piece, shape(x)[1:]) for piece in pieces]


@aten("nonzero")
def nonzero(c: Call, x: Value) -> Value:
    return c.transpose(c.slice(_true_positions(c, x, c.shape[0]), 0, 0, rank(x)), [1, 0])


@aten("where.default", "nonzero_numpy")
def nonzero_tuple(c: Call, x: Value) -> list[Value]:
    return _rows(c, _true_positions(c, x, c.shape[0]))


@aten("masked_select")
def masked_select(c: Call, x: Value, mask: Value) -> Value:
    common = common_shape([x, mask])
    x, mask = (flatten(c, c.expand(value, common)) for value in (x, mask))
    return c.op("Gather", x, _rows(c, _true_positions(c, mask, c.shape[0]))[0])


def common_shape(values: Sequence[Value]) -> list[Dim]:
    count = max(map(rank, values))
    padded = [[*[1] * (count - rank(x)), *shape(x)] for x in values]
    return [reduce(dims.broadcast, sizes) for sizes in zip(*padded, strict=True)]


@dataclass(frozen=True)
class Indexing:
    """numpy's advanced indexing, as ONNX's indexing of leading axes."""

    indices: dict[int, Value]
    """An i64 tensor for each indexed axis."""
    perm: list[int]
    """The order of the axes with the indexed ones first."""
    index_shape: list[Dim]
    position: int
    """Where the indices' axes stand in torch's result: in place if adjacent, else first."""

    @staticmethod
    def of(c: Call, x: Value, written: Sequence[Value | None]) -> Indexing:
        spread: list[Value | None] = []
        for index in written:
            if index is not None and dtype_of(index) in (DType.BOOL, DType.U8):
                if not rank(index):
                    raise c.refuse("a scalar mask is not supported as an index")
                spread += _rows(c, _true_positions(c, index))
            else:
                spread.append(index and c.cast(index, DType.I64))
        indices = {axis: index for axis, index in enumerate(spread) if index is not None}
        adjacent = max(indices) - min(indices) + 1 == len(indices)
        perm = [*indices, *(axis for axis in range(rank(x)) if axis not in indices)]
        common = common_shape(list(indices.values()))
        return Indexing(indices, perm, common, min(indices) if adjacent else 0)

    def stacked(self, c: Call) -> Value:
        columns = [c.expand(index, self.index_shape) for index in self.indices.values()]
        return c.concat([c.unsqueeze(column, -1) for column in columns], -1)

    def result_order(self) -> list[int]:
        """For each axis of torch's result, that axis in ONNX's."""
        count = len(self.index_shape)
        rest = range(count, count + len(self.perm) - len(self.indices))
        return [*rest[: self.position], *range(count), *rest[self.position :]]


@aten("index.Tensor", "_unsafe_index.Tensor")
def index(c: Call, x: Value, indices: Sequence[Value | None]) -> Value:
    plan = Indexing.of(c, x, indices)
    if len(plan.indices) == 1:
        [(axis, positions)] = plan.indices.items()
        return c.op("Gather", x, positions, axis=axis)
    gathered = c.op("GatherND", c.transpose(x, plan.perm), plan.stacked(c))
    return c.transpose(gathered, plan.result_order())


@aten("unfold", alias=Alias.ALWAYS)
def unfold(c: Call, x: Value, dim: int, size: Dim, step: Dim) -> Value:
    positions = c.add(c.unsqueeze(c.scaled(c.iota(c.shape[dim]), step), 1), c.iota(size))
    return c.move(c.op("Gather", x, positions, axis=dim), dim + 1, -1)


@aten("diagonal", alias=Alias.ALWAYS)
def diagonal(c: Call, x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    axes = [dim1, dim2]
    rest = [axis for axis in range(rank(x)) if axis not in axes]
    rows, columns = (shape(x)[axis] for axis in axes)
    flat = c.reshape(c.transpose(x, [*rest, *axes]), [*c.shape[:-1], rows * columns])
    first = offset if offset >= 0 else -offset * columns
    return c.op("Gather", flat, c.add(c.mul(c.iota(c.shape[-1]), columns + 1), first), axis=-1)


@aten("as_strided", alias=Alias.ALWAYS)
def as_strided(
    c: ImporterCall, x: Value, size: Any, stride: Sequence[Dim], storage_offset: Dim | None = None
) -> Value:
    order = c.importer.memory_order(c.node.args[0])
    if order is None:
        raise c.refuse("its operand does not fill its memory; call clone() on it first")
    positions = c.dims(storage_offset or 0)
    for length, step in zip(c.shape, stride, strict=True):
        positions = c.add(c.unsqueeze(positions, -1), c.scaled(c.iota(length), step))
    return take(c, c.transpose(x, order), positions)


@aten("bucketize.Tensor")
def bucketize(
    c: Call, x: Value, boundaries: Value, out_int32: bool = False, right: bool = False
) -> Value:
    passed = c.apply("GreaterOrEqual" if right else "Greater", c.unsqueeze(x, -1), boundaries)
    return c.reduce("ReduceSum", c.cast(passed, DType.I64), [-1], keep=False)


@aten("searchsorted.Tensor")
def searchsorted(
    c: Call, edges: Value, x: Value, out_int32: bool = False, right: bool = False, side: str = ""
) -> Value:
    edges = c.unsqueeze(edges, -2) if rank(edges) > 1 else edges
    return bucketize(c, x, edges, right=right or side == "right")


@aten("isin.Tensor_Tensor")
def isin(
    c: Call, x: Value, pool: Value, assume_unique: bool = False, invert: bool = False
) -> Value:
    equal = c.cast(c.apply("Equal", c.unsqueeze(x, -1), flatten(c, pool)), DType.I32)
    return c.apply("Equal" if invert else "Greater", c.reduce("ReduceSum", equal, [-1], False), 0)


@aten("histc")
def histc(c: Call, x: Value, bins: int = 100, min: Operand = 0, max: Operand = 0) -> Value:
    x = c.wide(flatten(c, x if dtype_of(x).is_float else c.cast(x, DType.F32)))
    if min == max:
        raise c.refuse("the range must be given")
    scaled = c.div(c.mul(c.sub(x, min), bins), c.sub(max, min))
    slot = c.unsqueeze(c.apply("Min", c.op("Floor", scaled), bins - 1), 1)
    inside = c.unsqueeze(c.apply("LessOrEqual", x, max), 1)
    hits = c.op("And", c.apply("Equal", slot, c.iota(bins)), inside)
    return c.reduce("ReduceSum", c.cast(hits, DType.I64), [0], keep=False)
