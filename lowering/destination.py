"""Chooses names for side files, so that writing one model never changes another.

A side file is replaced only if no other model or text in its folder names it, nor a model up to two
folders above, and one that the input reads only along with the input. Otherwise the new one gets a
number, as in `m.onnx.1.data`.
"""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Final

from ..base.errors import MeshwrightError
from ..base.outputs import Outputs, entry_of
from ..base.staging import recover
from ..frontend.onnx.wire import read_skeleton
from ..frontend.sources import Source
from ..ir.literals import format_literal
from ..ir.weight_files import (
    FOLDERS_BELOW_MODEL,
    WeightFiles,
    contains,
    is_side_file,
    location_entry,
)
from .companions import home_of, inputs_in

_LARGE_MODEL_BYTES: Final = 16 << 20
_MODEL_START: Final = re.compile(rb"\x08[\x01-\x3f][\x12\x1a\x22\x28\x32\x3a]")
"""A ModelProto's IR version, and the tag of one of the fields up to its graph."""


class Destination:
    """Where a model goes, with the inputs that must survive that."""

    def __init__(
        self,
        output: Path,
        files: WeightFiles,
        source: Source | None = None,
        outputs: Outputs | None = None,
    ) -> None:
        self.output, self.files, self.source = output, files, source
        self.outputs = outputs or Outputs()
        protect_model(self.outputs, files, source)
        recover(output.parent)
        origin = source.path if source else None
        self._is_source = origin is not None and entry_of(output) in (
            entry_of(origin),
            Path(os.path.realpath(origin)),
        )
        # Text would go on to refer to the weights inside the file that it replaces.
        if self._is_source and (output.suffix == ".onnx" or not files.includes(output)):
            self.outputs.release(output)

    def side_name(self, model: str, replaced: Collection[str]) -> str:
        """The first name for the side file of `model` that only `replaced` models still need."""
        frees_weights = self._is_source and model == self.output.name and model.endswith(".onnx")
        for number in itertools.count():
            path = self.output.with_name(f"{model}.{number}.data" if number else f"{model}.data")
            if not os.path.exists(path):
                return path.name
            if self.files.includes(path) and not frees_weights:
                continue
            own = {entry_of(path).with_name(name) for name in replaced}
            if not any(_names(other, path) for other in self._neighbours if other not in own):
                if frees_weights:
                    self.outputs.release(path)
                return path.name
        raise AssertionError

    @cached_property
    def _neighbours(self) -> list[Path]:
        """The folder's models and texts, under any name, and the models in the folders above."""
        found: list[Path] = []
        for depth, folder in enumerate(entry_of(self.output).parents[: FOLDERS_BELOW_MODEL + 1]):
            with suppress(OSError):
                found += folder.glob("*.onnx") if depth else filter(_is_model, folder.iterdir())
        return list(filter(os.path.isfile, found))


def protect_model(outputs: Outputs, files: WeightFiles, source: Source | None) -> None:
    """Note every file that belongs to the input."""
    outputs.protect(files.paths, "holds weights that the input refers to")
    if source is not None:
        outputs.protect([source.path], "is the input")
        if home := home_of(source, files):
            is_checkpoint = source.checkpoint is not None
            outputs.protect(inputs_in(home, is_checkpoint), "belongs to the input")


def _is_model(path: Path) -> bool:
    """A copy can have any name, such as `m.bak`, so a file's first bytes count too."""
    if is_side_file(path) or not os.path.isfile(path):
        return False
    if any(suffix in path.name.lower() for suffix in (".onnx", ".mlir")):
        return True
    with suppress(OSError), path.open("rb") as file:
        return bool(_MODEL_START.match(file.read(3)))
    return False


def _names(model: Path, side_file: Path) -> bool:
    """Whether a model or a text may refer to `side_file`. One that cannot be read may."""
    location = entry_of(side_file).relative_to(model.parent).as_posix()
    try:
        if ".mlir" in model.name.lower() and model.suffix != ".onnx":
            spellings = (location, f"./{location}", side_file.absolute(), entry_of(side_file))
            return contains(model, [format_literal(each).encode() for each in spellings])
        entries = [location_entry(location), location_entry(f"./{location}")]
        if model.stat().st_size < _LARGE_MODEL_BYTES:
            return contains(model, entries)
        outline = read_skeleton(model).model.SerializeToString()  # Skips the inline weights.
        return any(entry in outline for entry in entries)
    except OSError:
        return True
    except MeshwrightError:
        return not os.access(model, os.R_OK)
