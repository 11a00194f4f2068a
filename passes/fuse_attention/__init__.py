"""The `fuse-attention` pass."""

from __future__ import annotations

from dataclasses import dataclass

from ...dialects.edit import merge_duplicates, remove_dead
from ...dialects.graph import GraphOp
from ..base import Pass, Session
from ..canonicalize import Canonicalize
from .functions import RULES
from .remarks import remark_on_unfused


@dataclass(frozen=True)
class FuseAttention(Pass):
    """Turns MatMul, Softmax, MatMul, with their scales, masks and soft cap, into Attention."""

    name = "fuse-attention"

    def run(self, graph: GraphOp, session: Session) -> None:
        fused = fuse_attention(graph, session)
        remark_on_unfused(graph, session)
        session.facts[self.name] = {"fused": fused}
        if fused:
            session.summaries.append(f"{self.name}: {fused} fused")


def fuse_attention(graph: GraphOp, session: Session) -> int:
    """Fuse without a report, and return how many Attention ops were made."""
    Canonicalize().run(graph, session)
    before = session.rules.fired["fuse_attention"]
    if RULES.apply(graph, session.rules):
        merge_duplicates(graph.block)
        remove_dead(graph)
    return session.rules.fired["fuse_attention"] - before
