"""A float weight that is stored as codes and scales, and the rearranging of all its parts."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Final

import numpy as np

from ....base.dims import Dim
from ....base.dtypes import Array, DType
from ....base.weights import Box, Dense, Weight, views, with_range

_PARAMETERS: Final = ("scales", "zeros", "upper", "groups")


@dataclass(frozen=True)
class Dequantized(Weight):
    """`(codes - zeros) * (scales * upper)`. It never reaches the IR, so it has no text form.

    All parts have the rank of the codes, and their dims of size 1 are broadcast.
    """

    codes: Weight
    to: DType
    axis: int
    """The contraction."""
    block: int | None
    """How many elements along it share a scale and a zero point, if not all."""
    scales: Weight
    zeros: Weight | None = None
    upper: Weight | None = None
    groups: Weight | None = None
    """The block of each position along the axis, where blocks are scattered."""

    @property
    def dtype(self) -> DType:
        return self.to

    @property
    def shape(self) -> tuple[Dim, ...]:
        return self.codes.shape

    def read(self, box: Box) -> Array:
        def part(weight: Weight, box: Box) -> Array:
            spans = zip(box, weight.shape, strict=True)
            return weight.read(tuple((0, 1) if size == 1 else span for span, size in spans))

        blocks = np.arange(*box[self.axis]) // (self.block or self.static_shape[self.axis])
        blocks = blocks.reshape([-1 if axis == self.axis else 1 for axis in range(len(box))])
        blocks = blocks if self.groups is None else part(self.groups, box)
        every_block = with_range(box, self.axis, 0, self.scales.static_shape[self.axis])

        def spread(weight: Weight) -> Array:
            values = part(weight, every_block).astype(np.float32)
            return np.take_along_axis(values, blocks, self.axis)

        codes, scales = self.codes.read(box).astype(np.float32), spread(self.scales)
        codes = codes if self.zeros is None else codes - spread(self.zeros)
        scales = scales if self.upper is None else scales * part(self.upper, box)
        return (codes * scales).astype(self.to.numpy)

    def with_parts(self, change: Callable[[Weight], Weight], **others: Any) -> Dequantized:
        parts = {name: getattr(self, name) for name in ("codes", *_PARAMETERS)}
        return replace(self, **{n: change(w) for n, w in parts.items() if w is not None}, **others)


def is_quantized(weight: Weight) -> bool:
    """Whether the weight is a `Dequantized`, or a view of some."""
    if isinstance(weight, views.Concat):
        return any(map(is_quantized, weight.sources))
    if isinstance(weight, views.View):
        return is_quantized(weight.source)
    return isinstance(weight, Dequantized)


def merged(weight: Weight) -> Dequantized | None:
    """The weight with its views applied to codes and scales, if those keep the blocks intact."""
    if isinstance(weight, views.Concat):
        parts = [part for part in map(merged, weight.sources) if part is not None]
        return _joined(parts, weight.axis) if len(parts) == len(weight.sources) else None
    if not isinstance(weight, views.View):
        return weight if isinstance(weight, Dequantized) else None
    if (source := merged(weight.source)) is None:
        return None
    if isinstance(weight, views.Cast):
        return replace(source, to=weight.to)
    if isinstance(weight, views.Transpose):
        perm = weight.perm
        return source.with_parts(lambda w: views.transposed(w, perm), axis=perm.index(source.axis))
    if isinstance(weight, views.Take) and weight.axis != source.axis:
        axis, ranges = weight.axis, weight.ranges
        return source.with_parts(lambda w: w if w.shape[axis] == 1 else views.Take(w, axis, ranges))
    return _reshaped(source, weight.static_shape) if isinstance(weight, views.Reshape) else None


def broadcast(weight: Weight, shape: Sequence[int], axes: Sequence[int]) -> Weight:
    """A part, with its dims of size 1 among `axes` as long as in `shape`."""
    for axis in axes:
        if weight.shape[axis] != shape[axis]:
            weight = views.Repeat(weight, axis, shape[axis], shape[axis])
    return weight


def _reshaped(source: Dequantized, shape: tuple[int, ...]) -> Dequantized | None:
    old, axis = source.static_shape, source.axis
    position = (math.prod(old[:axis]), old[axis])
    places = [i for i, size in enumerate(shape) if (math.prod(shape[:i]), size) == position]
    if not places:
        return None
    new = places[-1]

    def change(part: Weight) -> Weight:
        dims: list[tuple[int, ...]] = []
        for axes, sizes in (
            (range(axis), shape[:new]),
            (range(axis + 1, len(old)), shape[new + 1 :]),
        ):
            if is_varied := any(part.shape[each] != 1 for each in axes):
                part = broadcast(part, old, axes)
            dims.append(sizes if is_varied else (1,) * len(sizes))
        return views.reshaped(part, (*dims[0], part.shape[axis], *dims[1]))

    return source.with_parts(change, axis=new)


def _as_scattered(source: Dequantized) -> Dequantized:
    """GPTQ leaves an expert that saw no data in order, among others whose blocks are scattered."""
    if source.groups is not None or source.block is None:
        return source
    shape = [size if axis == source.axis else 1 for axis, size in enumerate(source.static_shape)]
    numbers = np.arange(shape[source.axis]) // source.block
    return replace(source, groups=Dense.of(numbers.reshape(shape), DType.I32))


def _joined(sources: Sequence[Dequantized], axis: int) -> Dequantized | None:
    def form(source: Dequantized) -> object:
        parts: list[Weight | None] = [getattr(source, name) for name in ("codes", *_PARAMETERS)]
        return source.axis, source.block, *(part and part.dtype for part in parts)

    if any(source.groups is not None for source in sources):
        sources = [_as_scattered(source) for source in sources]
    first = sources[0]
    if axis == first.axis or len(set(map(form, sources))) > 1:
        return None
    changes = {"codes": views.Concat(tuple(source.codes for source in sources), axis)}
    for name in _PARAMETERS:
        parts: list[Weight] = [getattr(source, name) for source in sources]
        if getattr(first, name) is None:
            continue
        is_broadcast = all(part.shape[axis] == 1 for part in parts) and first.shape[axis] != 1
        if is_broadcast and all(np.array_equal(parts[0].array(), w.array()) for w in parts[1:]):
            continue
        if is_broadcast and name == "groups":  # They would be larger than the codes.
            return None
        shape = [max(sizes) for sizes in zip(*(part.static_shape for part in parts), strict=True)]
        for index, source in enumerate(sources):
            shape[axis] = source.static_shape[axis]
            parts[index] = broadcast(parts[index], shape, range(len(shape)))
        changes[name] = views.Concat(tuple(parts), axis)
    return replace(first, **changes)
