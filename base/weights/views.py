"""Lazy views of weights."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..dims import Dim, is_nonnegative, product
from ..dtypes import Array, DType
from ..errors import MeshwrightError
from . import Box, Leaf, Weight, box_shape, flat_range, static, with_range


@dataclass(frozen=True)
class View(Weight):
    """A weight computed from one other."""

    source: Weight

    @property
    def dtype(self) -> DType:
        return self.source.dtype

    @property
    def shape(self) -> tuple[Dim, ...]:
        return self.source.shape


@dataclass(frozen=True)
class Converted(View):
    """A view whose elements have the type `to`."""

    to: DType

    @property
    def dtype(self) -> DType:
        return self.to


def _join(pieces: list[tuple[Weight, int, int]], axis: int, box: Box, dtype: DType) -> Array:
    """Read `box` from the ranges `(weight, start, stop)` laid end to end along `axis`."""
    (low, high), position = box[axis], 0
    arrays: list[Array] = []
    for weight, start, stop in pieces:
        first, last = max(low - position, 0), min(high - position, stop - start)
        if first < last:
            arrays.append(weight.read(with_range(box, axis, start + first, start + last)))
        position += stop - start
    if len(arrays) == 1:
        return arrays[0]
    return np.concatenate(arrays, axis) if arrays else np.empty(box_shape(box), dtype.numpy)


@dataclass(frozen=True)
class Take(View):
    """Half-open ranges along one axis, concatenated. Their ends may depend on the rank."""

    kind = "take"
    axis: int
    ranges: tuple[tuple[Dim, Dim], ...]

    def __post_init__(self) -> None:
        shape = self.source.shape
        if not 0 <= self.axis < len(shape):
            raise MeshwrightError(f"take: no axis {self.axis} in {list(shape)}")
        for start, stop in self.ranges:
            if not all(map(is_nonnegative, (start, stop - start, shape[self.axis] - stop))):
                raise MeshwrightError(f"take: [{start}, {stop}] is outside {list(shape)}")

    @cached_property
    def shape(self) -> tuple[Dim, ...]:  # pyright: ignore[reportIncompatibleMethodOverride]
        shape = list(self.source.shape)
        shape[self.axis] = sum(stop - start for start, stop in self.ranges)
        return tuple(shape)

    def read(self, box: Box) -> Array:
        pieces = [(self.source, start, stop) for start, stop in map(static, self.ranges)]
        return _join(pieces, self.axis, box, self.dtype)


@dataclass(frozen=True)
class Concat(Weight):
    """Weights joined along one axis."""

    kind = "concat"
    sources: tuple[Weight, ...]
    axis: int

    def __post_init__(self) -> None:
        axis = self.axis
        kinds = {(w.dtype, w.shape[:axis], w.shape[axis + 1 :]) for w in self.sources}
        if len(kinds) != 1 or not all(0 <= axis < len(w.shape) for w in self.sources):
            raise MeshwrightError(f"concat: the weights must agree except on axis {axis}")

    @cached_property
    def _hash(self) -> int:
        """Each of some hundred experts is a view of one stack, and every view is hashed."""
        return hash((self.sources, self.axis))

    def __hash__(self) -> int:
        return self._hash

    @property
    def dtype(self) -> DType:
        return self.sources[0].dtype

    @cached_property
    def shape(self) -> tuple[Dim, ...]:  # pyright: ignore[reportIncompatibleMethodOverride]
        shape = list(self.sources[0].shape)
        shape[self.axis] = sum(source.shape[self.axis] for source in self.sources)
        return tuple(shape)

    def read(self, box: Box) -> Array:
        pieces = [(source, 0, source.static_shape[self.axis]) for source in self.sources]
        return _join(pieces, self.axis, box, self.dtype)


@dataclass(frozen=True)
class Transpose(View):
    kind = "transpose"
    perm: tuple[int, ...]

    def __post_init__(self) -> None:
        if sorted(self.perm) != list(range(len(self.source.shape))):
            raise MeshwrightError(f"transpose: {list(self.perm)} is not an order of the axes")

    @property
    def shape(self) -> tuple[Dim, ...]:
        shape = self.source.shape
        return tuple(shape[axis] for axis in self.perm)

    def read(self, box: Box) -> Array:
        inverse = tuple(box[self.perm.index(axis)] for axis in range(len(box)))
        return self.source.read(inverse).transpose(self.perm)


@dataclass(frozen=True)
class Reshape(View):
    kind = "reshape"
    dims: tuple[Dim, ...]

    def __post_init__(self) -> None:
        if product(self.dims) != product(self.source.shape):
            raise MeshwrightError(f"reshape: {list(self.source.shape)} is not {list(self.dims)}")

    @property
    def shape(self) -> tuple[Dim, ...]:
        return self.dims

    def read(self, box: Box) -> Array:
        if 0 in box_shape(box):
            return np.empty(box_shape(box), self.dtype.numpy)
        # Axes are regrouped in runs of equal size. In each run, read the smallest box of the
        # source that covers the request, then pick from it.
        covers: list[tuple[int, int]] = []
        picks: list[Array] = []
        sizes: list[int] = []
        for old, new, wanted in _runs(self.source.static_shape, self.static_shape, box):
            flat = np.zeros(1, np.int64)
            for size, (start, stop) in zip(new, wanted, strict=True):
                flat = (flat[:, None] * size + np.arange(start, stop)).reshape(-1)
            index = np.unravel_index(flat, old) if old else ()
            cover = tuple((int(i.min()), int(i.max()) + 1) for i in index)
            moved = tuple(i - start for i, (start, _) in zip(index, cover, strict=True))
            picks.append(np.ravel_multi_index(moved, box_shape(cover)) if old else flat)
            covers += cover
            sizes.append(math.prod(box_shape(cover)))
        data = self.source.read(tuple(covers)).reshape(sizes)
        for axis, pick in enumerate(picks):
            if len(pick) != data.shape[axis]:
                data = data.take(pick, axis)
        return data.reshape(box_shape(box))


def _runs(
    old: tuple[int, ...], new: tuple[int, ...], box: Box
) -> list[tuple[tuple[int, ...], tuple[int, ...], Box]]:
    """The shortest runs of old and new axes of equal size, with each run's part of `box`."""
    runs: list[tuple[tuple[int, ...], tuple[int, ...], Box]] = []
    while old or new:
        i, j = min(len(old), 1), min(len(new), 1)
        while (a := math.prod(old[:i])) != (b := math.prod(new[:j])):
            i, j = (i + 1, j) if a < b else (i, j + 1)
        runs.append((old[:i], new[:j], box[:j]))
        old, new, box = old[i:], new[j:], box[j:]
    return runs


