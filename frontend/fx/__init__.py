"""The torch frontend. Only reading live objects, and running the eager reference, need torch."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ...base.errors import Diagnostic, MeshwrightError
from . import ops as ops
from .archive import read_archive
from .call import Call, shape
from .guards import Guards, find_guards
from .importer import UPDATED, Importer
from .program import Program
from .registry import register_converter

__all__ = ["Call", "Program", "import_program", "read_program", "register_converter"]


def read_program(source: object, example_inputs: Any = None, dynamic_shapes: Any = None) -> Program:
    """Read a `.pt2` file, an ExportedProgram, a GraphModule or a Module.

    `example_inputs` is a tuple of arguments or a mapping of keyword arguments.
    """
    if isinstance(source, str | Path):
        return read_archive(Path(source))
    if "torch" not in sys.modules:
        raise MeshwrightError(
            f"cannot load a {type(source).__name__}; give a path or a torch model"
        )
    from .capture import capture

    return capture(source, example_inputs, dynamic_shapes)


def import_program(
    program: Program,
    mesh: Mapping[str, int] | None = None,
    warnings: list[Diagnostic] | None = None,
) -> ModuleOp:
    """Convert a program. `mesh` gives each process group's size, consecutive ranks first."""
    importer = Importer(program, dict(mesh or {}))
    graph = importer.run()
    inputs = zip(program.inputs, graph.block.args, strict=True)
    guards = find_guards(importer.sizes, {name: shape(value) for name, value in inputs})
    graph.conditions = tuple(guards.conditions)
    if warnings is not None:
        warnings += _cautions(importer, guards)
    return ModuleOp([graph])


def _cautions(importer: Importer, guards: Guards) -> Iterator[Diagnostic]:
    """Where the graph does less than torch would."""
    written = set(importer.graph.terminator.names)
    paths = [path for path, _ in importer.program.weights.values() if path + UPDATED in written]
    if paths:
        others = f" and {len(paths) - 1} more" if paths[1:] else ""
        yield Diagnostic(
            "warning",
            f"the program updates {paths[0]}{others}; every run starts from the stored value "
            f"and returns the new one as {paths[0]}{UPDATED}; make it an input to keep state",
        )
    for conditions, outcome in (
        (guards.checked, "the plan says so, and the runner refuses other sizes"),
        (guards.unchecked, "the output does not check that"),
    ):
        if conditions:
            listed = ", ".join(conditions[:3]) + (", and more" if conditions[3:] else "")
            yield Diagnostic(
                "remark", f"torch traced the program for sizes with {listed}; {outcome}"
            )
