"""The `ep-shard` pass."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass
from typing import Literal

from xdsl.ir import SSAValue

from ...base.dims import symbols
from ...base.errors import MeshwrightError
from ...base.shares import Shares, ranks_for
from ...ir.declined import Declined
from ...ir.edit import merge_duplicates, remove_dead
from ...ir.gaps import missing_shapes
from ...ir.graph import GraphOp, input_symbols, values_of
from ...ir.types import type_of
from ...ir.xdsl_internals import set_type
from ...rewrite.passes import Session
from ..analysis.cost import Costs
from ..analysis.graph_facts import GraphFacts
from ..canonicalize import Canonicalize
from ..fuse_experts import FuseExperts
from ..sharding.agreement import share_random_values
from ..sharding.differences import differing_values, differs_over, expert_ops
from ..sharding.pipeline import MeshPass, totals, weight_bytes
from ..sharding.shard_collectives import place_reductions
from ..sharding.stage import held_as, is_finished
from .blocks import ExpertBlock, find_blocks
from .forms import AllToAllForm, Form, GatherForm
from .placement import Placer, place
from .report import ExpertsNote, ExpertsReport


@dataclass(frozen=True)
class EpShard(MeshPass):
    """Puts whole experts on the ranks of a mesh axis (expert parallelism).

    Each rank gets consecutive experts, and spare ones go to the ranks that hold least. No token is
    ever dropped, so an all-to-all is padded to the most that could be sent. A block with fewer
    experts than ranks stays whole, with a remark.

    Where all ranks have the same tokens, a block of experts ends in one all-reduce. `tp-shard` may
    follow on the same axis, and `cp-shard` may come first on it.

    over: the mesh axis.
    ranks: the axis's size; by default --ranks, else the module's mesh, else 2.
    exchange: where ranks hold different tokens, gather them all, or send each to its experts only.
    shares: a number for each rank, as in 2,1,1, in proportion to which it gets experts.
    """

    name = "ep-shard"

    over: str = "ep"
    exchange: Literal["gather", "all-to-all"] = "gather"
    shares: Shares = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "ranks", ranks_for(self.name, self.shares, self.ranks))

    def run(self, graph: GraphOp, session: Session) -> None:
        axis, ranks = self.over, self.axis_size(graph, session)
        is_divided = is_finished(self.name, graph, axis)
        if graph.seeded:
            raise MeshwrightError(f"{self.name}: the model is half divided; finish that first")
        if is_divided or axis in graph.experts:
            self.check_size_kept(graph, ranks)
        if axis in graph.experts:
            session.remark(None, f"{self.name}: the experts are already placed over {axis}")
        elif ranks == 1:
            session.warn(None, f"{self.name} divided nothing: there is one rank")
        else:
            self.add_axis(graph, ranks)
            Canonicalize().run(graph, session)
            FuseExperts(quiet=True).run(graph, session)
            self._divide(graph, session, is_divided)

    def _divide(self, graph: GraphOp, session: Session, is_divided: bool) -> None:
        axis, facts, before = self.over, GraphFacts(graph), max(weight_bytes(graph))
        differing = differing_values(graph, axis) if is_divided else set[SSAValue]()
        placer = Placer(Costs(facts), axis, self.shares or (1,) * graph.axes[axis])
        blocks = find_blocks(facts, differing)
        work: list[tuple[Form, dict[SSAValue, SSAValue]]] = []
        for block in blocks:
            try:
                form = self._form(graph, block, placer, differing)
            except Declined as error:
                session.remark(block.matmuls[-1], f"every rank keeps these experts: {error}")
                continue
            tables = {value: block.table_of(value, facts) for value in block.entries()}
            work.append((form, {v: t for v, t in tables.items() if t and t not in differing}))
        if not work:
            cause = "no block of experts can be divided" if blocks else "it found no routed experts"
            session.warn(None, f"{self.name} divided nothing: {missing_shapes(graph) or cause}")
            return
        matmuls = [op.label for op in facts.weight_index]
        report = ExpertsReport(axis, [_note(form) for form, _ in work], matmuls)
        for form, tables in work:
            place(form.block, form, tables)
        merge_duplicates(graph.block)
        remove_dead(graph)
        graph.experts = (*graph.experts, axis)
        if not is_divided:
            place_reductions(graph, axis, expert_ops(graph, axis))
            for value in values_of(graph):  # Shapes are local already, so no type says "partial".
                if type_of(value).sharding:
                    set_type(value, held_as(value, axis, ()))
            share_random_values(graph, axis)
        elif axis not in graph.divided:
            graph.divided = (*graph.divided, axis)
        if self.exchange != "gather" and all(type(form) is Form for form, _ in work):
            session.remark(None, f"{self.name}: no exchange is needed: all ranks have all tokens")
        session.results.append(report)
        heading = f"{self.name} over {graph.axes[axis]} ranks:"
        lines = [heading, *report.summary(), *totals(graph, axis, before)]
        session.summaries.append("\n  ".join(lines))

    def _form(
        self, graph: GraphOp, block: ExpertBlock, placer: Placer, differing: set[SSAValue]
    ) -> Form:
        axis, count = self.over, block.count
        if any(op.w in differing for op in block.matmuls):
            raise Declined(f"each is already divided over {axis}; put {self.name} first")
        if not isinstance(count, int) or count < graph.axes[axis]:
            raise Declined(f"{count} experts cannot be shared out among {graph.axes[axis]} ranks")
        if differing.isdisjoint(block.entries()):
            return Form(block, placer.owners(block, count), differing)
        if differs_over(block.rows, axis) or not _follows_from_inputs(graph, symbols(block.rows)):
            raise Declined("the ranks may hold different numbers of tokens")
        kind = GatherForm if self.exchange == "gather" else AllToAllForm
        return kind(block, placer.owners(block, count), differing)


def _follows_from_inputs(graph: GraphOp, names: Set[str]) -> bool:
    return names <= set(input_symbols(graph))


def _note(form: Form) -> ExpertsNote:
    names = [op.label for op in form.block.matmuls]
    return ExpertsNote(names[-1], names, form.owners.counts, form.name)
