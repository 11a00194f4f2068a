"""The marks by which the files of one compilation recognise each other.

A side file ends with a mark of its content, which its model repeats. A rank's model holds a mark of
its own, which the plan repeats. Checking them reads a few bytes, and never the weights.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Final, Protocol

from .errors import MeshwrightError, Place
from .files import decode

MARK_KEY: Final = "meshwright.mark"
"""In a model's metadata, its own mark. In an external tensor's, the mark of its side file."""

_MARK_BYTES: Final = 16
_TRAILER_START: Final = f"\n{MARK_KEY}=".encode()
TRAILER_BYTES: Final = len(_TRAILER_START) + _MARK_BYTES


class _Property(Protocol):
    key: str
    value: str


def mark_of(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:_MARK_BYTES]


def mark_of_plan(ranks: Iterable[str]) -> str:
    """The mark by which one plan links another, from the marks of that one's ranks."""
    return mark_of(*map(str.encode, ranks))


def mark_of_text(data: bytes) -> str:
    """It is the same for every encoding and line end."""
    return mark_of(decode(data, "replace").encode())


def mark_in(metadata: Iterable[_Property]) -> str | None:
    return next((entry.value for entry in metadata if entry.key == MARK_KEY), None)


def trailer(mark: str) -> bytes:
    """The end of a side file. No tensor lies there, so other readers never see it."""
    return _TRAILER_START + mark.encode()


def check_side_file(path: Path, mark: str, model: Path, *, must_be_marked: bool = False) -> None:
    """Refuse a side file that was written for another model.

    Other tools keep a tensor's metadata when they save its data anew, and write no trailer.
    """
    try:
        if not os.path.isfile(path):
            raise FileNotFoundError(0, "it is missing, or is no regular file")
        with path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - TRAILER_BYTES, 0))
            end = file.read(TRAILER_BYTES)
    except OSError as error:
        message = f"cannot read the weights of {model.name}: {error.strerror}"
        raise MeshwrightError(message, Place(str(path))) from None
    if end != trailer(mark) and (must_be_marked or end.startswith(_TRAILER_START)):
        fault = "it is another rank's or another compilation's"
        if not end.startswith(_TRAILER_START):
            fault = f"that ends with a mark, but the file has {size} bytes and none"
        message = f"is not the side file that was written with {model.name}: {fault}"
        raise MeshwrightError(f"{message}; restore it, or compile again", Place(str(path)))
