"""Constant tensors as lazy references, and the reading of them in bounded pieces.

A `Weight` is a tree: its leaves name bytes in a file or in memory, and the nodes above them are
views (see `views`). Nothing is read until `read` asks for a box of elements.
"""

from __future__ import annotations

import itertools
import math
import mmap
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Final, TypeAlias, cast

import numpy as np
import numpy.typing as npt

from ..dims import Dim, estimate, product
from ..dtypes import Array, DType, pack, unpack
from ..errors import MeshwrightError, Place

Box: TypeAlias = tuple[tuple[int, int], ...]
"""A half-open range for each axis."""

CHUNK_BYTES: Final = 4 << 20
_WINDOW_BYTES: Final = 16 << 20  # Mapped pages count as resident, so maps are kept short.


@dataclass(frozen=True)
class Weight(ABC):
    """A constant tensor. A subclass with a `kind` is written `kind(field, ...)` in the text."""

    kind: ClassVar[str]

    @property
    @abstractmethod
    def dtype(self) -> DType: ...

    @property
    @abstractmethod
    def shape(self) -> tuple[Dim, ...]:
        """Static, except that a dim may depend on the rank."""

    @abstractmethod
    def read(self, box: Box) -> Array:
        """The elements in `box`, using memory in proportion to the box. Do not write to them."""

    @property
    def arguments(self) -> tuple[Any, ...]:
        """The values of its fields, in order."""
        return tuple([getattr(self, name) for name in self.__match_args__])

    def leaves(self) -> Iterator[Leaf]:
        """The stored weights that this one is made of."""
        for argument in self.arguments:
            items = cast("tuple[Any, ...]", argument) if type(argument) is tuple else [argument]
            for item in items:
                if isinstance(item, Weight):
                    yield from item.leaves()

    @property
    def static_shape(self) -> tuple[int, ...]:
        return static(self.shape)

    @cached_property
    def nbytes(self) -> int:
        """The stored size; on the rank that holds most, if ranks differ."""
        return (estimate(product(self.shape)) * self.dtype.bits + 7) // 8

    def array(self) -> Array:
        """All elements at once: for small constants only."""
        return self.read(tuple((0, n) for n in self.static_shape))

    def chunks(self, limit: int = CHUNK_BYTES) -> Iterator[Array]:
        """The bytes that ONNX stores, in order, in pieces of about `limit`."""
        spare = np.empty(0, self.dtype.numpy)
        for box in boxes(self.static_shape, max(limit // self.dtype.numpy.itemsize, 1)):
            data = self.read(box)
            if self.dtype.bits < 8:  # A piece must end on a whole byte.
                data = np.concatenate([spare, data.reshape(-1)])
                data, spare = np.split(data, [data.size - data.size % 8])
            yield pack(data)
        if spare.size:
            yield pack(spare)


def static(dims: tuple[Dim, ...]) -> tuple[int, ...]:
    sizes = tuple(dim for dim in dims if isinstance(dim, int))
    if len(sizes) != len(dims):
        raise MeshwrightError("a weight that differs between ranks was read without a rank")
    return sizes


def boxes(shape: tuple[int, ...], limit: int) -> Iterator[Box]:
    """Boxes of at most `limit` elements that cover `shape` in row-major order."""
    if 0 in shape:
        return
    if math.prod(shape) <= limit:
        yield tuple((0, n) for n in shape)
        return
    axis = next(i for i in range(len(shape)) if math.prod(shape[i + 1 :]) <= limit)
    step, tail = limit // math.prod(shape[axis + 1 :]), [(0, n) for n in shape[axis + 1 :]]
    for index in itertools.product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], step):
            yield (*((i, i + 1) for i in index), (start, min(start + step, shape[axis])), *tail)


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def box_index(box: Box) -> tuple[Any, ...]:
    return (*(slice(start, stop) for start, stop in box), ...)


def with_range(box: Box, axis: int, start: int, stop: int) -> Box:
    return (*box[:axis], (start, stop), *box[axis + 1 :])


def halves(box: Box) -> tuple[int, Box, Box]:
    """The first axis that is longer than 1, and the two boxes that a cut across it gives."""
    axis = next(i for i, n in enumerate(box_shape(box)) if n > 1)
    (start, stop), middle = box[axis], sum(box[axis]) // 2
    return axis, with_range(box, axis, start, middle), with_range(box, axis, middle, stop)


