"""Device memory for loaded tensors, used again from one load to the next."""

from __future__ import annotations

import contextlib
import mmap
import weakref
from collections.abc import Callable, Sequence
from typing import Final, TypeAlias

import numpy as np

from ..base.dtypes import Array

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

    def lend(self, sizes: Sequence[int], limit: int) -> list[Array]:
        """Buffers of these sizes. Idle ones that are left over stay as far as `limit` allows."""
        blocks = [self._take(size) for size in sizes]
        self.trim(limit - sum(n for n, block in zip(sizes, blocks, strict=True) if block is None))
        arrays: list[Array] = []
        for size, block in zip(sizes, blocks, strict=True):
            if block is None:
                block, self.size = _allocate(size), self.size + size
            arrays.append(np.frombuffer(block, np.uint8))
            weakref.finalize(arrays[-1], self._idle.append, block).atexit = False
        return arrays

    def claim(self, size: int) -> Callable[[Array], None]:
        """Count memory from elsewhere, until the array that is given to the result is gone."""
        self.size += size

        def release() -> None:
            self.size -= size

        def attach(array: Array) -> None:
            weakref.finalize(array, release).atexit = False

        return attach

    def trim(self, limit: int) -> None:
        """Free idle buffers, the longest idle first, until the pool has at most `limit` bytes."""
        while self.size > limit and self._idle:
            self.size -= len(self._idle.pop(0))

    def _take(self, size: int) -> _Block | None:
        index = next((i for i, block in enumerate(self._idle) if len(block) == size), None)
        return None if index is None else self._idle.pop(index)
