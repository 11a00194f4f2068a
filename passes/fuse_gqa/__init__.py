"""The `fuse-gqa` pass, and what `fuse_gqa.rules` calls."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Final

from xdsl.ir import SSAValue

from ...base import dims
from ...base.dims import Dim
from ...dialects.tensor.factors.attention import has_positions
from ...dialects.tensor.standard import AttentionOp
from ...ir.builder import Builder
from ...ir.declined import Declined
from ...ir.edit import merge_duplicates, remove_dead
from ...ir.graph import GraphOp, ops_of
from ...ir.op import Op
from ...ir.query import ints_of, known_dims, origin_of, producer
from ...ir.types import stated_dims
from ...rewrite.passes import Pass, Session
from ...rewrite.rules import RuleSet
from ..fuse_attention import FuseAttention, refusals
from ..fuse_attention.functions import is_number
from ..fuse_attention.layout import reshaped, total
from ..fuse_attention.numbers import VIEWS

_FOLD: Final = "gqa_fold_cache"
RULES: Final = RuleSet(Path(__file__).with_name("fuse_gqa.rules"))
RULES.function(is_number)
RULES.builder(reshaped)


@dataclass(frozen=True)
class FuseGqa(Pass):
    """Fuses attention, stops repeating KV heads, and lets Attention append to the KV cache.

    A repeat is an Expand, Tile, Concat or Gather that puts each head's copies next to it. The
    cache's Concats stay outside if the op has `is_causal`, a window or `nonpad_kv_seqlen`, if the
    mask or the query is computed from the cache, or if the new keys and values may differ in length
    or be empty.
    """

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


@RULES.function
def all_are(x: SSAValue, *others: SSAValue) -> bool:
    return all(other is x for other in others)


@RULES.function
def copies_blocks(x: SSAValue, copied: SSAValue, block: Dim | None) -> bool:
    """Whether `copied` has the copies of `x` right after each run of `block` elements."""
    after = known_dims(copied)
    before = (1,) * (len(after) - len(known_dims(x))) + known_dims(x)
    grown = [axis for axis, size in enumerate(after) if size != before[axis]]
    if len(grown) != 1:
        return False
    # A symbolic size that Expand changes may be 1 or not.
    is_copied = before[grown[0]] == 1 or producer(copied, "Expand") is None
    return is_copied and total(before[grown[0] :]) == block


@RULES.function
def repeats_each(indices: SSAValue, count: Dim | None) -> bool:
    """Whether the indices are 0, 0, 1, 1, ... up to `count`, with any number of copies."""
    picks = ints_of(indices)
    if not picks or not isinstance(count, int) or not 0 < count < len(picks) or len(picks) % count:
        return False
    return picks == tuple(index * count // len(picks) for index in range(len(picks)))


@RULES.function
def distinct_heads(x: SSAValue, repeated: SSAValue, axis: int) -> Dim | None:
    """How many heads `x` has, if its copies fill the `axis` of `repeated` evenly."""
    shape = known_dims(repeated)
    heads = dims.exact_div(total(known_dims(x)), total(shape[:axis] + shape[axis + 1 :]))
    return None if heads is None or dims.exact_div(shape[axis], heads) is None else heads


@RULES.function
def checked_past(attention: Op, past: SSAValue, new: SSAValue) -> SSAValue:
    """`past`, if Attention means the same when it appends `new` to it itself."""
    if has_positions(attention) and known_dims(past)[2] != 0:
        raise Declined("with a past operand, is_causal and windows would count from its end")
    length, queries = known_dims(new)[2], known_dims(attention.operands[0])[2]
    name = dims.as_symbol(length)
    empty_together = length == queries or (name and dims.substitute(queries, {name: 0}) == 0)
    if not empty_together and not dims.is_nonnegative(length - 1):
        raise Declined("the new keys may be empty, which onnxruntime's Attention refuses")
    return past


@RULES.builder
def with_heads(b: Builder, x: SSAValue, repeated: SSAValue, axis: int, heads: Dim) -> SSAValue:
    shape = known_dims(repeated)
    return reshaped(b, x, (*shape[:axis], heads, *shape[axis + 1 :]))


@RULES.builder
def replayed(b: Builder, top: SSAValue, bottom: SSAValue, x: SSAValue) -> SSAValue:
    """`x` after the ops that lead from `bottom` to `top`."""
    op = producer(top)
    if top is bottom or op is None:
        return x
    operands = [v if is_number(v) else replayed(b, v, bottom, x) for v in op.operands]
    if op.kind == "Expand":
        return b.expand(operands[0], known_dims(top)[:1] + known_dims(operands[0])[1:])
    return b.op(op.kind, *operands, **op.attrs)
