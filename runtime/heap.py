"""Keeps glibc's heap from holding on to the activations that onnxruntime has freed.

Aligned allocations of many sizes fragment it: a streamed run would otherwise stay resident with
ten times its activations. Trimming costs page faults, so it waits until there is much to gain.
"""

from __future__ import annotations

import ctypes
import mmap
from functools import cache
from pathlib import Path
from typing import Any, Final

_SLACK: Final = 40 << 20
_STATISTICS: Final = Path("/proc/self/statm")


@cache
def _malloc_trim() -> Any:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if _STATISTICS.exists() else None


def _resident() -> int:
    return int(_STATISTICS.read_bytes().split()[1]) * mmap.PAGESIZE


class HeapTrimmer:
    """Does nothing on other systems."""

    def __init__(self) -> None:
        self._others: int | None = None
        """What was resident after the last trim, beyond the bytes known to be in use."""

    def trim_if_grown(self, in_use: int) -> None:
        if _malloc_trim() is None:
            return
        if self._others is None or _resident() - in_use > self._others + _SLACK:
            _malloc_trim()(0)
            self._others = _resident() - in_use
