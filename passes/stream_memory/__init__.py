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
    With `budget` it tries finer and finer cuts and phases until a schedule fits. What is left of
    the budget goes to keeping activations, prefetching, keeping weights between their uses, and
    resident weights, in that order.

    Without a budget, uses at most two phases apart share one load. The backward work of phase p of
    N runs in phase 2N - 2 - p.

    A dump of a stage has the attribute `streaming`, with the choices so far. The same options
    resume it, and others are refused until that attribute is removed.

    budget: the memory of each rank. 512MiB, 512M and 0.5g count in 1024s, and 512MB in thousands.
    shapes: the sizes at which activations count, as in batch:4,seq:512; by default those of
        --inputs. Failing that, a batch is 1 and any other size 128, halved until activations take
        at most a quarter of the budget.
    prefetch: how many phases ahead a load may start.
    weights, activations, optimizer, accumulators: the [location](streaming.md#locations) of that
        class of tensors.
    place: locations by name or pattern, with their words joined by +.
    replicas: the size of the mesh axis that tensors are sharded across.
    over: its name.
    phases: the number of forward phases, of about equal weights. `memory.phase` markers override
        it.
    stages: the number of devices that take turns. The runtime runs them all on one.
    schedule: the order in a phase. interleaving holds least, since it updates one weight at a time;
        batch does each kind of work for all weights; batch-clustered-io also starts loads before
        the compute. The default is interleaving, or under a budget loads first and stores last.
    recompute: repeat forward ops in the backward pass.
    trace: print in which phase each tensor is produced (P), loaded (L), gathered (G), stored (S)
        and live (A).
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
