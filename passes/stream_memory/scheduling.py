"""One attempt at a schedule: the stages of `stream-memory` in order, and then the transfers."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, cast

from msgspec import Struct, convert, structs

from ...base.errors import MeshwrightError
from ...dialects.memory.ops import GatherShardsOp
from ...dialects.memory.slots import slot_of_ops
from ...ir.graph import GraphOp
from ...rewrite.passes import Pass, Session
from ...rewrite.pipeline import format_pass
from ..analysis.footprint import measure
from ..analysis.sizes import Sizes
from .assign_phases import AssignPhases
from .cut_ops import CutOps
from .draft import RESUME_POINT, Bytes, Draft, PhaseCount, RankCount, StreamingStage
from .recompute import Recompute
from .residency import REACH, Allocator, ResidentInterval, Uses, plan_intervals
from .shard_state import ShardState
from .tensors import Location, Override, Placement, Tensor, Words, activations
from .timeline import Timeline
from .transfers import Writer
from .views import share_views

Copier: TypeAlias = Callable[[], GraphOp]
"""Gives a new copy of the graph for each attempt."""


class SymbolSize(str):
    noun = "NAME:SIZE"

    def __init__(self, text: str) -> None:
        if (match := re.fullmatch(r"(.+)[:=]([0-9]{1,12})", text)) is None:
            raise MeshwrightError(f'cannot read "{text}"; write shapes=batch:4,seq:512')
        self.symbol, self.size = match[1], int(match[2])


@dataclass(frozen=True)
class Options(Pass):
    """Those of `stream-memory`."""

    budget: Bytes | None = None
    shapes: tuple[SymbolSize, ...] = ()
    prefetch: PhaseCount = 1
    weights: tuple[Words, ...] = ()
    activations: tuple[Words, ...] = ()
    optimizer: tuple[Words, ...] = ()
    accumulators: tuple[Words, ...] = ()
    place: tuple[Override, ...] = ()
    replicas: RankCount | None = None
    over: str = "dp"
    phases: PhaseCount = 0
    stages: RankCount = 1
    schedule: Literal["interleaving", "batch", "batch-clustered-io"] | None = None
    recompute: bool = False
    trace: bool = False

    def placement(self) -> Placement:
        classes = {"weight": self.weights, "optimizer": self.optimizer}
        classes |= {"activation": self.activations, "accumulator": self.accumulators}
        storage = "on-chip" if self.budget is None else "auto"
        return Placement(storage, classes, self.place, self.over)


class Strategy(Struct, frozen=True, omit_defaults=True):
    """How finely a graph is divided for a budget: the options of cut-ops and assign-phases."""

    largest: int | None = None
    loads: int | None = None
    working_set: int | None = None
    margin: int = 0
    """Bytes of the budget to leave alone."""


class ResumePoint(Struct, frozen=True):
    """What a stage's dump holds beside the ops: the choices made on the original graph."""

    pipeline: str
    after: Literal["cut-ops", "shard-state", "assign-phases", "recompute"]
    strategy: Strategy
    shapes: dict[str, int]
    stages: int
    cuts: dict[str, int]
    locations: dict[str, Location]


def resume_point(graph: GraphOp, options: Options) -> ResumePoint | None:
    if (stored := graph.attr(RESUME_POINT)) is None:
        return None
    way_out = f"remove the attribute `{RESUME_POINT}` to start afresh"
    try:
        point = convert(stored, ResumePoint, strict=False)
    except ValueError as error:
        raise graph.error(f"cannot resume: {error}; {way_out}") from None
    if point.pipeline != format_pass(options):
        raise graph.error(f"this is a stage's dump; resume it with {point.pipeline}, or {way_out}")
    return point


