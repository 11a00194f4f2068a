"""Facts about a graph that reach into If, Loop and Scan.

Their edges (`ir/regions.py`) tie together the values that are handed on, such as a loop's first
state, its argument, its next state and its result. An edge reads as an op with a row, so seeds and
propagation see one flat list.
"""

from __future__ import annotations

from collections.abc import Iterator

from xdsl.ir import Block, SSAValue

from ...ir.graph import GraphOp, block_ops
from ...ir.op import Op
from ...ir.query import users
from ...ir.regions import Edge, Slot, edges_of
from .graph_facts import GraphFacts


class RegionFacts(GraphFacts):
    """Sees an op with regions as the ops inside them, joined to the rest by its edges.

    So an analysis of straight code needs no case for regions. A loop's carried edge is listed
    before the body and again after it, and its `order` is the first of the two.
    """

    def __init__(self, graph: GraphOp) -> None:
        super().__init__(graph, list(_in_order(graph.block)))
        self.edges = [op for op in self.order if isinstance(op, Edge)]
        self._sources: dict[SSAValue, Edge] = {v: e for e in self.edges for v in e.results}
        self._readers = {s: (e, i) for e in self.edges for i, s in enumerate(e.slots)}
        self._idle = {slot for edge in self.edges for slot in edge.idle}

    def reads(self, value: SSAValue) -> list[tuple[Op, int]]:
        reads = super().reads(value)
        if not self.edges:
            return reads
        return [self._readers.get(Slot(*read), read) for read in reads if read not in self._idle]

    def users(self, value: SSAValue) -> list[Op]:
        """Each op or edge that reads `value`, once."""
        return list({op: None for op, _ in self.reads(value)}) if self.edges else users(value)

    def top_producer(self, value: SSAValue) -> Op | None:
        return self._sources.get(value) or super().top_producer(value)

    def is_exit(self, op: Op) -> bool:
        """Whether the op only hands values on, out of the graph or through a region's border."""
        return op is self.graph.terminator or (isinstance(op, Edge) and bool(op.results))


def _in_order(block: Block) -> Iterator[Op]:
    for op in block_ops(block):
        if not (op.regions and (edges := edges_of(op))):
            yield op
            continue
        yield from (edge for edge in edges if edge.enters)
        for region in op.regions:
            yield from list(_in_order(region.block))[:-1]
        yield from (edge for edge in edges if edge.is_carried or not edge.enters)
