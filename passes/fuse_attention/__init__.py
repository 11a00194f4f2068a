"""The `fuse-attention` pass."""

from __future__ import annotations

from dataclasses import dataclass

from ...ir.edit import merge_duplicates, remove_dead
from ...ir.graph import GraphOp
from ...rewrite.passes import Pass, Session
from ..canonicalize import Canonicalize
from .functions import RULES
from .remarks import FUSION, remark_on_unfused


@dataclass(frozen=True)
class FuseAttention(Pass):
    """Turns MatMul, Softmax, MatMul, with their scales, masks and soft cap, into Attention."""

    name = "fuse-attention"

    def run(self, graph: GraphOp, session: Session) -> None:
        Canonicalize().run(graph, session)
        before = session.rules.fired[FUSION]
        if RULES.apply(graph, session.rules):
            merge_duplicates(graph.block)
            remove_dead(graph)
        if fused := session.rules.fired[FUSION] - before:
            session.summaries.append(f"{self.name}: {fused} fused")
        remark_on_unfused(graph, session)
