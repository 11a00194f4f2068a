"""Ops that cut tensors up, and ops that join or pad them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, Final

from ....base import dims
from ....base.dims import Dim
from ....base.dtypes import DType
from ....ir.types import dtype_of
from ..aliases import scatter_view
from ..call import Call, Operand, Value, rank, replaced, shape
from ..registry import Alias, aten
from .indexing import flatten

_END: Final = (1 << 63) - 1
_MODES: Final = {
    "constant": "constant",
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
}
Bound = Dim | Value | None


def _start(size: Dim, bound: Bound, length: Dim, end: Bound) -> Dim | None:
    """Where a slice of step 1 starts, if that is provable. torch has guarded its length."""
    if bound is None or bound == 0:
        return 0
    if end is None or end == _END:
        return size - length
    if isinstance(bound, Value):
        return None
    if dims.is_nonnegative(bound):
        return dims.minimum(bound, size) if length == 0 else bound
    return dims.maximum(size + bound, 0) if dims.is_nonnegative(-1 - bound) else None


def _sliced(
    c: Call, x: Value, axis: int, start: Bound, end: Bound, step: Dim, length: Dim
) -> Value:
    guarded = not any(symbol[0] == "?" for symbol in dims.symbols(length))
    if step == 1 and guarded and (first := _start(shape(x)[axis], start, length, end)) is not None:
        return c.slice(x, axis, first, first + length)
    if step == 1 and length == shape(x)[axis]:
        return x
    bounds = [c.vector([start or 0]), c.vector([_END if end is None else end]), [axis], [step]]
    return c.typed("Slice", [x, *bounds], dtype_of(x), replaced(shape(x), axis, length))


@aten("slice_scatter")
def slice_scatter(
    c: Call,
    x: Value,
    src: Value,
    dim: int = 0,
    start: Bound = None,
    end: Bound = None,
    step: Dim = 1,
) -> Value:
    src, size, length = c.cast(src, dtype_of(x)), shape(x)[dim], shape(src)[dim]
    if isinstance(step, int) and step > 1 and size == length * step and (start or 0) in range(step):
        # One element of each stride is replaced, which leaves the other axes free to be divided.
        strides = c.reshape(x, [*shape(x)[:dim], length, step, *shape(x)[dim + 1 :]])
        written = slice_scatter(c, strides, c.unsqueeze(src, dim + 1), dim + 1, start, step)
        return c.reshape(written, shape(x))
    first = _start(size, start, length, end) if step == 1 else None
    if first is None:
        return scatter_view(c, x, src, lambda y: _sliced(c, y, dim, start, end, step, length))
    before = [c.slice(x, dim, 0, first)] if first != 0 else []
    after = [c.slice(x, dim, first + length, size)] if first + length != size else []
    return c.concat([*before, src, *after], dim)


@aten("slice", alias=Alias.ALWAYS, write_back=slice_scatter)
def slice_(
    c: Call, x: Value, dim: int = 0, start: Bound = None, end: Bound = None, step: Dim = 1
) -> Value:
    return _sliced(c, x, dim, start, end, step, c.shape[dim])


def _position(c: Call, x: Value, dim: int, index: Dim | Value) -> Dim | Value:
    """An index counted from the front."""
    size = shape(x)[dim]
    if not isinstance(index, Value) and (isinstance(index, int) or dims.is_nonnegative(index)):
        return index if dims.is_nonnegative(index) else index + size
    return c.choose(c.apply("Less", index, 0), c.add(index, size), index, DType.I64)


def _plus(c: Call, a: Dim | Value, b: Dim) -> Dim | Value:
    return c.add(a, b) if isinstance(a, Value) else a + b


def _narrow_back(c: Call, x: Value, src: Value, dim: int, start: Dim | Value, length: Any) -> Value:
    first = _position(c, x, dim, start)
    return slice_scatter(c, x, src, dim, first, _plus(c, first, shape(src)[dim]))


@aten("narrow", alias=Alias.ALWAYS, write_back=_narrow_back)
def narrow(c: Call, x: Value, dim: int, start: Dim | Value, length: Any) -> Value:
    first = _position(c, x, dim, start)
    return slice_(c, x, dim, first, _plus(c, first, c.shape[dim]))


@aten("select_scatter")
def select_scatter(c: Call, x: Value, src: Value, dim: int, index: Dim | Value) -> Value:
    first = _position(c, x, dim, index)
    return slice_scatter(c, x, c.unsqueeze(src, dim), dim, first, _plus(c, first, 1))


@aten("select", alias=Alias.ALWAYS, write_back=select_scatter)
def select(c: Call, x: Value, dim: int, index: Dim | Value) -> Value:
    first = _position(c, x, dim, index)
    if isinstance(first, Value):
        return c.op("Gather", x, first, axis=dim)
    return c.reshape(c.slice(x, dim, first, first + 1), c.shape)


@aten("split", "split_with_sizes", "chunk", alias=Alias.ALWAYS)
@aten("tensor_split.sections", alias=Alias.ALWAYS)
@aten("unsafe_split", "unsafe_chunk", "unsafe_split_with_sizes", alias=Alias.ALWAYS)
def split(c: Call, x: Value, sizes: Any, dim: int = 0) -> list[Value]:
    lengths = [c.shape_at(index)[dim] for index in range(len(c.types))]
    return c.split(x, dim, lengths) if len(lengths) > 1 else [x]


@aten("tensor_split.indices", alias=Alias.ALWAYS)
def tensor_split(c: Call, x: Value, indices: list[Dim], dim: int = 0) -> list[Value]:
    spans = enumerate(zip([0, *indices], [*indices, None], strict=True))
    return [_sliced(c, x, dim, start, end, 1, c.shape_at(i)[dim]) for i, (start, end) in spans]


@aten("unbind", alias=Alias.ALWAYS)
def unbind(c: Call, x: Value, dim: int = 0) -> list[Value]:
    return [c.reshape(piece, c.shape) for piece in c.split(x, dim, [1] * len(c.types))]


@aten("cat", "concat", "concatenate")
def cat(c: Call, tensors: Sequence[Value], dim: int = 0) -> Value:
    # torch skips empty vectors whatever the rank of the other operands.
    pieces = [x for x in tensors if rank(x) == len(c.shape) and shape(x)[dim] != 0]
    if not pieces:
        return c.full(c.shape, 0, c.dtype)
    return c.concat([c.cast(x, c.dtype) for x in pieces], dim)


@aten("stack")
def stack(c: Call, tensors: Sequence[Value], dim: int = 0) -> Value:
    return cat(c, [c.unsqueeze(x, dim) for x in tensors], dim)


@aten("hstack")
def hstack(c: Call, tensors: Sequence[Value]) -> Value:
    return cat(c, [c.reshape(x, shape(x) or [1]) for x in tensors], min(len(c.shape) - 1, 1))


@aten("vstack")
def vstack(c: Call, tensors: Sequence[Value]) -> Value:
    return cat(c, [c.unsqueeze(x, *range(2 - rank(x))) for x in tensors])


@aten("flip")
def flip(c: Call, x: Value, dims: Sequence[int]) -> Value:
    bounds = [[bound] * len(dims) for bound in (-1, -_END, -1)]
    inputs = [x, bounds[0], bounds[1], list(dims), bounds[2]]
    return c.typed("Slice", inputs, dtype_of(x), shape(x)) if dims else x


@aten("roll")
def roll(c: Call, x: Value, shifts: Sequence[Dim], dims: Sequence[int] = ()) -> Value:
    x = x if dims else flatten(c, x)
    for shift, axis in zip(shifts, dims or [0], strict=True):
        size = shape(x)[axis]
        if size != 0 and (cut := -shift % size) != 0:
            x = c.concat([c.slice(x, axis, cut, size), c.slice(x, axis, 0, cut)], axis)
    return c.reshape(x, c.shape)


@aten("pad")
def pad(
    c: Call, x: Value, pad: Sequence[Dim | Value], mode: str = "constant", value: Operand | None = 0
) -> Value:
    if all(amount == 0 for amount in pad):
        return x
    if 0 in c.shape:
        return c.full(c.shape, 0, c.dtype)
    axes = [rank(x) - 1 - index for index in range(len(pad) // 2)]
    crops = [min(amount, 0) if isinstance(amount, int) else 0 for amount in pad]
    if any(crops) and mode in ("reflect", "replicate"):
        # torch pads from what it then crops, and onnxruntime crops first.
        grown = [0 if crop else amount for amount, crop in zip(pad, crops, strict=True)]
        x = c.op("Pad", x, c.vector([*grown[::2], *grown[1::2]]), None, axes, mode=_MODES[mode])
        pad, mode = crops, "constant"
    amounts = c.vector([*pad[::2], *pad[1::2]])
    fill = c.tensor(value or 0, c.dtype) if mode == "constant" else None
    return c.typed("Pad", [x, amounts, fill, axes], c.dtype, c.shape, mode=_MODES[mode])


@aten("constant_pad_nd")
def constant_pad(c: Call, x: Value, amounts: Sequence[Dim], value: Operand = 0) -> Value:
    return pad(c, x, amounts, "constant", value)


for _n in (1, 2, 3):
    aten(f"reflection_pad{_n}d")(partial(pad, mode="reflect"))
    aten(f"replication_pad{_n}d")(partial(pad, mode="replicate"))


@aten("diff")
def diff(
    c: Call,
    x: Value,
    n: int = 1,
    dim: int = -1,
    prepend: Value | None = None,
    append: Value | None = None,
) -> Value:
    x = c.concat([c.cast(y, c.dtype) for y in (prepend, x, append) if y is not None], dim)
    for _ in range(n):
        size = shape(x)[dim]
        x = c.sub(c.slice(x, dim, 1, size), c.slice(x, dim, 0, size - 1))
    return x
