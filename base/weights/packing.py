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
class GroupRows(View):
    """The rows in the order of their numbers in `groups`. Rows of one group keep their order."""

    kind = "group_rows"
    groups: Weight

    def __post_init__(self) -> None:
        if not self.source.shape or self.groups.shape != self.source.shape[:1]:
            raise MeshwrightError("group_rows: needs one group number for each row")

    def read(self, box: Box) -> Array:
        order = np.argsort(self.groups.array(), kind="stable")
        return self.source.read(((0, len(order)), *box[1:]))[order[slice(*box[0])]]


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
