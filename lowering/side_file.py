"""Lays weights out in side files, and streams them there through bounded buffers."""

from __future__ import annotations

import errno
import hashlib
import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from itertools import takewhile, zip_longest
from pathlib import Path
from typing import Final, TypeAlias

import numpy as np

from ..base.dtypes import Array, DType
from ..base.marks import TRAILER_BYTES, mark_of, trailer
from ..base.weights import CHUNK_BYTES, Weight
from ..ir.query import SMALL_CONSTANT_BYTES

Progress: TypeAlias = Callable[[int, int], None]
"""Is told the bytes written so far, and their total."""

_PAGE: Final = 4096
_CACHE_LINE: Final = 64
_WORKERS: Final = 2  # Copying releases the interpreter's lock. Each worker has buffers of its own.
_ROW_WORDS: Final = 511
_MULTIPLIERS: Final = np.frombuffer(hashlib.shake_128().digest(8 * _ROW_WORDS), "<u8") | 1


def stays_inline(weight: Weight) -> bool:
    """Shape inference cannot read side files, so longer lists of sizes and axes stay too."""
    is_list = weight.dtype is DType.I64 and len(weight.shape) == 1
    limit = SMALL_CONSTANT_BYTES * (64 if is_list else 1)
    return weight.dtype is DType.STRING or weight.nbytes <= limit


@dataclass(frozen=True)
class SideFileLayout:
    name: str
    offsets: Mapping[Weight, int]
    size: int

    @classmethod
    def of(cls, name: str, weights: Iterable[Weight]) -> SideFileLayout:
        """One copy of each weight. Large ones start on a page, so that readers can map them."""
        offsets: dict[Weight, int] = {}
        end = 0
        for weight in weights:
            if weight not in offsets:
                size = weight.nbytes
                offsets[weight] = end + -end % (_PAGE if size >= 16 * _PAGE else _CACHE_LINE)
                end = offsets[weight] + size
        return cls(name, offsets, end + TRAILER_BYTES)


def write_side_files(
    files: Mapping[Path, SideFileLayout], progress: Progress | None = None
) -> dict[Path, str]:
    """Write the files, and return their marks.

    They are written side by side, so that each part of the source comes from the disk once.
    """
    total = sum(weight.nbytes for file in files.values() for weight in file.offsets)
    by_file = [[(path, w, at) for w, at in file.offsets.items()] for path, file in files.items()]
    jobs = iter([job for row in zip_longest(*by_file) for job in row if job is not None])
    for path, file in files.items():
        _reserve(path, file.size)
    written, lock, stop = 0, threading.Lock(), threading.Event()
    digests: dict[Path, dict[int, bytes]] = {path: {} for path in files}

    def copy(path: Path, weight: Weight, offset: int) -> None:
        nonlocal written
        digest = hashlib.sha256(str(offset).encode())
        with path.open("r+b", buffering=_PAGE) as file:
            file.seek(offset)
            for chunk in weight.chunks():
                size = file.write(chunk.data)
                digest.update(_condensed(chunk))
                with lock:
                    written += size
                    if progress is not None:
                        progress(written, total)
                if stop.is_set():
                    return
        digests[path][offset] = digest.digest()

    def work() -> None:
        """Workers share `jobs`: a future for each small weight costs more than its copy."""
        for path, weight, offset in takewhile(lambda _: not stop.is_set(), jobs):
            copy(path, weight, offset)

    workers = _WORKERS if total > _WORKERS * CHUNK_BYTES else 1
    with ThreadPoolExecutor(workers) as pool:
        try:
            for task in as_completed(pool.submit(work) for _ in range(workers)):
                task.result()
        finally:
            stop.set()
    marks = {path: mark_of(*sorted(digests[path].values())) for path in files}
    for path, mark in marks.items():
        with path.open("r+b") as file:
            file.seek(files[path].size - TRAILER_BYTES)
            file.write(trailer(mark))
    return marks


def _condensed(chunk: Array) -> bytes:
    """A weighted sum of each row of words. A hash of every byte would take longer than the copy.

    The factors are odd and so is their number, so no change of one word, nor of all signs, is lost.
    """
    data = chunk.reshape(-1).view(np.uint8)
    end = data.size - data.size % (8 * _ROW_WORDS)
    sums: Array = data[:end].view("<u8").reshape(-1, _ROW_WORDS) @ _MULTIPLIERS
    return sums.tobytes() + data[end:].tobytes()


def _reserve(path: Path, size: int) -> None:
    """A full disk then shows at once, and not after gigabytes. Writing is faster, too."""
    with path.open("wb") as file:
        if sys.platform == "linux":
            try:
                os.posix_fallocate(file.fileno(), 0, size)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
                    raise
