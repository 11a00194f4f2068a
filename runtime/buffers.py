"""Device memory for loaded tensors, used again from one load to the next."""

from __future__ import annotations

import contextlib
import mmap
import weakref
from collections.abc import Sequence
from typing import Final, TypeAlias

import numpy as np

from ..dialects.dtypes import Array

_Block: TypeAlias = mmap.mmap | bytearray
_OWN_MAPPING: Final = 64 << 10
"""From this size a block is mapped by itself, so that freeing it returns it to the system."""


def _allocate(size: int) -> _Block:
    if size < _OWN_MAPPING:
        return bytearray(size)
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # Far fewer page faults, where it exists.
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


class Pool:
    """A buffer comes back when the last array that views it is gone, and never sooner."""

    def __init__(self) -> None:
        self.size = 0
        """The bytes of all buffers, lent or idle."""
        self._idle: list[_Block] = []

    def lend(self, sizes: Sequence[int], spare: int) -> list[Array]:
        """Buffers of these sizes. Of the idle ones left over, at most `spare` bytes are kept."""
        blocks = [self._take(size) for size in sizes]
        self.trim(spare)
        arrays: list[Array] = []
        for size, block in zip(sizes, blocks, strict=True):
            if block is None:
                block, self.size = _allocate(size), self.size + size
            arrays.append(np.frombuffer(block, np.uint8))
            weakref.finalize(arrays[-1], self._idle.append, block).atexit = False
        return arrays

    def trim(self, spare: int) -> None:
        """Free the buffers that have been idle longest."""
        excess = sum(map(len, self._idle)) - spare
        while excess > 0 and self._idle:
            freed = len(self._idle.pop(0))
            self.size, excess = self.size - freed, excess - freed

    def _take(self, size: int) -> _Block | None:
        index = next((i for i, block in enumerate(self._idle) if len(block) == size), None)
        return None if index is None else self._idle.pop(index)
