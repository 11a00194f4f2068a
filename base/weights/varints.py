"""Weights that a model stores as protobuf varints, as `int32_data` and `int64_data` do."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Final

import numpy as np

from ..dtypes import Array, DType, unpack
from . import Box, Stored, box_shape, flat_range, halves, row_strides

_BLOCK_BYTES: Final = 1 << 16
_SPAN_ELEMENTS: Final = 1 << 18
_LONGEST_VARINT: Final = 10


def elements_per_entry(dtype: DType) -> int:
    """Types of 2 and 4 bits are packed into bytes first, and each byte is one entry."""
    return 8 // dtype.bits if dtype.bits in (2, 4) else 1


def from_entries(entries: Array, dtype: DType) -> Array:
    """The flat elements that integer entries stand for; floats are stored as their bits."""
    stored = entries.astype(f"u{dtype.numpy.itemsize}")
    each = elements_per_entry(dtype)
    return unpack(stored, dtype, stored.size * each) if each > 1 else stored.view(dtype.numpy)


@dataclass(frozen=True)
class Varints(Stored):
    """Row-major elements in `length` bytes of varints at an offset in a file."""

    kind = "varints"
    length: int

    @property
    def end(self) -> int:
        return self.offset + self.length

    def read(self, box: Box) -> Array:
        shape = box_shape(box)
        if 0 in shape:
            return np.empty(shape, self.element.numpy)
        strides = row_strides(self.dims)
        first, end = flat_range(box, strides)
        if end - first > _SPAN_ELEMENTS:
            axis, low, high = halves(box)
            return np.concatenate([self.read(low), self.read(high)], axis)
        each = elements_per_entry(self.element)
        flat = from_entries(self._entries(first // each, -(-end // each)), self.element)
        index = sum(np.ix_(*(np.arange(n) * s for n, s in zip(shape, strides, strict=True))))
        return np.asarray(flat[first % each :][index])

    def _bytes(self, start: int, stop: int) -> Array:
        stop = min(stop, self.length)
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset + start)
                data = file.read(stop - start)
        except OSError as error:
            raise self.error(f"cannot read weights: {error.strerror}") from None
        if len(data) != stop - start:
            raise self.error(f"the file ends inside the weight at byte {self.offset}")
        return np.frombuffer(data, np.uint8)

    @cached_property
    def _ended(self) -> Array:
        """How many entries end before each block of bytes, which allows random access."""
        starts = range(0, self.length, _BLOCK_BYTES)
        counts = [int(np.count_nonzero(self._bytes(i, i + _BLOCK_BYTES) < 128)) for i in starts]
        if sum(counts) != -(-math.prod(self.dims) // elements_per_entry(self.element)):
            message = f"the data at byte {self.offset} does not fill {self.element}"
            raise self.error(f"{message}{list(self.dims)}")
        return np.cumsum([0, *counts])

    def _entries(self, first: int, end: int) -> Array:
        # Start in the block where the entry before `first` ends, so that `first` is whole.
        low = max(int(np.searchsorted(self._ended, first)) - 1, 0)
        high = int(np.searchsorted(self._ended, end))
        data = self._bytes(low * _BLOCK_BYTES, high * _BLOCK_BYTES)
        bounds = np.concatenate([[0], np.flatnonzero(data < 128) + 1])
        bounds = bounds[first - self._ended[low] : end - self._ended[low] + 1]
        starts, lengths = bounds[:-1], np.diff(bounds)
        if lengths.max() > _LONGEST_VARINT:
            raise self.error(f"the weight at byte {self.offset} is corrupt")
        entries = np.zeros(starts.size, np.uint64)
        for byte in range(int(lengths.max())):
            longer = lengths > byte
            digits = (data[starts[longer] + byte] & 127).astype(np.uint64)
            entries[longer] |= digits << np.uint64(7 * byte)
        return entries
