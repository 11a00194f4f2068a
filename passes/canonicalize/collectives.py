"""The functions that `collectives.rules` calls."""

from __future__ import annotations

from pathlib import Path
from typing import Final

from xdsl.ir import SSAValue

from ...dialects.collective.ops import AllGatherOp, AllReduceOp, BroadcastOp, MeshOp
from ...ir.graph import GraphOp
from ...ir.names import name_of
from ...ir.per_rank import depends_on_rank
from ...ir.query import producer
from ...ir.traits import is_repeatable
from ...ir.types import shape_of
from ...rewrite.rules import RuleSet

COLLECTIVE_RULES: Final = RuleSet(Path(__file__).with_name("collectives.rules"))

_SEARCH_LIMIT: Final = 2000  # Keeps the pass linear; beyond it the answer is "not proven".


@COLLECTIVE_RULES.function
def is_replicated(x: SSAValue, over: str) -> bool:
    """Whether every rank of a group provably holds the same `x`."""
    waiting, seen = [x], {x}
    while waiting:
        value = waiting.pop()
        op = producer(value)
        if op is None:
            graph = value.owner.parent_op()
            if not isinstance(graph, GraphOp):
                return False
            if (split := graph.split.get(name_of(value) or "")) and split.over == over:
                return False
        elif isinstance(op, MeshOp) and op.over == over:
            if not isinstance(op, AllReduceOp | AllGatherOp | BroadcastOp):
                return False
        else:
            said = (*op.attrs.values(), *(shape_of(result) for result in op.results))
            if len(seen) > _SEARCH_LIMIT or not is_repeatable(op) or depends_on_rank(said):
                return False
            waiting += [operand for operand in op.operands if operand not in seen]
            seen.update(op.operands)
    return True