class Scheduler(Draft):
    """Edits a graph from `source`: first `place`, and then, if the least need fits, `write`."""

    def __init__(self, source: Copier, options: Options, sizes: Sizes, strategy: Strategy) -> None:
        super().__init__(source(), options.placement(), sizes, Session())
        self.source, self.options, self.strategy = source, options, strategy
        self.uses: dict[Tensor, Uses] = {}
        self.intervals: dict[Tensor, list[ResidentInterval]] = {}
        self.gathers: dict[Tensor, set[int]] = {}
        """The slots that each tensor is gathered for."""
        self.allocator: Allocator | None = None
        self.need = 0
        """The least budget for this strategy."""
        self.stages: list[StreamingStage] = [
            CutOps(strategy.largest),
            ShardState(),
            AssignPhases(options.phases, options.stages, strategy.loads, strategy.working_set),
            Recompute(options.recompute),
        ]
        if point := resume_point(self.graph, options):
            self._resume(point)

    def _resume(self, point: ResumePoint) -> None:
        done = self.stages[: [stage.name for stage in self.stages].index(point.after) + 1]
        self.stages, self.cuts = self.stages[len(done) :], point.cuts
        self.graph.set_attr(RESUME_POINT, None)
        self.placement.unused.clear()
        order = {name: index for index, name in enumerate(point.locations)}
        self.tensors.sort(key=lambda tensor: order.get(tensor.name, 0))
        for tensor in self.tensors:
            tensor.location = point.locations.get(tensor.name, tensor.location)
        if any(isinstance(stage, AssignPhases) for stage in done):
            self.take_loss()
            self.timeline = Timeline.take(self.graph, point.stages)

    def dump_stages(self, session: Session) -> None:
        """Repeat the attempt up to each stage, so that the search itself dumps nothing."""
        if session.on_stage is None:
            return
        for count, last in enumerate(self.stages, 1):
            again = Scheduler(self.source, self.options, self.sizes, self.strategy)
            for stage in self.stages[:count]:
                stage.edit(again)
            again.write_back()
            locations = {tensor.name: tensor.location for tensor in again.tensors}
            chosen = (self.strategy, self.sizes.known, again.timeline.stages, again.cuts, locations)
            point = ResumePoint(format_pass(self.options), cast("Any", last.name), *chosen)
            again.graph.set_attr(RESUME_POINT, point)
            session.on_stage(last.name, again.graph)

    @property
    def fits(self) -> bool:
        return self.options.budget is None or self.need <= self.options.budget

    def place(self) -> None:
        """Give each op a slot and each tensor a location."""
        graph, has_budget = self.graph, self.options.budget is not None
        for stage in self.stages:
            stage.edit(self)
        share_views(graph, self.timeline.of, 0 if has_budget else REACH)
        self.tensors.extend(self.locate(activations(graph)))
        self.uses = {t: Uses.of(t, self.timeline) for t in self.tensors if t.location.is_remote}
        if has_budget:
            self.allocator = Allocator(graph, self.timeline, self.uses, self.sizes)
            self.need = self.allocator.peak + self.strategy.margin

    def write(self) -> None:
        """Insert the transfers and order the ops."""
        timeline, options, budget = self.timeline, self.options, self.options.budget
        if self.allocator is None or budget is None:
            self.intervals = {t: plan_intervals(t, uses, timeline) for t, uses in self.uses.items()}
        else:
            self.intervals = self.allocator.spend(budget - self.strategy.margin, options.prefetch)
        writer = Writer(self.graph, timeline, overwrite=budget is None)
        for tensor, intervals in self.intervals.items():
            ops = (use.operation for use in tensor.uses())
            gathers = [op for op in ops if isinstance(op, GatherShardsOp)]
            self.gathers[tensor] = {timeline.index[timeline.of[op]] for op in gathers}
            writer.add(tensor, intervals)
            if budget is None:
                writer.preload_gathers(tensor, gathers)
        default = "interleaving" if budget is None else None
        writer.finish(options.schedule or default, self.annotations.by_op("priority"))


def attempt(source: Copier, options: Options, sizes: Sizes, strategy: Strategy) -> Scheduler:
    """A scheduler that has either written its schedule, or does not fit."""
    while True:
        scheduler = Scheduler(source, options, sizes, strategy)
        scheduler.place()
        if not scheduler.fits:
            return scheduler
        scheduler.write()
        if options.budget is None:
            return scheduler
        peak = max(measure(scheduler.graph, slot_of_ops(scheduler.graph), sizes).held())
        if peak <= options.budget:
            return scheduler
        # A schedule's order can hold more than the allocator reckoned with.
        strategy = structs.replace(strategy, margin=2 * strategy.margin + peak - options.budget)
