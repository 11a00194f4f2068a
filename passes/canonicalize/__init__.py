"""The `canonicalize` pass."""

from __future__ import annotations

from dataclasses import dataclass

from ...dialects.edit import merge_duplicates, remove_dead
from ...dialects.graph import GraphOp
from ..base import Pass, Session


@dataclass(frozen=True)
class Canonicalize(Pass):
    """Simplifies locally, merges repeated ops and removes dead ones."""

    name = "canonicalize"

    def run(self, graph: GraphOp, session: Session) -> None:
        merge_duplicates(graph.block)
        remove_dead(graph)
