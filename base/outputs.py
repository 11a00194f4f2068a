"""Decides which paths a command may write."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from .errors import MeshwrightError, Place


class Outputs:
    """The paths that one command reads and writes. No output may replace an input or an output.

    Inputs are known by inode, so that links and other spellings of a path make no difference.
    """

    def __init__(self) -> None:
        self._inputs: dict[tuple[int, int], str] = {}
        self._claimed: dict[Path, str] = {}
        self._folders: set[Path] = set()
        self._released: set[Path] = set()

    def protect(self, paths: Iterable[Path | None], role: str) -> None:
        """Note some inputs. `role` completes a sentence about one, as in "is the plan"."""
        for path in paths:
            if path is not None and (inode := _inode(path)):
                self._inputs.setdefault(inode, role)

    def release(self, path: Path) -> None:
        """Let an input be replaced after all, as a model is when it is compiled over itself."""
        self._released.add(entry_of(path))

    def claim(self, path: Path, flag: str) -> None:
        """Refuse `path` unless `flag` can write it and harms nothing by that."""
        entry, inode = entry_of(path), _inode(path)
        if inode and inode in self._inputs and entry not in self._released:
            fault = f"{self._inputs[inode]}, and {flag} would replace it; write to another name"
        elif (other := self._claimed.setdefault(entry, flag)) != flag:
            fault = f"both {other} and {flag} would write it; give them different names"
        elif entry in self._folders or not self._claimed.keys().isdisjoint(entry.parents):
            fault = "cannot write: one output would be the folder of another"
        elif obstacle := _obstacle(path):
            fault = f"cannot write: {obstacle}; nothing was changed"
        else:
            self._folders.update(entry.parents)
            return
        raise MeshwrightError(fault, Place(str(path)))


def entry_of(path: Path) -> Path:
    """What a rename onto `path` replaces: links among its folders are followed, its own is not."""
    return Path(os.path.realpath(path.parent), path.name)


def _inode(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def _obstacle(path: Path) -> str | None:
    if os.path.isdir(path):
        return "is a folder"
    if os.path.exists(path) and not os.path.isfile(path):
        return "is not a regular file"
    folder = next(filter(os.path.lexists, path.absolute().parents))
    if not folder.is_dir():
        return "a file is in the place of its folder"
    if not os.access(folder, os.W_OK | os.X_OK):
        return f"the folder {folder} is not writable"
    if len(os.fsencode(path.name)) > os.pathconf(folder, "PC_NAME_MAX") > 0:
        return "the name is too long"
    return None
