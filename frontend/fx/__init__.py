"""The torch frontend. Only reading live objects, and running the eager reference, need torch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ...dialects.errors import MeshwrightError
from . import ops as ops
from .archive import read_archive
from .call import Call
from .importer import Importer
from .program import Program
from .registry import register_converter

__all__ = ["Call", "Program", "import_program", "read_program", "register_converter"]


def read_program(source: object, example_inputs: Any = None, dynamic_shapes: Any = None) -> Program:
    """Read a `.pt2` file, an ExportedProgram, a GraphModule or a Module.

    `example_inputs` is a tuple of arguments or a mapping of keyword arguments.
    """
    if isinstance(source, str | Path):
        return read_archive(Path(source))
    from .capture import capture

    return capture(source, example_inputs, dynamic_shapes)


def import_program(
    program: Program, mesh: Mapping[str, int] | None = None, file: str | None = None
) -> ModuleOp:
    """Convert a program. `mesh` gives each process group's size, fastest-varying first."""
    try:
        return ModuleOp([Importer(program, dict(mesh or {})).run()])
    except MeshwrightError as error:
        place = error.place if error.place.file else replace(error.place, file=file)
        raise MeshwrightError(error.message, place) from None
