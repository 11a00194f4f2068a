"""Chooses names for side files, so that writing one model never changes another."""

from __future__ import annotations

import itertools
import os
from collections.abc import Collection
from pathlib import Path
from typing import Final

from ..base.errors import MeshwrightError
from ..base.outputs import Outputs, entry_of
from ..base.staging import recover
from ..frontend.onnx.wire import read_skeleton
from ..frontend.sources import Source
from ..ir.literals import format_literal
from ..ir.weight_files import WeightFiles, contains, is_side_file, location_entry
from .companions import home_of, inputs_in

_LARGE_MODEL_BYTES: Final = 16 << 20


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
        self._models: list[Path] | None = None

    def side_name(self, model: str, replaced: Collection[str]) -> str:
        """The first name for the side file of `model` that only `replaced` models still need."""
        frees_weights = self._is_source and model == self.output.name and model.endswith(".onnx")
        for number in itertools.count():
            path = self.output.with_name(f"{model}.{number}.data" if number else f"{model}.data")
            if not os.path.exists(path):
                return path.name
            if self.files.includes(path) and not frees_weights:
                continue
            others = (each for each in self._neighbours() if each.name not in replaced)
            if not any(_names(other, path.name) for other in others):
                if frees_weights:
                    self.outputs.release(path)
                return path.name
        raise AssertionError

    def _neighbours(self) -> list[Path]:
        """The folder's models and texts, with copies such as `m.onnx.bak`."""
        if self._models is None:
            self._models = [
                path
                for path in self.output.parent.iterdir()
                if any(suffix in path.name.lower() for suffix in (".onnx", ".mlir"))
                and not is_side_file(path)
                and os.path.isfile(path)
            ]
        return self._models


def protect_model(outputs: Outputs, files: WeightFiles, source: Source | None) -> None:
    """Note every file that belongs to the input."""
    outputs.protect(files.paths, "holds weights that the input refers to")
    if source is not None:
        outputs.protect([source.path], "is the input")
        if home := home_of(source, files):
            is_checkpoint = source.checkpoint is not None
            outputs.protect(inputs_in(home, is_checkpoint), "belongs to the input")


def _names(model: Path, side_file: str) -> bool:
    """Whether a model or a text may refer to `side_file`. One that cannot be read may."""
    try:
        if ".mlir" in model.name.lower():
            path = model.with_name(side_file)
            spellings = (side_file, f"./{side_file}", path.absolute(), entry_of(path))
            return contains(model, [format_literal(each).encode() for each in spellings])
        entries = [location_entry(side_file), location_entry(f"./{side_file}")]
        if model.stat().st_size < _LARGE_MODEL_BYTES:
            return contains(model, entries)
        outline = read_skeleton(model).model.SerializeToString()  # Skips the inline weights.
        return any(entry in outline for entry in entries)
    except OSError:
        return True
    except MeshwrightError:
        return not os.access(model, os.R_OK)
