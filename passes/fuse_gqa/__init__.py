"""The `fuse-gqa` pass."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Final

from xdsl.ir import SSAValue

from ...ir.edit import merge_duplicates, remove_dead
from ...ir.graph import GraphOp, walk
from ...ir.query import producer
from ...ir.types import shape_of
from ...rewrite.passes import Pass, Session
from ..fuse_attention import FuseAttention
from ..fuse_attention.numbers import VIEWS
from ..fuse_attention.remarks import refusals
from .functions import RULES

_FOLD: Final = "gqa_fold_cache"


@dataclass(frozen=True)
class FuseGqa(Pass):
    """Fuses attention, stops repeating KV heads, and lets Attention append to the KV cache."""

    name = "fuse-gqa"

    def run(self, graph: GraphOp, session: Session) -> None:
        FuseAttention().run(graph, session)
        before = session.rules.fired[_FOLD]
        fired = RULES.apply(graph, session.rules)
        caches = session.rules.fired[_FOLD] - before
        session.facts[self.name] = {"repeats": fired - caches, "caches": caches}
        if fired:
            merge_duplicates(graph.block)
            remove_dead(graph)
            done = {"KV head repeats removed": fired - caches, "caches folded in": caches}
            text = ", ".join(f"{count} {what}" for what, count in done.items() if count)
            session.summaries.append(f"{self.name}: {text}")
        _remark(graph, session)


def _remark(graph: GraphOp, session: Session) -> None:
    attentions = [op for op in walk(graph.block) if op.kind == "Attention"]
    for op in attentions:
        if any(map(_is_copied, op.operands[1:3])):
            reason = "keys and values are not both known to have each head followed by its copies"
            session.remark(op, f"KV heads stay repeated: {reason}")
    if any(producer(op.operands[1], "Concat") for op in attentions):
        for op, reason in refusals(RULES, _FOLD, graph, session).items():
            session.remark(op, f"the cache stays outside Attention: {reason}")


def _is_copied(x: SSAValue) -> bool:
    while (op := producer(x, *VIEWS, "Transpose", "Cast")) is not None:
        x = op.operands[0]
    copy = producer(x, "Expand", "Tile")
    # Copies along the batch are not copies of heads.
    return copy is not None and (shape_of(x) or ())[1:] != (shape_of(copy.operands[0]) or ())[1:]
