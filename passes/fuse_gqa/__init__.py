"""The `fuse-gqa` pass."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Final

from xdsl.ir import SSAValue

from ...dialects.tensor.standard import AttentionOp
from ...ir.edit import merge_duplicates, remove_dead
from ...ir.graph import GraphOp, ops_of
from ...ir.query import origin_of, producer
from ...ir.types import stated_dims
from ...rewrite.passes import Pass, Session
from ..fuse_attention import FuseAttention, refusals
from ..fuse_attention.numbers import VIEWS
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
        if fired:
            merge_duplicates(graph.block)
            remove_dead(graph)
            done = {"KV head repeats removed": fired - caches, "caches folded in": caches}
            text = ", ".join(f"{count} {what}" for what, count in done.items() if count)
            session.summaries.append(f"{self.name}: {text}")
        _remark(graph, session)


def _remark(graph: GraphOp, session: Session) -> None:
    attentions = ops_of(graph, AttentionOp)
    for op in attentions:
        if any(map(_is_copied, (op.key, op.value))):
            reason = "keys and values are not both known to have each head followed by its copies"
            session.remark(op, f"KV heads stay repeated: {reason}")
    if any(producer(op.key, "Concat") for op in attentions):
        for op, reason in refusals(RULES, _FOLD, graph, session).items():
            session.remark(op, f"the cache stays outside Attention: {reason}")


def _is_copied(x: SSAValue) -> bool:
    copy = producer(origin_of(x, *VIEWS, "Transpose", "Cast"), "Expand", "Tile")
    # Copies along the batch are not copies of heads.
    return (
        copy is not None and stated_dims(copy.results[0])[1:] != stated_dims(copy.operands[0])[1:]
    )
