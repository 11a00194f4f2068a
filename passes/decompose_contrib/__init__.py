"""The `decompose-contrib` pass."""

from __future__ import annotations

from dataclasses import dataclass

from ...ir.edit import merge_duplicates, remove_dead
from ...ir.graph import GraphOp, walk
from ...rewrite.passes import Pass, Session
from . import attention, group_query
from .builders import RULES
from .features import check_features

__all__ = ["RULES", "DecomposeContrib", "attention", "group_query"]


@dataclass(frozen=True)
class DecomposeContrib(Pass):
    """Rewrites onnxruntime's contrib ops (`com.microsoft`) as standard ops.

    A feature that has no standard form, such as a quantized cache, is an error.
    """

    name = "decompose-contrib"
    lowers = True

    def run(self, graph: GraphOp, session: Session) -> None:
        for op in walk(graph.block):
            check_features(op)
        if RULES.apply(graph, session.rules):
            merge_duplicates(graph.block)  # Every layer has built the same masks and positions.
            remove_dead(graph)
