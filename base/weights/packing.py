"""Lazy views that change how a weight's elements are stored, but not what they stand for."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..dims import Dim, ceil_div, is_nonnegative
from ..dtypes import Array, DType, pack, unpack
from ..errors import MeshwrightError
from ..quant_formats import SIGNED, UNSIGNED
from . import Box, Weight, box_shape
from .views import Converted, View


def _bits(array: Array, dtype: DType) -> Array:
    return np.asarray(array.view(np.uint8) & np.uint8((1 << dtype.bits) - 1))


@dataclass(frozen=True)
class Reinterpret(Converted):
    """The same bits as another type, of at most 8 bits."""

    kind = "reinterpret"

    def __post_init__(self) -> None:
        if not self.source.dtype.bits == self.to.bits <= 8:
            raise MeshwrightError(f"reinterpret: cannot read {self.source.dtype} as {self.to}")

    def read(self, box: Box) -> Array:
        return _bits(self.source.read(box), self.to).view(self.to.numpy)


@dataclass(frozen=True)
class Copy(View):
    """The same elements, stored apart from the source and from copies with other numbers."""

    kind = "copy"
    number: int

    def read(self, box: Box) -> Array:
        return self.source.read(box)


@dataclass(frozen=True)
class Recentre(View):
    """Unsigned integers moved down by half their range, or signed ones moved up."""

    kind = "recentre"

    def __post_init__(self) -> None:
        if self.source.dtype not in (*SIGNED, *UNSIGNED):
            raise MeshwrightError(f"recentre: {self.source.dtype} is not a narrow integer type")

    @property
    def dtype(self) -> DType:
        return (SIGNED | UNSIGNED)[self.source.dtype]

    def read(self, box: Box) -> Array:
        top_bit = np.uint8(1 << self.dtype.bits - 1)
        return np.asarray(_bits(self.source.read(box), self.dtype) ^ top_bit).view(self.dtype.numpy)


def recentre(weight: Weight) -> Weight:
    return weight.source if isinstance(weight, Recentre) else Recentre(weight)


@dataclass(frozen=True)
class UnpackRows(Converted):
    """The first `length` elements of each row of bytes, low bits first."""

    kind = "unpack_rows"
    length: Dim

    def __post_init__(self) -> None:
        source = self.source
        packed = source.dtype is DType.U8 and source.shape and self.to in SIGNED
        if not packed or not is_nonnegative(source.shape[-1] * (8 // self.to.bits) - self.length):
            raise MeshwrightError(f"unpack_rows: the rows do not hold {self.length} x {self.to}")

    @property
    def shape(self) -> tuple[Dim, ...]:
        return (*self.source.shape[:-1], self.length)

    def read(self, box: Box) -> Array:
        (start, stop), per_byte = box[-1], 8 // self.to.bits
        data = self.source.read((*box[:-1], (start // per_byte, -(-stop // per_byte))))
        rows = unpack(data.reshape(-1), self.to, data.size * per_byte)
        rows = rows.reshape(*data.shape[:-1], data.shape[-1] * per_byte)
        return rows[..., start % per_byte :][..., : stop - start]


@dataclass(frozen=True)
class UnpackFields(UnpackRows):
    """As `UnpackRows`, for elements of only `bits` bits, which may span two bytes."""

    kind = "unpack_fields"
    bits: int

    def __post_init__(self) -> None:
        source = self.source
        packed = source.dtype is DType.U8 and source.shape and self.to in SIGNED
        fits = packed and is_nonnegative(source.shape[-1] * 8 - self.length * self.bits)
        if not fits or not 0 < self.bits <= self.to.bits:
            message = f"the rows do not hold {self.length} x {self.bits} bits as {self.to}"
            raise MeshwrightError(f"unpack_fields: {message}")

    def read(self, box: Box) -> Array:
        first, end = (position * self.bits for position in box[-1])
        data = self.source.read((*box[:-1], (first // 8, -(-end // 8))))
        stream = np.unpackbits(data, axis=-1, bitorder="little")[..., first % 8 :]
        fields = stream[..., : end - first].reshape(*box_shape(box), self.bits)
        return np.packbits(fields, axis=-1, bitorder="little")[..., 0].view(self.to.numpy)


@dataclass(frozen=True)
class Bytes(View):
    """Each row as its little-endian bytes."""

    kind = "bytes"

    def __post_init__(self) -> None:
        if not self.source.shape or not self.source.dtype.is_integer or self.source.dtype.is_narrow:
            raise MeshwrightError("bytes: needs rows of integers of 8 bits or more")

    @property
    def dtype(self) -> DType:
        return DType.U8

    @property
    def shape(self) -> tuple[Dim, ...]:
        *outer, length = self.source.shape
        return (*outer, length * (self.source.dtype.bits // 8))

    def read(self, box: Box) -> Array:
        (start, stop), width = box[-1], self.source.dtype.bits // 8
        words = self.source.read((*box[:-1], (start // width, -(-stop // width))))
        return np.ascontiguousarray(words).view(np.uint8)[..., start % width :][..., : stop - start]


@dataclass(frozen=True)
class Offset(View):
    """The low `bits` bits of each integer plus `amount`."""

    kind = "offset"
    amount: int
    bits: int

    def __post_init__(self) -> None:
        is_integer = self.dtype.is_integer and 0 < self.bits <= self.dtype.bits
        if not is_integer or not 0 <= self.amount < 1 << self.bits:
            raise MeshwrightError(f"offset: cannot add {self.amount} to {self.bits} bits of that")

    def read(self, box: Box) -> Array:
        values = self.source.read(box).view(f"u{self.dtype.numpy.itemsize}")
        return np.asarray((values + self.amount) & ((1 << self.bits) - 1)).view(self.dtype.numpy)


@dataclass(frozen=True)
class GroupRows(View):
    """The rows in the order of their numbers in `groups`. Rows of one group keep their order."""

    kind = "group_rows"
    groups: Weight

    def __post_init__(self) -> None:
        if not self.source.shape or self.groups.shape != self.source.shape[:1]:
            raise MeshwrightError("group_rows: needs one group number for each row")

    def read(self, box: Box) -> Array:
        order = np.argsort(self.groups.array(), kind="stable")
        rows, picked = self.source.read(((0, len(order)), *box[1:])), order[slice(*box[0])]
        # Picking from a transposed source is faster in the order in which it lies in memory.
        return rows.T.take(picked, -1).T if rows.flags.f_contiguous else rows[picked]


@dataclass(frozen=True)
class PackRows(View):
    """Each row packed low bits first, and padded with zeros to a multiple of `unit` bytes."""

    kind = "pack_rows"
    unit: int

    def __post_init__(self) -> None:
        if self.source.dtype not in SIGNED or not self.source.shape or self.unit < 1:
            raise MeshwrightError("pack_rows: needs rows of u2, u4 or u8, and a positive unit")

    @property
    def dtype(self) -> DType:
        return DType.U8

    @property
    def shape(self) -> tuple[Dim, ...]:
        *outer, length = self.source.shape
        return (*outer, ceil_div(length, self.unit * 8 // self.source.dtype.bits) * self.unit)

    def read(self, box: Box) -> Array:
        element, length = self.source.dtype, self.source.static_shape[-1]
        per_byte = 8 // element.bits
        start, stop = (min(end * per_byte, length) for end in box[-1])
        *outer, width = box_shape(box)
        rows = np.zeros((*outer, width * per_byte), element.numpy)
        rows[..., : stop - start] = self.source.read((*box[:-1], (start, stop)))
        return pack(rows).reshape(*outer, width)
