"""The `cp-shard` pass."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from ...ir.graph import GraphOp
from ...rewrite.passes import Session, find_pass
from ..sharding.axis_facts import AxisFacts
from ..sharding.pipeline import ShardingPass
from ..sharding.plan import ShardingPlan
from ..sharding.shard_propagate import Policy
from .strategies import choose_sequence


@dataclass(frozen=True)
class CpShard(ShardingPass):
    """Divides the sequence over a mesh axis (context parallelism).

    over: the mesh axis.
    ranks: the axis's size; by default --ranks, else the module's mesh, else 2.
    divide: tensors whose sequence axis to divide, each as NAME:AXIS; a name may have * and ?.
    replicate: tensors to keep whole, by name.
    hints: a Polygraphy hints file to obey.
    strategy: gather (K and V), ulysses (all-to-all over heads) or tensorrt (its nb_rank Attention).
    """

    name = "cp-shard"
    policy = Policy.SEQUENCE

    over: str = "cp"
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

    def choose(self, facts: AxisFacts) -> ShardingPlan:
        return choose_sequence(facts, self.strategy)