def row_strides(shape: tuple[int, ...]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def flat_range(box: Box, strides: Sequence[int]) -> tuple[int, int]:
    """The half-open range of flat positions that covers a box which is not empty."""
    first = sum(start * stride for (start, _), stride in zip(box, strides, strict=True))
    return first, sum((stop - 1) * step for (_, stop), step in zip(box, strides, strict=True)) + 1


@dataclass(frozen=True)
class Leaf(Weight):
    """A weight that states its own element type and shape."""

    element: DType
    dims: tuple[int, ...]

    def __post_init__(self) -> None:
        if self.element is DType.UNKNOWN or any(n < 0 for n in self.dims):
            raise MeshwrightError("a constant needs an element type and a static shape")

    def leaves(self) -> Iterator[Leaf]:
        yield self

    @property
    def dtype(self) -> DType:
        return self.element

    @property
    def shape(self) -> tuple[Dim, ...]:
        return self.dims


@dataclass(frozen=True)
class Dense(Leaf):
    """Elements held in memory: packed bytes, or for strings a tuple of them."""

    kind = "dense"
    data: bytes | tuple[str, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        strings = self.element is DType.STRING
        if len(self.data) != (math.prod(self.dims) if strings else self.nbytes):
            raise MeshwrightError(f"the data does not fill {self.element}{list(self.dims)}")

    @staticmethod
    def of(values: npt.ArrayLike, dtype: DType | None = None) -> Dense:
        array = np.asarray(values, None if dtype is None else dtype.numpy)
        if array.dtype.kind in "OSU":
            items: list[str | bytes] = array.reshape(-1).tolist()
            words = (w if isinstance(w, str) else w.decode(errors="surrogateescape") for w in items)
            return Dense(DType.STRING, array.shape, tuple(words))
        return Dense(DType.of(array.dtype), array.shape, pack(array).tobytes())

    def read(self, box: Box) -> Array:
        if isinstance(self.data, tuple):
            flat = np.array(self.data, object)
        else:
            flat = unpack(np.frombuffer(self.data, np.uint8), self.element, math.prod(self.dims))
        return flat.reshape(self.dims)[box_index(box)]


@dataclass(frozen=True)
class Random(Leaf):
    """Repeatable noise, so that hand-written IR can be run: floats have variance 1 / dims[0]."""

    kind = "random"
    seed: int

    def read(self, box: Box) -> Array:
        index = np.full((1,) * len(box), self.seed % (1 << 20), np.uint64)
        for axis, ((start, stop), size) in enumerate(zip(box, self.dims, strict=True)):
            column = np.arange(start, stop, dtype=np.uint64)
            index = index * np.uint64(size) + column.reshape(-1, *[1] * (len(box) - axis - 1))
        mixed = index.reshape(-1) + np.uint64(1)
        for _ in range(3):
            mixed = mixed * np.uint64(0x9E3779B97F4A7C15)
            mixed ^= mixed >> np.uint64(31)
        unit = (mixed >> np.uint64(40)).astype(np.float32).reshape(box_shape(box)) / (1 << 24)
        if self.element.is_float:
            width = math.sqrt(12 / max(self.dims[0], 1)) if self.dims else 1
            return np.asarray((unit - 0.5) * width).astype(self.element.numpy)
        span = 2 if self.element is DType.BOOL else 1 << min(self.element.bits, 8)
        low = -span // 2 if self.element.name.startswith("I") else 0
        return np.asarray(np.floor(unit * span) + low).astype(np.int32).astype(self.element.numpy)


@dataclass(frozen=True)
class Stored(Leaf):
    """Elements at an offset in a file."""

    path: Path
    offset: int

    @property
    def end(self) -> int:
        return self.offset + self.nbytes

    def check_size(self, size: int) -> None:
        if self.offset < 0 or self.end > size:
            message = f"a weight needs bytes {self.offset} to {self.end}, but the file has {size}"
            raise self.error(message)

    def error(self, message: str) -> MeshwrightError:
        return MeshwrightError(message, Place(str(self.path)))


@dataclass(frozen=True)
class File(Stored):
    """Row-major, packed, little-endian elements at an offset in a file."""

    kind = "file"

    def read(self, box: Box) -> Array:
        result = np.empty(box_shape(box), self.element.numpy)
        if result.size:
            try:
                with self.path.open("rb") as file:
                    self.check_size(os.fstat(file.fileno()).st_size)
                    self._fill(file.fileno(), box, result)
            except OSError as error:
                raise self.error(f"cannot read weights: {error.strerror}") from None
        return result

    def _fill(self, descriptor: int, box: Box, out: Array) -> None:
        bits, strides = self.element.bits, row_strides(self.dims)
        first, end = flat_range(box, strides)
        if (end - first) * max(bits, 8) > 8 * _WINDOW_BYTES // (1 if bits >= 8 else 4):
            axis, *parts = halves(box)
            for half, part in zip(parts, np.split(out, [out.shape[axis] // 2], axis), strict=True):
                self._fill(descriptor, half, part)
            return
        skipped = first % 8 if bits < 8 else 0
        low, high = self.offset + (first - skipped) * bits // 8, self.offset + (end * bits + 7) // 8
        if bits >= 8 and out.flags.c_contiguous and end - first == out.size:
            # A read is short only if the file has shrunk since its size was checked.
            count = os.preadv(descriptor, [out.reshape(-1).view(np.uint8).data], low)
            if count < out.nbytes:
                self.check_size(low + count)
            return
        base = low - low % mmap.ALLOCATIONGRANULARITY
        window = mmap.mmap(descriptor, high - base, offset=base, access=mmap.ACCESS_READ)
        data = np.frombuffer(window, np.uint8)[low - base :]
        flat = unpack(data, self.element, end - first + skipped)[skipped:]
        raw = np.dtype(f"V{flat.itemsize}")  # Copies bits, whatever the type.
        steps = [stride * flat.itemsize for stride in strides]
        out.view(raw)[...] = np.ndarray(out.shape, raw, flat.view(np.uint8), strides=steps)
