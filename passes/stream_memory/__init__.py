"""The `stream-memory` pass."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Final, Literal

from ...base.amounts import parse_bytes
from ...base.errors import MeshwrightError
from ...base.wording import did_you_mean
from ...ir.graph import MAX_RANKS, GraphOp
from ...rewrite.passes import Pass, Session
from .fitting import DEFAULT_LENGTH, default_sizes, fit, input_symbols
from .locations import Location, Placement, Setting, parse_overrides
from .report import collect_facts, summary, trace_table
from .requests import prepare
from .scheduling import Scheduler, Settings

_MOST_PHASES: Final = 1 << 16
_PLAN_FACTS: Final = ("budget", "peak", "activations", "weights", "resident", "moved", "shapes")


@dataclass(frozen=True)
class StreamMemory(Pass):
    """Keeps weights, training state and activations in remote memory until they are needed.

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

    budget: str | int | None = None
    shapes: tuple[str, ...] = ()
    prefetch: int = 1
    weights: tuple[str, ...] = ()
    activations: tuple[str, ...] = ()
    optimizer: tuple[str, ...] = ()
    accumulators: tuple[str, ...] = ()
    place: tuple[str, ...] = ()
    replicas: int | None = None
    over: str = "dp"
    phases: int = 0
    stages: int = 1
    schedule: Literal["interleaving", "batch", "batch-clustered-io"] | None = None
    recompute: bool = False
    trace: bool = False

    def __post_init__(self) -> None:
        try:
            self._settings(accumulates=False)
            self._given_shapes()
        except MeshwrightError as error:
            raise MeshwrightError(f"{self.name}: {error.message}") from None

    def _settings(self, accumulates: bool) -> Settings:
        for option, value, low, high in (
            ("prefetch", self.prefetch, 0, _MOST_PHASES),
            ("phases", self.phases, 0, _MOST_PHASES),
            ("stages", self.stages, 1, MAX_RANKS),
            ("replicas", 1 if self.replicas is None else self.replicas, 1, MAX_RANKS),
        ):
            if not low <= value <= high:
                raise MeshwrightError(f"{option} must be from {low} to {high}, not {value}")
        budget = None if self.budget is None else parse_bytes(self.budget)
        storage = "on-chip" if budget is None else "auto"
        classes = {
            role: Setting(Location(storage, preload=role != "optimizer")).updated(words)
            for role, words in (
                ("weight", self.weights),
                ("activation", self.activations),
                ("optimizer", self.optimizer),
                ("accumulator", self.accumulators),
            )
        }
        return Settings(
            Placement(classes, parse_overrides(self.place), accumulates),
            budget,
            self.prefetch,
            self.phases,
            self.stages,
            self.schedule,
            self.recompute,
            self.over,
        )

    def _given_shapes(self) -> dict[str, int]:
        found: dict[str, int] = {}
        for entry in self.shapes:
            if (match := re.fullmatch(r"(.+)[:=]([0-9]{1,12})", entry)) is None:
                raise MeshwrightError(f'cannot read "{entry}"; write shapes=batch:4,seq:512')
            found[match[1]] = int(match[2])
        return found

    def run(self, graph: GraphOp, session: Session) -> None:
        if any(op.name == "memory.buffer" for op in graph.ops):
            raise graph.error("it has a memory schedule already; start from the model without one")
        settings = self._settings(graph.accumulation > 1)
        given = self._check_shapes(graph)
        work = graph.clone()  # A refusal leaves the caller's graph as it was.
        self._add_replicas(work, settings, session)
        prepare(work)
        if settings.budget is None:
            sizes = default_sizes(work, session.sizes | given, DEFAULT_LENGTH)
            scheduler = Scheduler(work, settings, sizes, session)
            scheduler.place()
            scheduler.write()
        else:
            scheduler = fit(work, settings, given, session)
        chosen = (session.sizes | given).items()
        self._report(scheduler, session, defaulted=not scheduler.sizes.known.items() <= chosen)
        graph.attributes = scheduler.graph.attributes
        graph.regions[0].erase_block(0, safe_erase=False)
        scheduler.graph.regions[0].move_blocks(graph.regions[0])

    def _check_shapes(self, graph: GraphOp) -> dict[str, int]:
        given, known = self._given_shapes(), input_symbols(graph)
        for name in given.keys() - set(known):
            hint = did_you_mean(name, known, f"; it has {', '.join(known) or 'none'}")
            raise MeshwrightError(f'{self.name}: no input has a size named "{name}"{hint}')
        return given

    def _add_replicas(self, graph: GraphOp, settings: Settings, session: Session) -> None:
        axes, placement = graph.axes, settings.placement
        located = [*placement.classes.values(), Setting().updated(placement.overrides.values())]
        shards = any(setting.location.sharded for setting in located)
        replicas = self.replicas or (session.ranks if shards and not axes else None)
        if replicas is not None and axes.get(self.over, replicas) != replicas:
            raise graph.error(
                f'the mesh axis "{self.over}" has {axes[self.over]} ranks, not {replicas}'
            )
        if replicas is not None:
            graph.add_mesh_axis(self.over, replicas)

    def _report(self, scheduler: Scheduler, session: Session, defaulted: bool) -> None:
        placement = scheduler.settings.placement
        for key in placement.overrides.keys() - placement.used:
            raise MeshwrightError(
                f'{self.name}: the override "{key}" matches no tensor; trace=true lists them'
            )
        if self == StreamMemory():
            session.remark(None, "nothing is streamed; give a budget, or weights=off-chip")
        facts = session.facts[self.name] = collect_facts(scheduler)
        kept = {key: facts[key] for key in _PLAN_FACTS if facts[key] is not None}
        scheduler.graph.set_attr("memory", kept)
        session.summaries.append(summary(facts, defaulted))
        if self.trace:
            session.summaries.append(trace_table(scheduler))
