"""Keeps track of the files that a module's weights are read from."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

from xdsl.dialects.builtin import ModuleOp

from ..dialects.errors import MeshwrightError, Place
from ..dialects.graph import walk
from ..dialects.op import Op
from ..dialects.values import Literal
from ..dialects.weights import File, Leaf, Weight


def leaves(value: Any) -> Iterator[Leaf]:
    """The stored weights below an attribute value."""
    if isinstance(value, Leaf):
        yield value
    elif isinstance(value, Weight):
        yield from leaves(value.arguments)
    elif isinstance(value, tuple):
        for item in cast("tuple[Any, ...]", value):
            if type(item) is not int:
                yield from leaves(item)


def replace_leaves(value: Any, replace: Callable[[Leaf], Leaf]) -> Any:
    if isinstance(value, Leaf):
        return replace(value)
    if isinstance(value, Weight):
        return type(value)(*replace_leaves(value.arguments, replace))
    if isinstance(value, tuple):
        return tuple(replace_leaves(item, replace) for item in cast("tuple[Any, ...]", value))
    return value


def module_leaves(module: ModuleOp) -> Iterator[tuple[Op, Leaf]]:
    for op in walk(module.body.block):
        for attribute in op.attributes.values():
            if isinstance(attribute, Literal):
                for leaf in leaves(attribute.data):
                    yield op, leaf


def _version(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)


class WeightFiles:
    """The files as they were on loading. The IR holds offsets, so they must not change."""

    def __init__(self, module: ModuleOp) -> None:
        paths = {leaf.path for _, leaf in module_leaves(module) if isinstance(leaf, File)}
        self._versions: Mapping[Path, object] = {path: _version(path) for path in sorted(paths)}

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
