"""The `tp-shard` pass."""

from __future__ import annotations

from dataclasses import dataclass

from ...ir.graph import GraphOp
from ...rewrite.passes import Session
from ..analysis.division import ANY_ROLE
from ..analysis.graph_facts import GraphFacts
from ..sharding.pipeline import Seeds, ShardingPass
from ..sharding.shard_propagate import Policy
from .report import explain, summarise
from .seeds import choose_regions


@dataclass(frozen=True)
class TpShard(ShardingPass):
    """Divides the weights over the mesh axis `tp` (tensor parallelism).

    ranks: the axis's size; by default --ranks, else the module's mesh, else 2.
    divide: tensors to divide, each as NAME:AXIS; a name may have * and ?.
    replicate: tensors to keep whole, by name.
    hints: a Polygraphy hints file to obey.
    vocabulary: also divide the embedding and the output head.
    """

    name = "tp-shard"
    mesh_axis = "tp"
    policy = Policy(roles=ANY_ROLE, needs_first=True, expects_gathers=False, divide_interface=True)

    vocabulary: bool = True

    def seed(self, graph: GraphOp, session: Session) -> Seeds:
        program = GraphFacts(graph, self.mesh_axis)
        regions, reasons = choose_regions(program, vocabulary=self.vocabulary)
        seeds = summarise(program, regions)
        seeds.facts["whole"] = explain(program, regions, reasons, session)
        for region in regions:
            region.annotate()
        return seeds
