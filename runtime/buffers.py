"""Device memory: buffers that are used again from load to load, and a heap that stays small."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Final, TypeAlias

import numpy as np

from ..base.dtypes import Array

_Block: TypeAlias = mmap.mmap | bytearray
_OWN_MAPPING: Final = 64 << 10
"""From this size a block is mapped by itself, so that freeing it returns it to the system."""
_SLACK: Final = 40 << 20
_CONTAINER_LIMIT: Final = Path("/sys/fs/cgroup/memory.max")
_STATISTICS: Final = Path("/proc/self/statm")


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


def usable_memory() -> int:
    """The machine's bytes, or fewer if a container has a limit."""
    memory = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    with contextlib.suppress(OSError, ValueError):  # Without a limit, the file says "max".
        return min(memory, int(_CONTAINER_LIMIT.read_bytes()))
    return memory


def resident_memory() -> int:
    return int(_STATISTICS.read_bytes().split()[1]) * mmap.PAGESIZE


class HeapTrimmer:
    """Keeps glibc's heap from holding on to the activations that onnxruntime has freed.

    Aligned allocations of many sizes fragment it: a streamed run would otherwise stay resident with
    ten times its activations. Trimming costs page faults, so it waits until there is much to gain.
    On other systems it does nothing.
    """

    def __init__(self) -> None:
        libc = ctypes.CDLL(None) if _STATISTICS.exists() else None
        self._malloc_trim: Any = getattr(libc, "malloc_trim", None)
        self._others: int | None = None
        """What was resident after the last trim, beyond the bytes known to be in use."""

    def trim_if_grown(self, in_use: int) -> None:
        if self._malloc_trim is None:
            return
        if self._others is None or resident_memory() - in_use > self._others + _SLACK:
            self._malloc_trim(0)
            self._others = resident_memory() - in_use
