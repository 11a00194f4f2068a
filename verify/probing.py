"""What passes need from beyond the IR: a graph's values, and sample sizes."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ..base.dims import as_symbol
from ..base.errors import MeshwrightError, Place
from ..ir.graph import GraphOp, graphs
from ..ir.names import name_of
from ..ir.types import shape_of
from ..ir.weight_files import WeightFiles
from ..lowering.saving import save_onnx
from ..runtime.archive import read_arrays
from ..runtime.runner import Runner


def run_graph(files: WeightFiles, graph: GraphOp, feeds: Sequence[Path]) -> list[dict[str, Any]]:
    """The outputs of every rank, on each .npz file in turn. The graph is used up."""
    for path in feeds:
        read_arrays(path)  # A bad file is reported before the weights are copied.
    results: list[dict[str, Any]] = []
    with TemporaryDirectory(prefix="meshwright-") as folder:
        entry = save_onnx(ModuleOp([graph]), Path(folder, "probe.onnx"), "onnx", files)
        with Runner(entry, prepack=False, use_mpi=False) as runner:
            for path in feeds:
                try:
                    results += runner.run_ranks(read_arrays(path)).values()
                except MeshwrightError as error:
                    raise MeshwrightError(error.message, Place(str(path))) from None
    return results


def sample_sizes(module: ModuleOp, feeds: Path) -> dict[str, int]:
    """The size that a file of feeds gives to each symbol of the inputs."""
    shapes = {name: array.shape for name, array in read_arrays(feeds).items()}
    return {
        symbol: size
        for graph in graphs(module)
        for value in graph.block.args
        for dim, size in zip(
            shape_of(value) or (), shapes.get(name_of(value) or "", ()), strict=False
        )
        if (symbol := as_symbol(dim)) is not None
    }
