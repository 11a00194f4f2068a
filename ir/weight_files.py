"""Keeps track of the files that a module's weights are read from.

Printed IR refers to the weights of the model that it came from, wherever the text is then put. So
text may also name another model's weights: an `.onnx` or `.pt2` file, a side file with one of the
usual suffixes, or a file that an `.onnx` in or up to two folders above its own lists as its
external data.
"""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Final, cast

from xdsl.dialects.builtin import ModuleOp

from ..base.errors import MeshwrightError
from ..base.files import check_unchanged, version_of
from ..base.marks import mark_of
from ..base.weights import Leaf, Stored, Weight
from .attributes import ValueAttr, freeze
from .graph import walk
from .literals import format_literal
from .op import Op

_SIDE_FILE: Final = re.compile(r"\.(onnx|mlir)(\.\d+)?[._]data\Z")
_STAMP: Final = re.compile(r'^// weights (".*") have fingerprint (\w+)[ \t\r]*$', re.MULTILINE)
_GENERIC_STAMP: Final = re.compile(r'\{weights = ("(?:[^"\\]|\\.)*"), fingerprint = "(\w+)"\}')
STAMPS: Final = "mw.stamps"
"""The module's attribute that has the stamps in the generic form, as other tools drop comments."""
_SAMPLES: Final = 256
_SAMPLE_BYTES: Final = 4096
FOLDERS_BELOW_MODEL: Final = 2
"""How far below its model a side file is looked for."""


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


def is_side_file(path: Path) -> bool:
    return bool(_SIDE_FILE.search(path.name))


def _belongs_to_a_model(path: Path) -> bool:
    """Printed IR is piped and moved, and still refers to the files of the model it came from."""
    names = [path]
    if path.parent.name == "blobs":  # In the hub's cache, files have their names from links.
        links = path.parent.parent.glob("snapshots/**/*")
        names += [link for link in links if Path(os.path.realpath(link)) == path]
    suffixes = (".onnx", ".pt2", ".safetensors")
    if any(name.suffix.lower() in suffixes or is_side_file(name) for name in names):
        return True
    return any(map(_is_listed_by_a_model, names))


def _is_listed_by_a_model(path: Path) -> bool:
    for folder in path.parents[: FOLDERS_BELOW_MODEL + 1]:
        location = path.relative_to(folder).as_posix()
        entries = [location_entry(location), location_entry(f"./{location}")]
        if any(model.is_file() and contains(model, entries) for model in folder.glob("*.onnx")):
            return True
    return False


def location_entry(location: str) -> bytes:
    """The location of some external data, as protobuf spells that entry."""
    name = os.fsencode(location)
    high, low = divmod(len(name), 128)
    return b"location\x12" + bytes([low | 128, high] if high else [low]) + name


def contains(path: Path, words: Sequence[bytes]) -> bool:
    """Whether any of `words` occurs in the file."""
    with path.open("rb") as file:
        tail = b""
        while block := file.read(1 << 20):
            if any(word in tail + block for word in words):
                return True
            tail = block[-max(map(len, words)) :]
    return False


def fingerprint(path: Path) -> str | None:
    """A digest of a file's size and of samples from all over it. None if it cannot be read.

    It survives copying, as a time would not. The last sample holds a side file's own mark.
    """
    try:
        with path.open("rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            starts = [*range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES))]
            starts.append(max(size - _SAMPLE_BYTES, 0))
            samples = [os.pread(file.fileno(), _SAMPLE_BYTES, start) for start in starts]
    except OSError:
        return None
    return mark_of(str(size).encode(), *samples)


def format_stamps(fingerprints: Mapping[Path, str | None], folder: Path | None) -> str:
    """The comments that end printed IR, and say which files its offsets are right for."""
    return "".join(
        f"// weights {format_literal(path, folder)} have fingerprint {value}\n"
        for path, value in fingerprints.items()
        if value is not None
    )


def stamps_attribute(fingerprints: Mapping[Path, str | None]) -> dict[str, ValueAttr]:
    stamps = [{"weights": path, "fingerprint": each} for path, each in fingerprints.items() if each]
    return {STAMPS: ValueAttr(freeze(stamps))} if stamps else {}


def has_stamps(text: str) -> bool:
    return bool(_STAMP.search(text) or _GENERIC_STAMP.search(text))


def check_stamps(module: ModuleOp, text: str, folder: Path) -> None:
    """Refuse text that was printed when its weight files held something else."""
    stamps: dict[str, str] = dict(_STAMP.findall(text) + _GENERIC_STAMP.findall(text))
    for path in stored_paths(module) if stamps else ():
        stamp = stamps.get(format_literal(path, folder)) or stamps.get(format_literal(path))
        if stamp and fingerprint(path) not in (stamp, None):
            raise MeshwrightError(
                f"{path} has changed since this text was printed, so its offsets are stale; "
                "print the model again, or delete the text's fingerprint if they still hold"
            )


def stored_paths(module: ModuleOp) -> list[Path]:
    return sorted({leaf.path for _, leaf in module_leaves(module) if isinstance(leaf, Stored)})


class WeightFiles:
    """The files as they were on loading. The IR holds offsets, so they must not change."""

    def __init__(self, module: ModuleOp) -> None:
        self._versions = {path: version_of(path) for path in stored_paths(module)}

    @property
    def paths(self) -> list[Path]:
        return list(self._versions)

    def check_unchanged(self) -> None:
        check_unchanged(self._versions)

    def includes(self, path: Path) -> bool:
        return path.exists() and version_of(path) in self._versions.values()

    def fingerprints(self, paths: Iterable[Path]) -> dict[Path, str | None]:
        """As the files were on loading: one that has changed since gets one that nothing has."""
        changed = {path for path, version in self._versions.items() if version_of(path) != version}
        return {path: "lost" if path in changed else fingerprint(path) for path in paths}
