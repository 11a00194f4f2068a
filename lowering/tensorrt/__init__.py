"""The `lower-for-tensorrt` pass."""

from __future__ import annotations

from dataclasses import dataclass

from ...ir.edit import merge_duplicates, remove_dead
from ...ir.graph import GraphOp, walk
from ...rewrite.passes import Pass, Session
from ...rewrite.rules import apply_rules
from . import attention, ops
from .limits import check_op


@dataclass(frozen=True)
class LowerForTensorRT(Pass):
    """Puts standard ops in forms that TensorRT builds and reads correctly, or names the obstacle.

    [The TensorRT target](tensorrt.md) lists what is rewritten and what is refused.
    """

    name = "lower-for-tensorrt"
    lowers = True

    def run(self, graph: GraphOp, session: Session) -> None:
        remove_dead(graph)
        if apply_rules([attention.RULES, ops.RULES], graph, session.rules):
            merge_duplicates(graph.block)  # Every layer has built the same mask.
            remove_dead(graph)
        for op in walk(graph.block):
            check_op(op)
