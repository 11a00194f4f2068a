"""The element types that values are quantized to, and the named formats made of them."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import Final

from .dtypes import DType, limits

_INTS: Final = (DType.I2, DType.U2, DType.I4, DType.U4, DType.I8, DType.U8, DType.I16, DType.U16)
_FLOATS: Final = (DType.F4E2M1, DType.F8E4M3FN, DType.F8E4M3FNUZ, DType.F8E5M2, DType.F8E5M2FNUZ)
LIMITS: Final = {dtype: limits(dtype) for dtype in (*_INTS, *_FLOATS)}
"""The lowest and highest finite value of each quantized type."""

COMPUTE_TYPES: Final = (DType.F32, DType.F16, DType.BF16)

UNSIGNED: Final = {DType.I2: DType.U2, DType.I4: DType.U4, DType.I8: DType.U8}
SIGNED: Final = {unsigned: signed for signed, unsigned in UNSIGNED.items()}


class Scheme(Enum):
    """How the scale of a group of elements is chosen. `quant_reference` has the formulas."""

    SYMMETRIC = auto()
    """The largest magnitude becomes the highest value."""
    RANGE = auto()
    """The minimum and maximum become the lowest and highest value, with a zero point."""
    POWER_OF_TWO = auto()
    """As symmetric, rounded up to a power of two (MX)."""
    TWO_LEVELS = auto()
    """As symmetric, in units of one more scale for the whole tensor (NVFP4)."""

    @classmethod
    def of(cls, scale_type: DType | None, symmetric: bool = True) -> Scheme:
        narrow = {DType.F8E8M0: cls.POWER_OF_TWO, DType.F8E4M3FN: cls.TWO_LEVELS}
        return narrow.get(scale_type or DType.F32, cls.SYMMETRIC if symmetric else cls.RANGE)


@dataclass(frozen=True)
class Format:
    """`scale_type` is None where scales have the data's own float type."""

    element: DType
    block: int | None = None
    scale_type: DType | None = None
    symmetric: bool = True

    @property
    def scheme(self) -> Scheme:
        return Scheme.of(self.scale_type, self.symmetric)


FORMATS: Final = {
    "int8": Format(DType.I8),
    "int4": Format(DType.I4, 32),
    "fp8": Format(DType.F8E4M3FN),
    "mxfp8": Format(DType.F8E4M3FN, 32, DType.F8E8M0),
    "mxfp4": Format(DType.F4E2M1, 32, DType.F8E8M0),
    "nvfp4": Format(DType.F4E2M1, 16, DType.F8E4M3FN),
}
