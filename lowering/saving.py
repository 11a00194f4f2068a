"""Writes a module into a stage, as text or as ONNX."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ..base.errors import MeshwrightError, UsageError
from ..base.outputs import Outputs
from ..base.staging import staged
from ..base.strings import writable
from ..base.weights import Dense, File, Leaf
from ..base.weights.scratch import Temporary
from ..frontend.sources import Source
from ..ir.graph import GraphOp
from ..ir.stages import model_name, models
from ..ir.text import print_module
from ..ir.weight_files import (
    WeightFiles,
    fingerprint,
    has_stamps,
    module_leaves,
    replace_leaves,
    stored_paths,
)
from ..rewrite.passes import Session
from .companions import home_of
from .destination import Destination
from .legalize import find_target, legalize
from .model_writer import ModelWriter
from .onnx_writer import OnnxWriter
from .plan_writer import PlanWriter
from .side_file import SideFileLayout, stays_inline, write_side_files

_SPILL_BYTES = 1 << 16


def check_suffix(output: Path) -> None:
    if output.suffix not in (".mlir", ".onnx"):
        raise UsageError(f'the output must end in .onnx or .mlir, which "{output}" does not')
    if output.name != writable(output.name):
        raise UsageError("the output's name must be valid UTF-8, since the files name each other")


def _linked_models(module: ModuleOp) -> list[list[GraphOp]]:
    """The graphs of one model, each as its stages: the first, and the encoder that it names."""
    every = models(module)
    generation = every[0][0].generation if every else None
    further = [model_name(stages[0]) for stages in every[1:]]
    if len(every) != 1 and (generation is None or further != [generation.encoder]):
        raise MeshwrightError(f"an ONNX model is one graph, and the module has {len(every)}")
    if further and not re.fullmatch(r"[\w-]+", further[0]):
        raise every[1][0].error(
            "its name becomes part of a file's, so it must be letters and digits"
        )
    return every


def onnx_writer(
    module: ModuleOp, destination: Destination, target: str, session: Session | None = None
) -> ModelWriter:
    """Lower `module` in place."""
    output, source = destination.output, destination.source
    session = session or Session()

    def lowered(stages: Sequence[GraphOp], stem: str) -> PlanWriter:
        for graph in stages:
            legalize(graph, target, session)
        path, reader = output.with_stem(stem), find_target(target)
        return PlanWriter([OnnxWriter(g, path, reader, destination.side_name) for g in stages])

    first, *further = _linked_models(module)
    named = {model_name(stages[0]): stages for stages in further}
    return ModelWriter(
        lowered(first, output.stem),
        {name: lowered(stages, f"{output.stem}_{name}") for name, stages in named.items()},
        home_of(source, destination.files) if source else None,
        session.diagnostics,
    )


def save_onnx(
    module: ModuleOp,
    output: Path,
    target: str,
    files: WeightFiles,
    source: Source | None = None,
    *,
    flush: bool = True,
    session: Session | None = None,
    check: Callable[[Path], object] | None = None,
) -> Path:
    """Lower `module` in place, write all its files or none, and return the plan or the model.

    `check` is given that file before any moves into place.
    """
    destination = Destination(output, files, source)
    writer = onnx_writer(module, destination, target, session)
    with staged(output, destination.outputs, flush=flush) as stage:
        entry = writer.write(stage)
        if check is not None:
            check(stage.folder / entry)
    return output.with_name(entry)


def save_text(
    module: ModuleOp,
    output: Path,
    files: WeightFiles,
    source: Source | None = None,
    outputs: Outputs | None = None,
    *,
    flush: bool = True,
    **style: bool,
) -> Path:
    """Large weights that are held in memory or in temporary files go to a side file."""
    folder, destination = output.absolute().parent, Destination(output, files, source, outputs)
    fingerprints = files.fingerprints(stored_paths(module))
    with staged(output, destination.outputs, flush=flush) as stage:
        if large := [leaf for _, leaf in module_leaves(module) if _spills(leaf)]:
            side_file = SideFileLayout.of(destination.side_name(output.name, [output.name]), large)
            write_side_files({(path := stage.add(side_file.name)): side_file})
            fingerprints[folder / side_file.name] = fingerprint(path)
            module = _refer_to(side_file, folder, module.clone())
            fingerprints = {path: fingerprints[path] for path in stored_paths(module)}
        text = print_module(module, folder=folder, fingerprints=fingerprints, **style)
        stage.add(output.name).write_text(text, "utf-8", newline="\n")
    return output


def stamped_text(module: ModuleOp, files: WeightFiles, source: Source, **style: bool) -> str:
    """The module as text that may be put anywhere. Text that came without stamps prints as it came.

    The temporary files that the text names are kept from now on, for whoever reads it.
    """
    for _, leaf in module_leaves(module):
        if isinstance(leaf, Temporary):
            leaf.scratch.keep()
    is_stamped = source.text is None or has_stamps(source.text)
    fingerprints = files.fingerprints(stored_paths(module) if is_stamped else ())
    return print_module(module, folder=None, fingerprints=fingerprints, **style)


def _spills(leaf: Leaf) -> bool:
    is_large = isinstance(leaf, Dense) and not stays_inline(leaf) and leaf.nbytes > _SPILL_BYTES
    return is_large or isinstance(leaf, Temporary)


def _refer_to(side_file: SideFileLayout, folder: Path, module: ModuleOp) -> ModuleOp:
    def moved(leaf: Leaf) -> Leaf:
        if not _spills(leaf):
            return leaf
        return File(leaf.element, leaf.dims, folder / side_file.name, side_file.offsets[leaf])

    for op in {op for op, leaf in module_leaves(module) if _spills(leaf)}:
        attributes: dict[str, Any] = op.attrs
        for name, value in attributes.items():
            op.set_attr(name, replace_leaves(value, moved))
    return module
