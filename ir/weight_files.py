"""Keeps track of the files that a module's weights are read from."""

from __future__ import annotations

import itertools
import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Final, cast

from xdsl.dialects.builtin import ModuleOp

from ..base.errors import MeshwrightError, Place
from ..base.weights import Leaf, Stored, Weight
from .graph import walk
from .op import Op

_SIDE_FILE: Final = re.compile(r"\.(onnx|mlir)(\.\d+)?[._]data\Z")


def replace_leaves(value: Any, replace: Callable[[Leaf], Weight]) -> Any:
    if isinstance(value, Leaf):
        return replace(value)
    if isinstance(value, Weight):
        return type(value)(*replace_leaves(value.arguments, replace))
    if isinstance(value, tuple):
        return tuple(replace_leaves(item, replace) for item in cast("tuple[Any, ...]", value))
    return value


def module_leaves(module: ModuleOp) -> Iterator[tuple[Op, Leaf]]:
    for op in walk(module.body.block):
        for value in op.attrs.values():
            yield from ((op, leaf) for weight in _weights(value) for leaf in weight.leaves())


def _weights(value: Any) -> Iterator[Weight]:
    if isinstance(value, Weight):
        yield value
    elif isinstance(value, tuple):
        for item in cast("tuple[Any, ...]", value):
            if type(item) is not int:
                yield from _weights(item)


def check_references(module: ModuleOp, folders: Sequence[Path], must_exist: bool) -> None:
    """Refuse text that names a file it may not read, or bytes that the file does not have."""
    sizes: dict[Path, int | None] = {}
    for op, leaf in module_leaves(module):
        if not isinstance(leaf, Stored):
            continue
        try:
            if leaf.path not in sizes:
                sizes[leaf.path] = _examine(leaf.path, folders, must_exist)
            if (size := sizes[leaf.path]) is not None:
                leaf.check_size(size)
        except MeshwrightError as error:
            raise MeshwrightError(f"{leaf.path}: {error.message}", op.place) from None


def _examine(path: Path, folders: Sequence[Path], must_exist: bool) -> int | None:
    """The file's size."""
    try:
        real = Path(os.path.realpath(path))
        inside = any(real.is_relative_to(os.path.realpath(folder)) for folder in folders)
        if not inside and not _belongs_to_a_model(real):
            raise MeshwrightError(
                "is outside the input's folder; "
                f"if you trust the input, allow that with --weights-dir {real.parent}"
            )
        if not stat.S_ISREG((status := real.stat()).st_mode):
            raise MeshwrightError("is not a regular file")
    except ValueError:
        raise MeshwrightError("is not a valid path") from None
    except OSError as error:
        if must_exist:
            raise MeshwrightError(f"cannot read weights: {error.strerror}") from None
        return None
    return status.st_size


def _belongs_to_a_model(path: Path) -> bool:
    """Printed IR is piped and moved, and still refers to the files of the model it came from."""
    if path.suffix in (".onnx", ".pt2", ".safetensors") or _SIDE_FILE.search(path.name):
        return True
    # In the hub's cache a safetensors file is a link to a blob, which has no suffix.
    if path.parent.name == "blobs":
        links = path.parent.parent.glob("snapshots/*/*.safetensors")
        return any(link.resolve() == path for link in links)
    return any(_mentions(model, os.fsencode(path.name)) for model in path.parent.glob("*.onnx"))


def _mentions(model: Path, name: bytes) -> bool:
    """Whether `name` is the location of some external data, as protobuf spells that entry."""
    entry = b"location\x12" + bytes([min(len(name), 127)]) + name
    if not model.is_file():
        return False
    with model.open("rb") as file:
        tail = b""
        while block := file.read(1 << 20):
            if entry in tail + block:
                return True
            tail = block[-len(entry) :]
    return False


def _version(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)


class WeightFiles:
    """The files as they were on loading. The IR holds offsets, so they must not change."""

    def __init__(self, module: ModuleOp) -> None:
        paths = {leaf.path for _, leaf in module_leaves(module) if isinstance(leaf, Stored)}
        self._versions: Mapping[Path, object] = {path: _version(path) for path in sorted(paths)}

    @property
    def paths(self) -> list[Path]:
        return list(self._versions)

    def check_unchanged(self) -> None:
        for path, version in self._versions.items():
            if _version(path) != version:
                message = "has changed since the model was loaded from it; load the model again"
                raise MeshwrightError(message, Place(str(path)))

    def includes(self, path: Path) -> bool:
        return path.exists() and _version(path) in self._versions.values()

    def spare_name(self, folder: Path, model: str) -> str:
        """A name for the side file of `model` that none of these files has."""
        names = (f"{model}.{n}.data" if n else f"{model}.data" for n in itertools.count())
        return next(name for name in names if not self.includes(folder / name))
