"""The divisions that a graph's ops allow over one mesh axis."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from copy import copy

from ...base.errors import MeshwrightError
from ...base.shares import Shares
from ...ir.declined import Declined
from ...ir.factors import Role
from ...ir.graph import GraphOp
from ...ir.op import Op
from ..analysis.cuts import Cuts
from ..analysis.division import Division, layout_at
from ..analysis.region_facts import RegionFacts
from .annotations import describe, is_annotation
from .differences import expert_ops
from .local_ops import HasLocalForm


class AxisFacts(RegionFacts):
    """A graph about to be divided over one mesh axis. Ops of one form share their divisions."""

    shares: Shares = ()
    """The ranks' parts of what is divided, if they are not to be even."""

    def __init__(self, graph: GraphOp, mesh_axis: str) -> None:
        super().__init__(graph)
        self.mesh_axis, self.ranks = mesh_axis, graph.axes.get(mesh_axis, 1)
        self._divisions: dict[Hashable, Division | Declined] = {}
        placed = expert_ops(graph, mesh_axis)
        self.experts = {*placed, *(edge for edge in self.edges if edge.owner in placed)}
        for op in self.experts:
            if is_annotation(op, mesh_axis):
                message = f"{describe(op)}: ep-shard has placed it over {mesh_axis} already"
                raise MeshwrightError(message, op.place)
        self._factors.update(dict.fromkeys(self.experts))

    def with_ranks(self, ranks: int, shares: Shares = ()) -> AxisFacts:
        """The same facts for an axis of another size, which the graph need not have."""
        other = copy(self)
        other.ranks, other.shares, other._divisions = ranks, shares, {}
        return other

    def push(self, op: Op, index: int, held: Cuts, allowed: frozenset[Role]) -> Division:
        return self._divide(op, Division.push, allowed, index, held)

    def pull(self, op: Op, wanted: Mapping[int, Cuts], allowed: frozenset[Role]) -> Division:
        return self._divide(op, Division.pull, allowed, tuple(wanted.items()))

    def narrowed(self, op: Op, index: int) -> Cuts:
        """The least that an op which is not divided reads of an operand: a Slice skips some."""
        if (factors := self.factors(op)) is None or not op.has_trait(HasLocalForm):
            return ()
        layout = layout_at(factors.operands, index)
        return Division(op, factors, self.ranks).cuts_of(layout, narrow=True)

    def _divide(
        self, op: Op, method: Callable[..., Division], allowed: frozenset[Role], *request: Hashable
    ) -> Division:
        if (factors := self.factors(op)) is None:
            raise Declined("has no rule for dividing it", op, final=True)
        key = (id(factors), allowed, *request)
        if (known := self._divisions.get(key)) is None:
            if not op.has_trait(HasLocalForm):
                allowed &= {Role.PARALLEL, Role.REDUCED}
            try:
                known = method(Division(op, factors, self.ranks), *request, allowed)
            except Declined as error:
                known = Declined(error.reason, final=error.final)  # A traceback keeps frames alive.
            self._divisions[key] = known
        if isinstance(known, Declined):
            raise Declined(known.reason, op, final=known.final)
        return Division(op, known.factors, self.ranks, known.parts, known.needs, known.gives)
