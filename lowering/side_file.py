"""Lays weights out in side files, and streams them there through bounded buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Final, TypeAlias

from ..dialects.dtypes import DType
from ..dialects.tensor import SMALL_CONSTANT_BYTES
from ..dialects.weights import Weight

Progress: TypeAlias = Callable[[int, int], None]
"""Is told the bytes written so far, and their total."""

_PAGE: Final = 4096
_CACHE_LINE: Final = 64


def stays_inline(weight: Weight) -> bool:
    """Shape inference cannot read side files, so longer lists of sizes and axes stay too."""
    is_list = weight.dtype is DType.I64 and len(weight.shape) == 1
    limit = SMALL_CONSTANT_BYTES * (64 if is_list else 1)
    return weight.dtype is DType.STRING or weight.nbytes <= limit


@dataclass(frozen=True)
class SideFile:
    name: str
    offsets: Mapping[Weight, int]
    size: int

    @classmethod
    def of(cls, name: str, weights: Iterable[Weight]) -> SideFile:
        """One copy of each weight. Large ones start on a page, so that readers can map them."""
        offsets: dict[Weight, int] = {}
        end = 0
        for weight in weights:
            if weight not in offsets:
                size = weight.nbytes
                offsets[weight] = end + -end % (_PAGE if size >= 16 * _PAGE else _CACHE_LINE)
                end = offsets[weight] + size
        return cls(name, offsets, end)


def write_side_files(files: Mapping[Path, SideFile], progress: Progress | None = None) -> None:
    done, total = 0, sum(file.size for file in files.values())
    for path, layout in files.items():
        with path.open("wb") as file:
            for weight, offset in layout.offsets.items():
                done += file.write(bytes(offset - file.tell()))
                for chunk in weight.chunks():
                    done += file.write(chunk.data)
                    if progress is not None:
                        progress(done, total)
