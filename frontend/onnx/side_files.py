"""Finds the files that hold a model's external weights, and decides whether they may be read."""

from __future__ import annotations

import os
import stat
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...base.errors import MeshwrightError
from ...base.files import check_not_pointer


@dataclass(frozen=True)
class SideFile:
    path: Path
    size: int | None
    """None where the file is missing and that is allowed."""


class SideFiles:
    """A model may read from its own folder and from the folders that the user names.

    Links are followed first. The folder that the model's own link leads to counts as its own,
    which is how a Hugging Face cache stores every file.
    """

    def __init__(self, model: Path, folders: Sequence[Path], *, required: bool) -> None:
        self.folder = Path(os.path.realpath(model.parent))
        named = [Path(os.path.realpath(folder)) for folder in folders]
        self.searched = [self.folder, Path(os.path.realpath(model)).parent, *named]
        self.required = required
        self.examined: dict[str, SideFile] = {}

    def find(self, location: str) -> SideFile:
        if location not in self.examined:
            self.examined[location] = self._examine(location)
        return self.examined[location]

    def _examine(self, location: str) -> SideFile:
        if not location or "\0" in location:
            raise MeshwrightError("its data is external, but it names no valid file")
        candidates = [Path(os.path.realpath(folder / location)) for folder in self.searched]
        path = next(filter(os.path.exists, candidates), candidates[0])
        if not any(path.is_relative_to(folder) for folder in self.searched):
            raise MeshwrightError(
                f'its data "{location}" is outside the model\'s folder, at {path}; '
                f"if you trust the model, allow that with --weights-dir {path.parent}"
            )
        try:
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise MeshwrightError(f"its data {path} is not a regular file")
            with path.open("rb") as file:
                check_not_pointer(file.read(64), str(path))
        except FileNotFoundError:
            if not self.required:
                return SideFile(path, None)
            raise MeshwrightError(
                f"its data file {path} is missing; put it beside the model, "
                "or name its folder with --weights-dir"
            ) from None
        except OSError as error:
            raise MeshwrightError(f"cannot read {path}: {error.strerror}") from None
        return SideFile(path, status.st_size)
