"""The `calibrate` pass, and the source of statistics for `quantize`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from pathlib import Path

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp

from ...base.errors import MeshwrightError, Place
from ...base.wording import counted
from ...ir.graph import GraphOp, graphs, sharded_axes
from ...rewrite.passes import Pass, Session
from ..analysis.weight_uses import matmul_weights
from .measuring import measure
from .observers import Extra, Statistics
from .samples import DEFAULT_SAMPLES, Data
from .sites import Site, find_sites
from .statistics_file import is_statistics, read_statistics, write_statistics


@dataclass(frozen=True)
class Calibrate(Pass):
    """Runs the model a few layers at a time, and writes statistics of its matmuls' inputs.

    The model does not change. `quantize{calibration=FILE}` then tries any format and method
    without running it again. Statistics are found by the weights' names, and refused if those had
    other values.

    Feeds need no mask, positions or empty cache. Each expert is observed apart, unless that would
    take over 512 MB. A model that is divided already runs whole.

    inputs: text files, or .npz files of feeds.
    output: the .npz file to write.
    samples: the most windows that are taken of each text.
    window: the tokens in each; by default 512.
    products: also keep what GPTQ needs, which is about as large as the weights.
    """

    name = "calibrate"

    inputs: tuple[Path, ...]
    output: Path
    samples: int = DEFAULT_SAMPLES
    window: int | None = None
    products: bool = True

    def __post_init__(self) -> None:
        if self.output.suffix != ".npz":
            raise MeshwrightError(f"calibrate: output must end in .npz, unlike {self.output.name}")
        if (fault := self._data.fault() if self.inputs else "inputs needs a file") is not None:
            raise MeshwrightError(f"calibrate: {fault}")

    @property
    def _data(self) -> Data:
        return Data(self.inputs, self.samples, self.window)

    @property
    def wants_undivided(self) -> bool:
        return True

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        """One file is for all graphs of the model."""
        session = ctx if isinstance(ctx, Session) else Session()
        if os.path.lexists(self.output) and not is_statistics(self.output):
            message = "calibrate replaces only files of statistics; write to another name"
            raise MeshwrightError(message, Place(str(self.output)))
        if session.host is not None and session.host.is_dry_run:
            session.remark(None, "calibrate writes nothing in a dry run")
            return
        write_statistics(self.output, self._measure(graphs(op), session))

    def _measure(
        self, model: Sequence[GraphOp], session: Session
    ) -> Iterator[tuple[GraphOp, Site, Statistics]]:
        extras: set[Extra] = {"histogram", "products"} if self.products else {"histogram"}
        weights = rows = 0
        for graph in model:
            if graph.memory is not None or sharded_axes(graph):
                raise graph.error("calibrate needs a model that is not scheduled or half divided")
            sites = find_sites(graph, matmul_weights(graph, session), session)
            for site, found in statistics_of(graph, sites, self._data, extras, session):
                weights, rows = weights + len(site.weights), max(rows, int(found.counts.sum()))
                yield graph, site, found
        if not weights:
            raise MeshwrightError("calibrate found no float matmul weight to observe")
        what = f"the inputs of {counted(weights, 'weight')}, up to {counted(rows, 'row')} each"
        session.summaries.append(f"calibrate: {what}, in {self.output}")


def statistics_of(
    graph: GraphOp, sites: Sequence[Site], data: Data, extras: Set[Extra], session: Session
) -> Iterator[tuple[Site, Statistics]]:
    """From a file of statistics, or else measured. The graph may be edited meanwhile."""
    if not sites:
        return
    if (file := next(filter(is_statistics, data.paths), None)) is None:
        found = measure(graph, sites, data, extras, session)
    elif len(data.paths) == 1:
        found = read_statistics(file, graph, sites, extras, session)
    else:
        raise MeshwrightError("statistics cannot be combined with other files", Place(str(file)))
    sizes = {site: sum(weight.whole.nbytes for weight in site.weights) for site in sites}
    done, total = 0, sum(sizes.values())
    for site, statistics in found:
        yield site, statistics
        del statistics  # Its products need not wait for the next site's.
        done += sizes[site]
        if session.progress is not None:
            session.progress(done, total)
