"""Ops that rearrange or repeat elements. Their result types say what they do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ....base.dims import Dim, product
from ....base.dtypes import DType
from ..aliases import reshape_back
from ..call import Call, Value, rank, replaced, shape
from ..registry import Alias, aten
from .indexing import flatten


@aten("view", "view_as", "unflatten", "squeeze", alias=Alias.ALWAYS, write_back=reshape_back)
@aten("_unsafe_view", "_reshape_alias", alias=Alias.ALWAYS, write_back=reshape_back)
@aten("atleast_1d.default", "atleast_2d.default", alias=Alias.ALWAYS, write_back=reshape_back)
@aten("reshape", "reshape_as", "flatten", alias=Alias.IF_STRIDES_ALLOW, write_back=reshape_back)
@aten("ravel", alias=Alias.IF_STRIDES_ALLOW, write_back=reshape_back)
def reshape(c: Call, x: Value, *arguments: Any) -> Value:
    if any(isinstance(argument, DType) for argument in arguments):
        raise c.refuse("reinterpreting the bits of a tensor is not supported")
    return c.reshape(x, c.shape)


@aten("unsqueeze", alias=Alias.ALWAYS, write_back=reshape_back)
def unsqueeze(c: Call, x: Value, dim: int) -> Value:
    return c.unsqueeze(x, dim)


def _permuting(*names: str) -> Callable[[Callable[..., list[int]]], None]:
    """Register views from a function that gives their order of axes."""

    def register(order: Callable[..., list[int]]) -> None:
        def forward(c: Call, x: Value, *args: Any) -> Value:
            return c.transpose(x, order(list(range(rank(x))), *args)) if rank(x) else x

        def back(c: Call, base: Value, view: Value, *args: Any) -> Value:
            perm = order(list(range(rank(base))), *args) if rank(base) else []
            return c.transpose(view, [perm.index(axis) for axis in range(len(perm))])

        aten(*names, alias=Alias.ALWAYS, write_back=back)(forward)

    return register


@_permuting("permute")
def permute(axes: list[int], dims: Sequence[int]) -> list[int]:
    return [axes[dim] for dim in dims]


@_permuting("transpose", "swapaxes", "swapdims", "mT")
def transpose(axes: list[int], a: int = -2, b: int = -1) -> list[int]:
    axes[a], axes[b] = axes[b], axes[a]
    return axes


@_permuting("t", "numpy_T")
def reverse(axes: list[int]) -> list[int]:
    return axes[::-1]


@_permuting("movedim", "moveaxis")
def movedim(axes: list[int], source: int | list[int], destination: int | list[int]) -> list[int]:
    old, new = (
        [axes[d] for d in (x if isinstance(x, list) else [x])] for x in (source, destination)
    )
    rest = iter(axis for axis in axes if axis not in old)
    return [old[new.index(axis)] if axis in new else next(rest) for axis in axes]


@aten("expand", "expand_as", "broadcast_to", alias=Alias.ALWAYS)
def expand(c: Call, x: Value, size: Any, implicit: bool = False) -> Value:
    return c.expand(x, c.shape)


@aten("broadcast_tensors")
def broadcast_tensors(c: Call, tensors: list[Value]) -> list[Value]:
    return [c.expand(x, c.shape) for x in tensors]


@aten("meshgrid")
def meshgrid(c: Call, tensors: list[Value], indexing: str = "ij") -> list[Value]:
    axes = list(range(len(tensors)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    lines = [replaced([1] * len(axes), axis, c.shape[axis]) for axis in axes]
    return [c.expand(c.reshape(x, line), c.shape) for x, line in zip(tensors, lines, strict=True)]


@aten("repeat", "tile")
def repeat(c: Call, x: Value, repeats: Sequence[Dim]) -> Value:
    count = len(c.shape)
    sizes, times = ([*[1] * (count - len(items)), *items] for items in (shape(x), repeats))
    pairs = list(zip(times, sizes, strict=True))
    narrow = [dim for n, size in pairs for dim in ([size] if 1 in (n, size) else [1, size])]
    wide = [dim for n, size in pairs for dim in ([n * size] if 1 in (n, size) else [n, size])]
    return c.reshape(c.expand(c.reshape(x, narrow), wide), c.shape)


@aten("repeat_interleave.self_int")
def repeat_interleave(
    c: Call, x: Value, repeats: Dim, dim: int | None = None, output_size: Any = None
) -> Value:
    if dim is None:
        x, dim = flatten(c, x), 0
    axis = dim + 1
    spread = c.expand(c.unsqueeze(x, axis), (*shape(x)[:axis], repeats, *shape(x)[axis:]))
    return c.reshape(spread, c.shape)


@aten("repeat_interleave.Tensor")
def repeated_positions(c: Call, repeats: Value, output_size: Any = None) -> Value:
    ends = c.op("CumSum", c.cast(repeats, DType.I64), c.dims(0))
    total = c.reduce("ReduceSum", c.cast(repeats, DType.I64), [0], keep=False)
    size = c.shape[0] if len(c.shape) == 1 else c.sizes.fresh()
    positions = c.typed("Range", [c.dims(0), total, c.dims(1)], DType.I64, [size])
    passed = c.op("GreaterOrEqual", c.unsqueeze(positions, 1), ends)
    return c.reduce("ReduceSum", c.cast(passed, DType.I64), [1], keep=False)


@aten("repeat_interleave.self_Tensor")
def repeat_each(
    c: Call, x: Value, repeats: Value, dim: int | None = None, output_size: Any = None
) -> Value:
    if dim is None:
        x, dim = flatten(c, x), 0
    positions = repeated_positions(c, c.expand(repeats, [shape(x)[dim]]))
    return c.op("Gather", x, positions, axis=dim)


@aten("pixel_shuffle")
def pixel_shuffle(c: Call, x: Value, factor: int) -> Value:
    *batch, _, height, width = shape(x)
    blocks = c.reshape(x, [product(batch), c.shape[-3], factor, factor, height, width])
    return c.reshape(c.transpose(blocks, [0, 1, 4, 2, 5, 3]), c.shape)


@aten("pixel_unshuffle")
def pixel_unshuffle(c: Call, x: Value, factor: int) -> Value:
    *batch, _, height, width = c.shape
    blocks = c.reshape(x, [product(batch), shape(x)[-3], height, factor, width, factor])
    return c.reshape(c.transpose(blocks, [0, 1, 3, 5, 2, 4]), c.shape)


@aten("channel_shuffle")
def channel_shuffle(c: Call, x: Value, groups: int) -> Value:
    grouped = c.reshape(x, replaced(shape(x), 1, groups, shape(x)[1] // groups))
    return c.reshape(c.move(grouped, 1, 2), c.shape)
