"""Runs IR through temporary files, for passes and checks that need a graph's values."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from xdsl.dialects.builtin import ModuleOp

from ..base.dims import as_symbol
from ..frontend.sources import Source
from ..ir.graph import graphs
from ..ir.names import name_of
from ..ir.types import stated_dims
from ..ir.weight_files import WeightFiles
from ..lowering.saving import save_onnx
from ..rewrite.passes import Session
from ..runtime.archive import read_arrays
from ..runtime.plan import Plan


@contextmanager
def temporary_plan(
    module: ModuleOp,
    files: WeightFiles,
    target: str = "onnx",
    source: Source | None = None,
    *,
    is_reference: bool = False,
) -> Generator[Plan]:
    """The module, which is used up, as files in a temporary folder."""
    with TemporaryDirectory(prefix="meshwright-") as folder:
        yield Plan.read(
            save_onnx(
                module,
                Path(folder, "model.onnx"),
                target,
                files,
                source,
                flush=False,
                session=Session(is_reference=is_reference),
            )
        )


def sample_sizes(module: ModuleOp, feeds: Path) -> dict[str, int]:
    """The size that a file of feeds gives to each symbol of the inputs."""
    shapes = {name: array.shape for name, array in read_arrays(feeds).items()}
    return {
        symbol: size
        for graph in graphs(module)
        for value in graph.block.args
        for dim, size in zip(stated_dims(value), shapes.get(name_of(value) or "", ()), strict=False)
        if (symbol := as_symbol(dim)) is not None
    }
