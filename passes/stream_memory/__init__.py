"""The `stream-memory` pass, and the passes that are its stages."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from ...base.errors import MeshwrightError
from ...base.wording import did_you_mean
from ...ir.graph import GraphOp, graphs, input_symbols
from ...rewrite.passes import Session
from ..analysis.sizes import Sizes
from .draft import DEFAULT_LENGTH, check_unscheduled, default_sizes, prepare
from .fitting import fit, refusal
from .report import MemoryReport, trace_table
from .scheduling import Options, Scheduler, Strategy, attempt, resume_point


@dataclass(frozen=True)
class StreamMemory(Options):
    """Keeps weights, training state and activations in remote memory until they are needed.

    It runs cut-ops, shard-state, assign-phases and recompute, and then inserts loads and stores.

    With `budget` it chooses the phases, what stays resident and what is prefetched, and cuts ops
    that are too large. Activations count at `shapes`, such as `batch:4,seq:512`, or else at those
    of `--inputs`. A size that is not given is 1 for a batch and otherwise 128, halved until
    activations take at most a quarter of the budget. `prefetch` is how many phases ahead a load
    may start.

    `weights`, `activations`, `optimizer` and `accumulators` each take a location: on-chip or
    off-chip; sharded, consecutive:K or orthogonal:K; preload or on-demand; min:ELEMENTS and
    min-sharded:ELEMENTS. `place` overrides it by name, as in `"lm_head.*=on-chip"`. Tensors are
    sharded across `replicas` on the mesh axis `over`.

    `phases` and `stages` fix the number of forward phases and of devices that take turns,
    `schedule` orders the work in a phase, `recompute` repeats forward ops in the backward pass,
    and `trace` prints where each tensor is and when it moves.
    """

    name = "stream-memory"
    runs_last = True

    def run(self, graph: GraphOp, session: Session) -> None:
        check_unscheduled(graph)
        given, module = {each.symbol: each.size for each in self.shapes}, graph.parent_op()
        every = graphs(module) if isinstance(module, ModuleOp) else [graph]
        known = dict.fromkeys(name for each in every for name in input_symbols(each))
        for name in given.keys() - known.keys():
            hint = did_you_mean(name, known, f"; it has {', '.join(known) or 'none'}")
            raise MeshwrightError(f'{self.name}: no input has a size named "{name}"{hint}')
        start = len(session.diagnostics)
        scheduler = self._schedule(graph, given, session)
        session.diagnostics[start:start] = scheduler.session.diagnostics
        scheduler.dump_stages(session)
        self._check_overrides(scheduler, session)
        if self == StreamMemory():
            session.remark(None, "nothing is streamed; give a budget, or weights=off-chip")
        report = MemoryReport.of(scheduler)
        is_assumed = not report.shapes.items() <= (session.sizes | given).items()
        session.results.append(report)
        session.summaries.append(report.summary(is_assumed))
        if self.trace:
            session.summaries.append(trace_table(scheduler))
        graph.attributes = scheduler.graph.attributes
        graph.memory = report.figures
        graph.regions[0].erase_block(0, safe_erase=False)
        scheduler.graph.regions[0].move_blocks(graph.regions[0])

    def _check_overrides(self, scheduler: Scheduler, session: Session) -> None:
        """In a pipeline, an override must match on some stage, which the last one can tell."""
        placement, stage = scheduler.placement, scheduler.graph.stage
        for earlier in session.results_of(MemoryReport)[::-1][: stage.index if stage else 0]:
            placement.unused &= earlier.unused_overrides
        if stage is None or stage.index + 1 == stage.count:
            placement.check_overrides(self.name, "; trace=true lists them")

    def _schedule(self, graph: GraphOp, given: dict[str, int], session: Session) -> Scheduler:
        """Works on copies, so that a refusal leaves the graph as it was."""
        if point := resume_point(graph, self):
            scheduler = attempt(graph.clone, self, Sizes(point.shapes), point.strategy)
            if not scheduler.fits:
                raise refusal(scheduler)
            return scheduler

        def prepared() -> GraphOp:
            copy = graph.clone()
            self.placement().add_replicas(copy, self.replicas, session.ranks)
            prepare(copy)
            return copy

        if self.budget is not None:
            return fit(prepared(), self, given, session)
        sizes = default_sizes(graph, session.sizes | given, DEFAULT_LENGTH)
        return attempt(prepared, self, sizes, Strategy())
