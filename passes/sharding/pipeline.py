"""The frame of a sharding pass: everything but the choice of seeds."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from ...base.errors import MeshwrightError
from ...dialects.collective.ops import MeshOp
from ...ir.edit import merge_duplicates, remove_dead, replace
from ...ir.graph import MAX_RANKS, GraphOp, walk
from ...rewrite.passes import Pass, Session
from ..analysis.graph_facts import GraphFacts
from ..canonicalize import Canonicalize
from .annotations import annotate_by_name, is_annotation
from .hints.apply import Hints
from .hints.emit import describe
from .hints.file import format_hints
from .randomness import share_random_values
from .shard_collectives import cuts_of, insert_collectives
from .shard_localise import localise
from .shard_propagate import Policy, check_annotations, propagate
from .summary import totals, weight_bytes


@dataclass
class Seeds:
    """What a pass chose to divide, as lines for its summary and as data."""

    lines: list[str] = field(default_factory=list[str])
    facts: dict[str, Any] = field(default_factory=dict[str, Any])


@dataclass(frozen=True)
class ShardingPass(Pass):
    mesh_axis: ClassVar[str]
    policy: ClassVar[Policy]

    ranks: int | None = None
    divide: tuple[str, ...] = ()
    replicate: tuple[str, ...] = ()
    hints: Path | None = None

    def prepare(self, graph: GraphOp, session: Session) -> None:
        Canonicalize().run(graph, session)

    def seed(self, graph: GraphOp, session: Session) -> Seeds:
        """Annotate the graph."""
        raise NotImplementedError

    def finish(self, graph: GraphOp, session: Session) -> None:
        """Rewrite the local program."""

    @property
    def fuses_communication(self) -> bool:
        """Whether attention does its own communication, which hints call `replace`."""
        return False

    def fused(self) -> ShardingPass:
        """The same pass with `fuses_communication`, if it has such a form."""
        return self

    def run(self, graph: GraphOp, session: Session) -> None:
        hints = None if self.hints is None else Hints(self.hints, self.name)
        axis, ranks = self.mesh_axis, self._size(graph, session, hints)
        if self._is_local(graph):
            if ranks != (have := graph.axes[axis]):
                raise MeshwrightError(
                    f"{self.name}: the model is already divided over {have} ranks; "
                    f"start from the undivided model to get {ranks}"
                )
            session.remark(None, f"{self.name}: the model is already divided over {axis}")
            return
        annotate_by_name(graph, axis, self.divide, self.replicate)
        if ranks == 1:
            for op in graph.ops:
                if is_annotation(op, axis):
                    replace(op, op.operands)
            if axis in graph.axes:
                graph.add_mesh_axis(axis, 1)
            session.warn(None, f"{self.name} divided nothing: there is one rank")
            return
        graph.add_mesh_axis(axis, ranks)
        if graph.mesh.ranks > MAX_RANKS:
            raise MeshwrightError(f"{self.name}: {graph.mesh.ranks} ranks exceed {MAX_RANKS}")
        if session.emitted_hints is not None:
            fused = self.fuses_communication
            found = hints.data if hints else describe(GraphFacts(graph, axis), fused=fused)
            session.emitted_hints.append(format_hints(found))
        if hints is not None:
            hints.set_group(graph, ranks)
            hints.annotate(graph, axis, session)
        (self.fused() if hints and hints.wants_fusion else self).divide_graph(graph, session)

    def divide_graph(self, graph: GraphOp, session: Session) -> None:
        axis = self.mesh_axis
        self.prepare(graph, session)
        check_annotations(graph, axis, self.policy)
        before = max(weight_bytes(graph))
        seeds = self.seed(graph, session)
        self._stage("shard-seeds", graph, session)
        propagate(graph, axis, self.policy, session)
        self._stage("shard-propagate", graph, session)
        divided = any(cuts_of(result) for op in graph.ops for result in op.results)
        insert_collectives(graph, axis)
        self._stage("shard-collectives", graph, session)
        localise(graph, axis)
        if divided:
            share_random_values(graph, axis)
        self.finish(graph, session)
        merge_duplicates(graph.block)
        remove_dead(graph)
        lines, facts = totals(graph, axis, before)
        ranks = graph.axes[axis]
        session.facts[self.name] = {"ranks": ranks, **seeds.facts, **facts}
        if not divided:
            session.warn(None, f"{self.name} divided nothing: every rank runs the whole model")
            return
        graph.divided = (*graph.divided, axis)
        heading = f"{self.name} over {ranks} ranks:"
        session.summaries.append("\n  ".join([heading, *seeds.lines, *lines]))

    def _size(self, graph: GraphOp, session: Session, hints: Hints | None) -> int:
        ranks = session.ranks if self.ranks is None else self.ranks
        ranks = hints.ranks(ranks) if hints else ranks
        ranks = graph.axes.get(self.mesh_axis, 2) if ranks is None else ranks
        if not 1 <= ranks <= MAX_RANKS:
            raise MeshwrightError(f"{self.name}: ranks must be from 1 to {MAX_RANKS}, not {ranks}")
        return ranks

    def _is_local(self, graph: GraphOp) -> bool:
        """Whether the program is already one rank's view of this mesh axis."""
        axis = self.mesh_axis
        collectives = (op for op in walk(graph.block) if isinstance(op, MeshOp))
        marked = axis in graph.divided and axis in graph.axes
        return marked or any(op.attr("over") == axis for op in collectives)

    @staticmethod
    def _stage(name: str, graph: GraphOp, session: Session) -> None:
        if session.on_stage is not None:
            session.on_stage(name, graph)
