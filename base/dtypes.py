"""Element types."""

from __future__ import annotations

import re
from enum import IntEnum
from functools import cached_property
from typing import Any, Final, TypeAlias, cast

import ml_dtypes
import numpy as np
import numpy.typing as npt
from onnx import helper

Array: TypeAlias = npt.NDArray[Any]


class DType(IntEnum):
    """An element type. Its value is ONNX's number for it, and `str` gives its name in the text."""

    UNKNOWN = 0
    F32 = 1
    U8 = 2
    I8 = 3
    U16 = 4
    I16 = 5
    I32 = 6
    I64 = 7
    STRING = 8
    BOOL = 9
    F16 = 10
    F64 = 11
    U32 = 12
    U64 = 13
    C64 = 14
    C128 = 15
    BF16 = 16
    F8E4M3FN = 17
    F8E4M3FNUZ = 18
    F8E5M2 = 19
    F8E5M2FNUZ = 20
    U4 = 21
    I4 = 22
    F4E2M1 = 23
    F8E8M0 = 24
    U2 = 25
    I2 = 26
    F6E2M3 = 27
    F6E3M2 = 28

    def __str__(self) -> str:
        return self.name.lower()

    __repr__ = __str__
    __hash__ = int.__hash__

    def __format__(self, format_spec: str) -> str:
        return format(str(self), format_spec)

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        """The numpy type, which holds one element a byte where ONNX packs several."""
        return helper.tensor_dtype_to_np_dtype(self)  # pyright: ignore[reportUnknownVariableType]

    @cached_property
    def bits(self) -> int:
        stated = re.search(r"\d+", self.name)
        return int(stated[0]) if stated else 8 * self.numpy.itemsize

    @property
    def is_float(self) -> bool:
        return self.name.startswith(("F", "BF"))

    @property
    def is_integer(self) -> bool:
        return self.name[0] in "IU" and self is not DType.UNKNOWN

    @property
    def is_narrow(self) -> bool:
        """Whether it is one of the types for quantized data that few ONNX ops take."""
        return (self.is_integer and self.bits < 8) or (self.is_float and self.bits < 16)

    @staticmethod
    def of(dtype: npt.DTypeLike) -> DType:
        return DType(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


DTYPE_NAMES: Final = {str(dtype): dtype for dtype in DType}


def limits(dtype: DType) -> tuple[float, float]:
    """The lowest and highest finite values."""
    if dtype is DType.BOOL:
        return False, True
    facts = cast("Any", ml_dtypes.finfo if dtype.is_float else ml_dtypes.iinfo)(dtype.numpy)
    number = float if dtype.is_float else int
    return number(facts.min), number(facts.max)


def pack(array: Array) -> Array:
    """The bytes that ONNX stores for `array`: row-major, with narrow elements packed low first."""
    bits = DType.of(array.dtype).bits
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if bits >= 8:
        return data
    if bits == 4:
        packed = data[::2] & 15
        packed[: data.size // 2] |= data[1::2] << 4
        return packed
    planes = np.unpackbits(data[:, None], axis=1, count=bits, bitorder="little")
    return np.packbits(planes, bitorder="little")


def unpack(data: Array, dtype: DType, count: int) -> Array:
    """The first `count` elements stored in the bytes `data`, as a flat array."""
    bits = dtype.bits
    if bits >= 8:
        return data[: count * bits // 8].view(dtype.numpy)
    if bits == 4:
        return np.stack([data & 15, data >> 4], axis=1).reshape(-1)[:count].view(dtype.numpy)
    planes = np.unpackbits(data, count=count * bits, bitorder="little").reshape(count, bits)
    return np.packbits(planes, axis=1, bitorder="little").reshape(-1).view(dtype.numpy)