@dataclass(frozen=True)
class Cast(Converted):
    """Elements converted as numpy converts them."""

    kind = "cast"

    def read(self, box: Box) -> Array:
        return self.source.read(box).astype(self.to.numpy)


@dataclass(frozen=True)
class Reciprocal(View):
    kind = "reciprocal"

    def __post_init__(self) -> None:
        if self.dtype is not DType.F32:
            raise MeshwrightError(f"reciprocal: needs f32, not {self.dtype}")

    def read(self, box: Box) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(np.reciprocal(self.source.read(box)))


@dataclass(frozen=True)
class Repeat(View):
    """Each element `times` in a row along `axis`, up to a total of `length`."""

    kind = "repeat"
    axis: int
    times: int
    length: Dim

    def __post_init__(self) -> None:
        shape = self.source.shape
        is_valid = 0 <= self.axis < len(shape) and self.times > 0 and is_nonnegative(self.length)
        if not is_valid or not is_nonnegative(shape[self.axis] * self.times - self.length):
            raise MeshwrightError(f"repeat: {list(shape)} does not fill a length of {self.length}")

    @property
    def shape(self) -> tuple[Dim, ...]:
        shape = self.source.shape
        return (*shape[: self.axis], self.length, *shape[self.axis + 1 :])

    def read(self, box: Box) -> Array:
        (start, stop), times = box[self.axis], self.times
        values = self.source.read(with_range(box, self.axis, start // times, -(-stop // times)))
        return values.take(np.arange(start, stop) // times - start // times, self.axis)


@dataclass(frozen=True)
class Fill(Leaf):
    """One value everywhere."""

    kind = "fill"
    value: int | float

    def read(self, box: Box) -> Array:
        return np.full(box_shape(box), self.value, self.element.numpy)


@dataclass(frozen=True)
class Strided(View):
    """Elements of a flat weight, `strides` apart along each axis, as torch stores a view."""

    kind = "strided"
    dims: tuple[int, ...]
    strides: tuple[int, ...]

    def __post_init__(self) -> None:
        steps = list(zip(self.dims, self.strides, strict=False))
        fits = len(self.dims) == len(self.strides) and min(self.strides, default=0) >= 0
        last = sum((size - 1) * stride for size, stride in steps)
        if not fits or len(self.source.shape) != 1 or last >= self.source.static_shape[0]:
            raise MeshwrightError(f"strided: {steps} does not fit {list(self.source.shape)}")

    @property
    def shape(self) -> tuple[Dim, ...]:
        return self.dims

    def read(self, box: Box) -> Array:
        if 0 in box_shape(box):
            return np.empty(box_shape(box), self.dtype.numpy)
        flat = np.ascontiguousarray(self.source.read((flat_range(box, self.strides),)))
        steps = [stride * flat.itemsize for stride in self.strides]
        return np.ndarray(box_shape(box), flat.dtype, flat.view(np.uint8), strides=steps)


def reshaped(weight: Weight, shape: tuple[Dim, ...]) -> Weight:
    """`Reshape`, merged with an earlier one, and left out if it changes nothing."""
    source = weight.source if isinstance(weight, Reshape) else weight
    return source if source.shape == shape else Reshape(source, shape)


def transposed(weight: Weight, perm: tuple[int, ...]) -> Weight:
    """`Transpose`, merged with an earlier one, and left out if it changes nothing."""
    if isinstance(weight, Transpose):
        weight, perm = weight.source, tuple(weight.perm[axis] for axis in perm)
    return weight if list(perm) == sorted(perm) else Transpose(weight, perm)
