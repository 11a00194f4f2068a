"""The frame of a sharding pass, and its summary: everything but the choice of seeds."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from ...base.amounts import format_bytes
from ...base.dims import Dim, on_rank, product
from ...base.errors import MeshwrightError
from ...base.weights import Weight
from ...dialects.collective.ops import annotated_ranks, communicates
from ...ir.edit import replace
from ...ir.gaps import missing_shapes
from ...ir.graph import MAX_RANKS, GraphOp, walk
from ...rewrite.passes import Pass, Session
from ..canonicalize import Canonicalize
from ..fuse_experts import FuseExperts
from .annotations import ShardingPlan, annotate_by_name, annotations_in, leave_as_annotations
from .axis_facts import AxisFacts
from .hints.apply import Hints
from .hints.emit import describe
from .hints.file import format_hints
from .shard_collectives import ShardCollectives
from .shard_localise import ShardLocalise
from .shard_propagate import Policy, ShardPropagate, check_annotations
from .stage import begun_axes, is_finished


@dataclass(frozen=True)
class MeshPass(Pass):
    """Divides a model over one axis of the mesh."""

    divides = True

    over: str
    ranks: int | None = None

    def __post_init__(self) -> None:
        if not (self.over.isascii() and self.over.isidentifier()):
            raise MeshwrightError(
                f'{self.name}: over must be a name, such as tp, not "{self.over}"'
            )

    def axis_size(self, graph: GraphOp, session: Session, hints: Hints | None = None) -> int:
        ranks = session.ranks if self.ranks is None else self.ranks
        ranks = hints.ranks(ranks) if hints else ranks
        if ranks is None:
            ranks = graph.axes.get(self.over) or annotated_ranks(graph, self.over) or 2
        if not 1 <= ranks <= MAX_RANKS:
            raise MeshwrightError(f"{self.name}: ranks must be from 1 to {MAX_RANKS}, not {ranks}")
        return ranks

    def check_size_kept(self, graph: GraphOp, ranks: int) -> None:
        """For an axis that is in use already."""
        if ranks != (have := graph.axes.get(self.over, ranks)):
            raise MeshwrightError(
                f"{self.name}: the model is already divided over {have} ranks; "
                f"start from the undivided model to get {ranks}"
            )

    def add_axis(self, graph: GraphOp, ranks: int) -> None:
        graph.add_mesh_axis(self.over, ranks)
        if graph.mesh.ranks > MAX_RANKS:
            raise MeshwrightError(f"{self.name}: {graph.mesh.ranks} ranks exceed {MAX_RANKS}")


@dataclass(frozen=True)
class ShardingPass(MeshPass):
    """Chooses seeds and runs the stages. A graph that has been through some gets the rest."""

    reads_shardings = True
    policy: ClassVar[Policy]

    divide: tuple[str, ...] = ()
    replicate: tuple[str, ...] = ()
    hints: Path | None = None
    annotate: bool = False

    def check_annotatable(self, **layouts: bool) -> None:
        """Refuse to write annotations that would leave out a layout which was asked for."""
        for name, is_asked in layouts.items():
            if self.annotate and is_asked:
                raise MeshwrightError(
                    f"{self.name}: ONNX's annotations have no form for {name}; "
                    "give that option to the pass that reads them"
                )

    def prepare(self, graph: GraphOp, session: Session) -> None:
        Canonicalize().run(graph, session)
        FuseExperts(keep=("fixed-groups",), quiet=True).run(graph, session)

    def choose(self, facts: AxisFacts) -> ShardingPlan:
        """Decide what to divide, without changing the graph."""
        raise NotImplementedError

    def review(self, graph: GraphOp, plan: ShardingPlan, session: Session) -> None:
        """Judge what came of the plan, while types have shardings and shapes are global."""

    def collectives(self) -> ShardCollectives:
        """The stage that turns the changes of sharding into collectives."""
        return ShardCollectives(self.over)

    @property
    def fuses_communication(self) -> bool:
        """Whether attention does its own communication, which hints call `replace`."""
        return False

    def fused(self) -> ShardingPass:
        """The same pass with `fuses_communication`, if it has such a form."""
        return self

    def run(self, graph: GraphOp, session: Session) -> None:
        hints = None if self.hints is None else Hints(self.hints, self.name)
        axis, ranks = self.over, self.axis_size(graph, session, hints)
        resumes, finished = axis in begun_axes(graph), is_finished(self.name, graph, axis)
        if resumes or finished or axis in graph.experts:
            self.check_size_kept(graph, ranks)
        if finished:
            session.remark(None, f"{self.name}: the model is already divided over {axis}")
            return
        if not resumes:
            annotate_by_name(graph, axis, self.divide, self.replicate)
        if ranks == 1:
            for op in annotations_in(graph, axis):
                replace(op, op.operands)
            if axis in graph.axes:
                graph.add_mesh_axis(axis, 1)
            session.warn(None, f"{self.name} divided nothing: there is one rank")
            return
        if self.annotate and graph.mesh.ranks != graph.axes.get(axis, 1):
            raise MeshwrightError(f"{self.name}: annotate needs a model that is not yet divided")
        if graph.annotated not in (None, axis):
            raise MeshwrightError(f"{self.name}: the model is annotated over {graph.annotated}")
        graph.annotated = None
        self.add_axis(graph, ranks)
        if session.emitted_hints is not None:
            facts, by_sequence = AxisFacts(graph, axis), self.policy is Policy.SEQUENCE
            data = hints.data if hints else describe(facts, by_sequence, self.fuses_communication)
            session.emitted_hints.append(format_hints(data))
        if hints is not None and not resumes:
            hints.set_group(graph, ranks)
            hints.annotate(graph, axis, session)
        (self.fused() if hints and hints.wants_fusion else self)._divide(graph, session, resumes)

    def _divide(self, graph: GraphOp, session: Session, resumes: bool) -> None:
        axis, plan = self.over, ShardingPlan(self.over) if resumes else self._seed(graph, session)
        if self.annotate:
            ranks = graph.axes[axis]
            session.run_stage(ShardPropagate(axis, self.policy), graph)
            leave_as_annotations(graph, axis)
            heading = f"{self.name} annotated one model for {ranks} ranks:"
            session.summaries.append("\n  ".join([heading, *plan.summary]))
            return
        before = max(weight_bytes(graph))
        localise = ShardLocalise(axis, self.fuses_communication)
        for stage in (ShardPropagate(axis, self.policy), self.collectives(), localise):
            stage.run_over(graph, axis, session)  # `run` would scan the graph for its state again.
            session.end_stage(stage.name, graph)
            if isinstance(stage, ShardCollectives):
                self.review(graph, plan, session)
        if axis not in graph.divided:
            cause = missing_shapes(graph) or "every rank runs the whole model"
            session.warn(None, f"{self.name} divided nothing: {cause}")
            return
        heading = f"{self.name} over {graph.axes[axis]} ranks:"
        lines = [heading, *plan.summary, *totals(graph, axis, before)]
        session.summaries.append("\n  ".join(lines))

    def _seed(self, graph: GraphOp, session: Session) -> ShardingPlan:
        self.prepare(graph, session)
        check_annotations(graph, self.over, self.policy)
        plan = self.choose(AxisFacts(graph, self.over))
        plan.write(graph)
        for op, message in plan.remarks:
            session.remark(op, message)
        session.results.append(plan.report)
        session.end_stage("shard-seeds", graph)
        return plan


def weight_bytes(graph: GraphOp) -> list[int]:
    """The bytes of constants, remote ones included, on each rank."""
    bits: Counter[Dim] = Counter()
    for op in walk(graph.block):
        if "value" in op.attributes and isinstance(weight := op.attr("value"), Weight):
            bits[product(weight.shape) or 0] += weight.dtype.bits
    total: Dim = sum(count * width for count, width in bits.items())
    sizes = [on_rank(total, graph.mesh.position(rank)) for rank in range(graph.mesh.ranks)]
    return [size // 8 for size in sizes if isinstance(size, int)]


def totals(graph: GraphOp, mesh_axis: str, bytes_before: int) -> list[str]:
    """The closing lines of a summary."""
    sizes = weight_bytes(graph)
    calls = [op for op in walk(graph.block) if communicates(op) and op.attr("over") == mesh_axis]
    counts = Counter(op.name.removeprefix("collective.") for op in calls)
    low, high = format_bytes(min(sizes)), format_bytes(max(sizes))
    share = "none before"
    if bytes_before:
        share = f"{max(sizes) / bytes_before:.0%} of {format_bytes(bytes_before)}"
    lines = [
        f"weights per rank: {high if low == high else f'{low} to {high}'} ({share})",
        f"collectives: {', '.join(f'{n} {kind}' for kind, n in sorted(counts.items())) or 'none'}",
    ]
    divided = graph.ports_over(mesh_axis)
    if divided:
        more = f" and {len(divided) - 2} more" if len(divided) > 2 else ""
        lines.append(f"inputs and outputs held in parts: {', '.join(divided[:2])}{more}")
    return lines
