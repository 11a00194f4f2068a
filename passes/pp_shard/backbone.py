"""Tells the ops that run on one stage from those that each stage repeats for itself."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeAlias

from xdsl.ir import SSAValue

from ...base.weights import Weight
from ...dialects.memory.ops import PlaceOp
from ...ir.core_ops import ConstantOp
from ...ir.graph import GraphOp, nested_ops
from ...ir.op import Op
from ...ir.stages import decoder_ports
from ...ir.traits import is_repeatable
from ...ir.types import stated_dims
from ..analysis.cost import Costs
from ..analysis.graph_facts import GraphFacts
from .known_sizes import SizeSources

Source: TypeAlias = Op | SSAValue | Weight
"""An op of the backbone, an input, or a weight."""


class Backbone:
    """The products of a graph, the lookups that feed them, and all that follows from those.

    The other ops make weights ready, or derive masks, positions and rotary tables from the inputs.
    That is cheap, so their results never pass between stages.
    """

    def __init__(self, graph: GraphOp) -> None:
        self.graph, self.facts = graph, GraphFacts(graph)
        self.costs = Costs(self.facts)
        body = self.facts.ops[:-1]
        self.sizes = SizeSources(graph)
        self.maker: dict[SSAValue, Op] = {value: op for op in body for value in op.results}
        self.reads = {op: self._outer_reads(op) for op in body}
        self.products = {op for op in body if self._is_product(op)}
        """Matmuls, convolutions and attention, and ops that hold one in a region."""
        if not self.products:
            self.products = {op for op in body if self.costs.work(op)}
        members = self._downstream(
            {*self.products, *self._lookups(), *(op for op in body if not _can_repeat(op))}
        )
        self.sources: dict[Op, frozenset[Source]] = {}
        """What each op needs, directly or through ops outside the backbone."""
        for op in body:
            self.sources[op] = self._sources(op, members)
        self.ops = self._in_order([op for op in body if op in members])
        self.position = {op: index for index, op in enumerate(self.ops)}
        self.states = ports.generation.states if (ports := decoder_ports(graph)) else ()

    def _outer_reads(self, op: Op) -> list[SSAValue]:
        block = self.graph.block
        return [value for value in op.reads() if value in self.maker or value.owner is block]

    def _is_product(self, op: Op) -> bool:
        if op.regions:
            return any(map(self._is_product, nested_ops(op)))
        # The outer product of positions and frequencies has one term for each result.
        return bool(op.results) and self.costs.work(op) > self.costs.sizes.elements(op.results[0])

    def _makers(self, op: Op) -> list[Op]:
        return [self.maker[value] for value in self.reads[op] if value in self.maker]

    def _downstream(self, roots: Iterable[Op]) -> set[Op]:
        reached = set(roots)
        for op in self.reads:
            if not reached.isdisjoint(self._makers(op)):
                reached.add(op)
        return reached

    def _lookups(self) -> list[Op]:
        """The ops that read a table on the way from the inputs to a first product: embeddings."""
        later, static = self._downstream(self.products), self.facts.static
        needed = {op for op in self.products if later.isdisjoint(self._makers(op))}
        for op in reversed(self.reads):
            if op in needed:
                needed.update(self._makers(op))
        return [
            op
            for op in needed
            if not static.issuperset(op.results)
            and not isinstance(op, PlaceOp)
            and any(value in static and _is_table(value) for value in self.reads[op])
        ]

    def _sources(self, op: Op, members: set[Op]) -> frozenset[Source]:
        found: set[Source] = {value for value in self.reads[op] if value not in self.maker}
        for maker in (*self._makers(op), *self.sizes.makers_for(op)):
            found.update([maker] if maker in members else self.sources[maker])
        found.update(each.weight for each in (op, *nested_ops(op)) if isinstance(each, ConstantOp))
        return frozenset(found)

    def _in_order(self, ops: list[Op]) -> list[Op]:
        """The graph's order, with two changes that shorten the lives of values.

        What is at most one product away from the inputs waits for its first reader, as the keys
        of cross-attention should. What leads to no further product runs at once, as the updates of
        caches should.
        """
        needs = {op: [each for each in self.sources[op] if isinstance(each, Op)] for op in ops}
        depth: dict[Op, int] = {}
        for op in ops:
            depth[op] = max(map(depth.__getitem__, needs[op]), default=0) + (op in self.products)
        place = {op: index for index, op in enumerate(ops)}
        first_read: dict[Op, int] = {}
        for op in reversed(ops):
            if op in first_read and depth[op] <= 1:
                place[op] = first_read[op]
            for each in needs[op] if op in first_read or op in self.products else ():
                first_read[each] = min(first_read.get(each, len(ops)), place[op])
        for op in ops:
            if op not in first_read and op not in self.products:
                place[op] = max(map(place.__getitem__, needs[op]), default=place[op])
        return sorted(ops, key=place.__getitem__)


def _can_repeat(op: Op) -> bool:
    if op.regions:
        return "::" not in op.kind and all(
            e.kind == "return" or _can_repeat(e) for e in nested_ops(op)
        )
    return is_repeatable(op) or isinstance(op, PlaceOp)


def _is_table(value: SSAValue) -> bool:
    return sum(dim != 1 for dim in stated_dims(value)) > 1
