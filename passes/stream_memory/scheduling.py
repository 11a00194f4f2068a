"""The stages of `stream-memory`, in order, on one graph."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from ...dialects.memory import slot_of_ops
from ...ir.graph import GraphOp
from ...ir.op import Op
from ...rewrite.passes import Session
from ..analysis.footprint import Sizes, measure
from .budget import Allocator, Limits, divide
from .cutting import cut_oversized
from .locations import Placement
from .order import update_early
from .phases import Timeline, assign_phases, recompute
from .replicas import shard_tensors
from .requests import Annotations, Request, take_annotations, take_requests
from .residency import REACH, ResidentInterval, UseFinder, Uses, plan_stays
from .shard_ops import shard_ops
from .tensors import Tensor, activations, locate, persistent_tensors
from .transfers import Writer
from .views import rebuild_views, share_views


@dataclass(frozen=True)
class Settings:
    """The pass's options, once read."""

    placement: Placement
    budget: int | None
    prefetch: int
    phases: int
    stages: int
    schedule: str | None
    recompute: bool
    over: str


@dataclass(frozen=True)
class Strategy:
    """How finely a graph is divided for a budget."""

    largest_op: int | None = None
    """Ops whose weights take more bytes are cut."""
    limits: Limits | None = None
    """None where the user gives the phases."""
    margin: int = 0
    """Bytes of the budget to leave alone."""


@dataclass
class Scheduler:
    """Edits `graph`. `place` comes first, and then, if the least need fits, `write`."""

    graph: GraphOp
    settings: Settings
    sizes: Sizes
    session: Session
    strategy: Strategy = field(default_factory=Strategy)
    cuts: dict[str, int] = field(default_factory=dict[str, int])
    tensors: list[Tensor] = field(default_factory=list[Tensor])
    """Every tensor that has a class, remote or not."""
    uses: dict[Tensor, Uses] = field(default_factory=dict[Tensor, Uses])
    stays: dict[Tensor, list[ResidentInterval]] = field(
        default_factory=dict[Tensor, list[ResidentInterval]]
    )
    gathers: dict[Tensor, set[int]] = field(default_factory=dict[Tensor, set[int]])
    """The slots that each tensor is gathered for."""
    timeline: Timeline = field(default_factory=lambda: Timeline([], {}))
    annotations: Annotations = field(default_factory=Annotations)
    allocator: Allocator | None = None

    def place(self) -> int:
        """Give each op a slot and each tensor a location. Return the least budget that needs."""
        graph, settings = self.graph, self.settings
        self.annotations = take_annotations(graph, self.session)
        self.tensors = self._locate(persistent_tensors(graph))
        if self.strategy.largest_op is not None:
            self._cut(self.strategy.largest_op)
        self._shard()
        rebuild_views(graph)
        requests = take_requests(graph)
        self.timeline = self._assign(requests)
        if settings.recompute or self.annotations.recompute:
            backward = {op for op, request in requests.items() if request.after_loss}
            recompute(
                graph, self.timeline, backward, self.annotations.recompute, settings.recompute
            )
        share_views(graph, self.timeline.of, REACH if settings.budget is None else 0)
        self.tensors += self._locate(activations(graph))
        find_uses = UseFinder(self.timeline)
        self.uses = {t: find_uses(t) for t in self.tensors if t.location.is_remote}
        if settings.budget is None:
            return 0
        self.allocator = Allocator(graph, self.timeline, self.uses, self.sizes)
        return self.allocator.peak

    def _locate(self, tensors: list[Tensor]) -> list[Tensor]:
        replicas = self.graph.axes.get(self.settings.over, 1)
        placement, annotated = self.settings.placement, self.annotations.locations
        for tensor in tensors:
            locate(tensor, placement, annotated, self.sizes, replicas, self.session)
        return tensors

    def _cut(self, limit: int) -> None:
        """The pieces of a weight take its location."""
        known = {tensor.value: tensor for tensor in self.tensors}
        wholes = {tensor.op.attr("value"): tensor for tensor in self.tensors}
        streamed = {t.op for t in self.tensors if t.location.storage != "on-chip"}
        self.cuts = cut_oversized(self.graph, streamed, self.sizes, limit)
        self.tensors = [known.get(t.value, t) for t in persistent_tensors(self.graph)]
        for piece in self.tensors:
            if piece.value not in known and (whole := wholes.get(piece.op.attr("value").source)):
                piece.location, piece.reason = whole.location, whole.reason

    def _shard(self) -> None:
        """Replicated tensor sharding. The markers are in place, and nothing has a slot yet."""
        if any(tensor.location.sharded for tensor in self.tensors):
            shard_tensors(self.graph, self.tensors, self.settings.over)
            shard_ops(self.graph, self.settings.over)

    def _assign(self, requests: Mapping[Op, Request]) -> Timeline:
        graph, settings, limits = self.graph, self.settings, self.strategy.limits
        if limits is None:
            return assign_phases(graph, requests, settings.phases, settings.stages, self.sizes)
        update_early(graph, requests)
        streamed = {v for t in self.tensors if t.location.is_remote for v in t.versions}
        return divide(graph, requests, streamed, self.sizes, limits)

    def write(self) -> int:
        """Insert the transfers and order the ops. Return the peak."""
        graph, settings, timeline = self.graph, self.settings, self.timeline
        if self.allocator is None or settings.budget is None:
            self.stays = {t: plan_stays(t, uses, timeline) for t, uses in self.uses.items()}
        else:
            room = settings.budget - self.strategy.margin
            self.stays = self.allocator.spend(room, settings.prefetch)
        writer = Writer(graph, timeline, overwrite=settings.budget is None)
        for tensor, stays in self.stays.items():
            ops = (use.operation for use in tensor.uses())
            gathers = [op for op in ops if isinstance(op, Op) and op.name == "memory.gather"]
            self.gathers[tensor] = {writer.index[timeline.of[op]] for op in gathers}
            writer.add(tensor, stays)
            if settings.budget is None:
                writer.preload_gathers(tensor, gathers)
        default = "interleaving" if settings.budget is None else None
        writer.finish(settings.schedule or default, self.annotations.priorities)
        return max(measure(graph, slot_of_ops(graph), self.sizes).held())
