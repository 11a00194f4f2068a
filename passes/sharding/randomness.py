"""Makes the ranks agree on random values, which each would otherwise draw for itself."""

from __future__ import annotations

from ...dialects.collective.ops import BroadcastOp
from ...ir.edit import insert_after
from ...ir.factors import factors_of
from ...ir.graph import GraphOp, walk
from ...ir.op import Op
from ...ir.traits import Random
from ...ir.types import TensorType


def _is_random(op: Op) -> bool:
    """A Dropout that is switched off has a factor map."""
    inner = (each for region in op.regions for each in walk(region.block))
    return any(each.has_trait(Random) and factors_of(each) is None for each in (op, *inner))


def share_random_values(graph: GraphOp, mesh_axis: str) -> None:
    for op in graph.ops:
        if (op.regions or op.has_trait(Random)) and _is_random(op):
            for result in (result for result in op.results if result.first_use):
                if not isinstance(result.type, TensorType):
                    raise op.error("gives random values that the ranks cannot share: not a tensor")
                insert_after(result, lambda b, x=result: b.op(BroadcastOp.name, x, over=mesh_axis))
