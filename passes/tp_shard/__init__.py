"""The `tp-shard` pass."""

from __future__ import annotations

from dataclasses import dataclass

from ..sharding.axis_facts import AxisFacts
from ..sharding.pipeline import ShardingPass
from ..sharding.plan import ShardingPlan
from ..sharding.shard_propagate import Policy
from .report import explain
from .seeds import choose_regions


@dataclass(frozen=True)
class TpShard(ShardingPass):
    """Divides the weights over a mesh axis (tensor parallelism).

    over: the mesh axis.
    ranks: the axis's size; by default --ranks, else the module's mesh, else 2.
    divide: tensors to divide, each as NAME:AXIS; a name may have * and ?.
    replicate: tensors to keep whole, by name.
    hints: a Polygraphy hints file to obey.
    vocabulary: also divide the embedding and the output head.
    """

    name = "tp-shard"
    policy = Policy.WEIGHTS

    over: str = "tp"
    vocabulary: bool = True

    def choose(self, facts: AxisFacts) -> ShardingPlan:
        regions, reasons = choose_regions(facts, vocabulary=self.vocabulary)
        plan = ShardingPlan(facts.mesh_axis)
        for region in regions:
            region.add_to(plan)
        explain(plan, facts, regions, reasons)
        return plan
