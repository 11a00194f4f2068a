"""Keeps on disk the weights that a pass computes at once, because a lazy view would be too slow."""

from __future__ import annotations

import os
import tempfile
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

import numpy as np

from ..dtypes import Array, DType, pack
from ..errors import MeshwrightError, Place
from . import Dense, File, Leaf

_IN_MEMORY_BYTES: Final = 1024


class Scratch:
    """A temporary file, made on first use and deleted with the last weight that lies in it."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._is_kept = [False]

    def store(self, array: Array) -> Leaf:
        if array.nbytes <= _IN_MEMORY_BYTES:
            return Dense.of(array)
        try:
            if self._path is None:
                descriptor, name = tempfile.mkstemp(".mlir.data", "meshwright-")
                os.close(descriptor)
                self._path = Path(name)
                weakref.finalize(self, _remove, self._path, self._is_kept, os.getpid())
            with self._path.open("ab") as file:
                offset = file.tell()
                file.write(pack(np.ascontiguousarray(array)).data)
        except OSError as error:
            message = f"cannot keep computed weights: {error.strerror}; set TMPDIR to a larger disk"
            raise MeshwrightError(message, Place(tempfile.gettempdir())) from None
        return Temporary(DType.of(array.dtype), array.shape, self._path, offset, scratch=self)

    def keep(self) -> None:
        """Leave the file when this process ends."""
        self._is_kept[0] = True


def _remove(path: Path, is_kept: list[bool], owner: int) -> None:
    if not is_kept[0] and os.getpid() == owner:
        path.unlink(missing_ok=True)


@dataclass(frozen=True)
class Temporary(File):
    """Elements in a `Scratch`. They are printed as any file's are."""

    scratch: Scratch = field(kw_only=True, compare=False)
