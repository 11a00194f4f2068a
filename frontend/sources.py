"""Reads the IR from a model file or from text."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from xdsl.dialects.builtin import ModuleOp

from ..base.dims import Shape, symbol
from ..base.errors import Diagnostic, MeshwrightError, Place, UsageError
from ..base.files import decode
from ..base.plugins import with_plugins
from ..base.staging import recover
from ..dialects.tensor.factors.described import define_described_ops
from ..ir.gaps import set_input_shapes
from ..ir.graph import graphs
from ..ir.text import parse_module
from ..ir.verifier import verify
from ..ir.weight_files import check_references, check_stamps

if TYPE_CHECKING:
    from .checkpoint.folder import Checkpoint
    from .fx import Program

HUB_PREFIX = "hf://"

_HUB_NAME = re.compile(r"(?:https://huggingface\.co/)?(\w[\w.-]*/[\w.-]+)")
"""A model's name as the hub's pages show it, or its address."""


@dataclass(frozen=True)
class Source:
    """Where a model comes from. It can be read again, to get the model before any pass."""

    name: str
    """What messages call it."""
    path: Path | None = None
    text: str | None = None
    first_line: int = 1
    weights_dirs: tuple[Path, ...] = ()
    """Folders, other than its own, in which it may name weight files."""
    captured: Program | None = None
    """A torch program that came from live objects."""
    built: ModuleOp | None = None
    """IR that was made in memory."""
    checkpoint: Checkpoint | None = None
    mesh: Mapping[str, int] | None = None
    """The sizes of a torch program's process groups."""
    needs_weights: bool = True
    """If not, a missing weight file is an error only when something reads from it."""
    input_shapes: Mapping[str, Shape] | None = None
    """Shapes for the inputs of ONNX or text that state none."""
    input_values: Mapping[str, float] | None = None
    """Numbers for inputs of ONNX, which become constants."""

    @classmethod
    def named(
        cls,
        name: str,
        weights_dirs: tuple[Path, ...] = (),
        *,
        dtype: str | None = None,
        logits: str | None = None,
        needs_weights: bool = True,
    ) -> Source:
        """A file, a checkpoint's folder, or `hf://OWNER/NAME`. Only checkpoints take options."""
        if name.startswith(HUB_PREFIX) or Path(name).is_dir():
            from .checkpoint.folder import Checkpoint

            checkpoint = Checkpoint.named(name, dtype, logits, needs_weights)
            return cls(name, checkpoint.folder, checkpoint=checkpoint, needs_weights=needs_weights)
        is_missing = name != "-" and not os.path.lexists(name)
        names_a_file = Path(name).suffix.lower() in (*with_plugins().frontends, ".mlir")
        if is_missing and not names_a_file and (hub_name := _HUB_NAME.fullmatch(name)):
            message = f"no such file or folder; for a model on the hub, write hf://{hub_name[1]}"
            raise MeshwrightError(message, Place(name))
        if (dtype or logits) and not is_missing:
            option = "dtype" if dtype else "logits"
            raise UsageError(f"{option} can be chosen for a checkpoint's folder only")
        if Path(name).suffix == ".safetensors" or Path(name).name == "config.json":
            message = "is one file of a checkpoint; give the folder that holds it"
            raise MeshwrightError(message, Place(name))
        return replace(cls.of_file(Path(name), weights_dirs), needs_weights=needs_weights)

    @classmethod
    def of_file(cls, path: Path, weights_dirs: tuple[Path, ...] = ()) -> Source:
        recover(path.parent)
        is_text = path.suffix.lower() not in with_plugins().frontends
        try:
            with path.open("rb") as file:
                text = decode_ir(file.read(), str(path)) if is_text else None
        except OSError as error:
            raise MeshwrightError(f"cannot read: {error.strerror}", Place(str(path))) from None
        return cls(str(path), path, text, weights_dirs=weights_dirs)

    def with_input_shapes(self, shapes: Mapping[str, Sequence[int | str]] | None) -> Source:
        """Each dim is a number, or the name of a size that may vary."""

        def shape(name: str, dims: Sequence[int | str]) -> Shape:
            for dim in dims:
                if not (dim.isidentifier() if isinstance(dim, str) else 0 <= dim < 1 << 63):
                    raise UsageError(f'the shape of "{name}": {dim!r} is no size and no name')
            return tuple(symbol(dim) if isinstance(dim, str) else dim for dim in dims)

        given = {name: shape(name, dims) for name, dims in (shapes or {}).items()}
        if given and self.checkpoint is not None and self.checkpoint.is_component:
            stated = {name: tuple(map(str, dims)) for name, dims in (shapes or {}).items()}
            return replace(self, checkpoint=replace(self.checkpoint, shapes=stated))
        return replace(self, input_shapes=given)

    @property
    def folder(self) -> Path:
        """Where relative weight paths start."""
        if self.checkpoint is not None:
            return self.checkpoint.folder.absolute()
        return self.path.absolute().parent if self.path else Path.cwd()

    def read(self, warnings: list[Diagnostic] | None = None) -> ModuleOp:
        define_described_ops()
        module = self._import([] if warnings is None else warnings)
        verify(module, from_text=self.text is not None)
        if self.text is not None:
            if self.input_shapes:
                for graph in graphs(module):
                    set_input_shapes(graph, self.input_shapes)
                verify(module, from_text=True)
            check_references(module, (self.folder, *self.weights_dirs), self.needs_weights)
            check_stamps(module, self.text, self.folder)
        return module

    def torch_program(self) -> Program | None:
        if self.path is None or self.path.suffix.lower() != ".pt2":
            return self.captured
        from .fx import read_program

        return read_program(self.path)

    def _import(self, warnings: list[Diagnostic]) -> ModuleOp:
        is_onnx = self.path is not None and self.path.suffix.lower() == ".onnx"
        if self.input_shapes and self.text is None and not is_onnx:
            raise UsageError("input shapes can be given for .onnx, .mlir and diffusers models only")
        if self.input_values and not is_onnx:
            raise UsageError("input values can be given for .onnx only")
        if self.built is not None:
            return self.built.clone()
        if self.checkpoint is not None:
            from .checkpoint import import_checkpoint

            return import_checkpoint(self.checkpoint, warnings, self.needs_weights)
        if self.captured is not None:
            return read_torch(self, warnings)
        if self.text is not None or self.path is None:
            text = self.text or ""
            return parse_module(text, self.name, folder=self.folder, first_line=self.first_line)
        frontends, suffix = with_plugins().frontends, self.path.suffix.lower()
        found = frontends.guarded(suffix, frontends[suffix])(self, warnings)
        if isinstance(found, str):
            found = parse_module(found, f"{self.name} as IR", folder=self.folder)
            verify(found, from_text=True)
            check_references(found, (self.folder, *self.weights_dirs), self.needs_weights)
        if not isinstance(found, ModuleOp):
            raise frontends.error(suffix, "must return IR, as text or as a module")
        return found


def read_onnx(source: Source, warnings: list[Diagnostic]) -> ModuleOp:
    from .onnx import import_onnx

    assert source.path is not None
    return import_onnx(
        source.path,
        weight_folders=source.weights_dirs,
        diagnostics=warnings,
        require_weights=source.needs_weights,
        input_shapes=source.input_shapes,
        input_values=source.input_values,
    )


def read_torch(source: Source, warnings: list[Diagnostic]) -> ModuleOp:
    from .fx import import_program

    program = source.torch_program()
    assert program is not None
    return import_program(program, source.mesh, warnings)


def decode_ir(data: bytes, name: str) -> str:
    """The text of the input that messages call `name`."""
    try:
        return decode(data)
    except UnicodeDecodeError as error:
        place = Place(name, error.object.count(b"\n", 0, error.start) + 1)
        message = "this is not UTF-8 text; the name of a model file must end in .onnx or .pt2"
        raise MeshwrightError(message, place) from None
