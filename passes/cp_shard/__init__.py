"""The `cp-shard` pass."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from ...ir.graph import GraphOp
from ...rewrite.passes import Session, find_pass
from ..analysis.division import LOCAL_ROLES
from ..analysis.graph_facts import GraphFacts
from ..sharding.pipeline import Seeds, ShardingPass
from ..sharding.sequence import find_sequence
from ..sharding.shard_propagate import Policy
from .strategies import annotate_sequence, fuse_gathers


@dataclass(frozen=True)
class CpShard(ShardingPass):
    """Divides the sequence over the mesh axis `cp` (context parallelism).

    ranks: the axis's size; by default --ranks, else the module's mesh, else 2.
    divide: tensors whose sequence axis to divide, each as NAME:AXIS; a name may have * and ?.
    replicate: tensors to keep whole, by name.
    hints: a Polygraphy hints file to obey.
    strategy: gather (K and V), ulysses (all-to-all over heads) or tensorrt (its nb_rank Attention).
    """

    name = "cp-shard"
    mesh_axis = "cp"
    policy = Policy(
        roles=LOCAL_ROLES, needs_first=False, expects_gathers=True, divide_interface=False
    )

    strategy: Literal["gather", "ulysses", "tensorrt"] = "gather"

    @property
    def fuses_communication(self) -> bool:
        return self.strategy == "tensorrt"

    def fused(self) -> CpShard:
        return replace(self, strategy="tensorrt")

    def prepare(self, graph: GraphOp, session: Session) -> None:
        super().prepare(graph, session)
        if self.strategy != "gather":
            find_pass("fuse-attention")().run(graph, session)

    def seed(self, graph: GraphOp, session: Session) -> Seeds:
        facts = GraphFacts(graph, self.mesh_axis)
        return annotate_sequence(facts, find_sequence(facts), self.strategy, session)

    def finish(self, graph: GraphOp, session: Session) -> None:
        if self.fuses_communication:
            fuse_gathers(graph, self.mesh_axis)
