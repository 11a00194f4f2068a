"""Reading the files that users give: their bytes, and the text in those."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path

from .errors import MeshwrightError, Place


def cache_folder() -> Path:
    """Where traces and engines are kept from run to run."""
    from platformdirs import user_cache_path

    return Path(os.environ.get("MESHWRIGHT_CACHE") or user_cache_path("meshwright"))


def read_bytes(path: Path, what: str) -> bytes:
    """The whole file, which messages call `what`."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise MeshwrightError(f"cannot read {what}: {error.strerror}", Place(str(path))) from None
    check_not_pointer(data, "it", Place(str(path)))
    return data


def version_of(path: Path) -> tuple[int, ...] | None:
    """What changes when the file is written or replaced. None if there is no such file."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)


def check_unchanged(versions: Mapping[Path, object]) -> None:
    """Refuse files that no longer have the `version_of` with which a model was loaded."""
    for path, version in versions.items():
        if version_of(path) != version:
            message = "has changed since the model was loaded from it; load the model again"
            raise MeshwrightError(message, Place(str(path)))


def decode(data: bytes, errors: str = "strict") -> str:
    """UTF-8, UTF-16 or UTF-32 with any line ends, as text whose lines end in a line feed."""
    return data.decode(json.detect_encoding(data), errors).replace("\r\n", "\n").replace("\r", "\n")


def check_not_pointer(head: bytes, what: str, place: Place | None = None) -> None:
    """Refuse the stub that a clone without git-lfs leaves in place of a large file."""
    if head.startswith(b"version https://git-lfs"):
        message = f"{what} is a git-lfs pointer, not the data; run `git lfs pull`"
        raise MeshwrightError(message, place)
