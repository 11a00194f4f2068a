"""Readies a decoder for having its caches divided by position, and seeds that."""

from __future__ import annotations

from dataclasses import replace as changed

from ...base.dims import as_symbol, substitute, symbols
from ...base.wording import counted
from ...dialects.tensor.attention import plain_attention, take_cache_out, zeros_for_blind_queries
from ...dialects.tensor.factors.attention import has_positions
from ...dialects.tensor.fold.equalities import map_sizes
from ...dialects.tensor.masks import explicit_mask
from ...dialects.tensor.standard import AttentionOp
from ...ir.builder import Builder
from ...ir.edit import merge_duplicates, remove_dead, replace
from ...ir.graph import GraphOp
from ...ir.names import name_of
from ...ir.query import known_dims
from ...ir.stages import decoder_ports
from ...ir.types import stated_dims
from ...rewrite.passes import Session
from ..fuse_gqa import FuseGqa
from ..sharding.annotations import ShardingPlan
from ..sharding.axis_facts import AxisFacts
from ..sharding.caches import CacheRegion, find_caches, length_formula


def prepare_caches(graph: GraphOp, session: Session) -> None:
    """Write out each attention over a cache, since Attention does not return its log-sum-exp.

    Fusing it first finds the KV heads that are repeated, which then need not be.
    """
    _take_caches_out(graph)
    _relate_mask(graph)
    lengths = {cache.length for cache in find_caches(graph)}
    told = {name for n in lengths if length_formula(graph, n) for name in symbols(n)}
    if not told:
        return
    FuseGqa().run(graph, changed(session, diagnostics=[], summaries=[]))
    _take_caches_out(graph)
    for op in graph.ops:
        if isinstance(op, AttentionOp) and _is_plain(op) and told & symbols(known_dims(op.key)[2]):
            _write_out(op)
    merge_duplicates(graph.block)
    remove_dead(graph)


def _take_caches_out(graph: GraphOp) -> None:
    for op in graph.ops:
        if isinstance(op, AttentionOp):
            take_cache_out(op)


def _relate_mask(graph: GraphOp) -> None:
    """Say that an export's mask spans the cache and the new tokens. The runner checks that."""
    ports, lengths = decoder_ports(graph), {cache.length for cache in find_caches(graph)}
    if ports is None or len(lengths) != 1:
        return
    shapes = {ports.roles.get(name_of(v) or ""): stated_dims(v) for v in graph.block.args}
    mask, new = ((shapes.get(role) or (None,))[-1] for role in ("mask", "tokens"))
    total, [past] = as_symbol(mask), lengths
    if total is not None and new is not None and total not in symbols(past + new):
        map_sizes(graph, lambda dim: substitute(dim, {total: past + new}))


def _is_plain(op: AttentionOp) -> bool:
    shapes = [stated_dims(value) for value in op.operands]
    if not all(shape and None not in shape for shape in shapes) or op.past_key is not None:
        return False
    return all(len(shape) == 4 for shape in shapes[:3]) and isinstance(shapes[0][-1], int)


def _write_out(op: AttentionOp) -> None:
    b, mask = Builder(op), op.mask
    if mask is not None or has_positions(op) or op.key_lengths is not None:
        mask = explicit_mask(b, op)
    y, scores = plain_attention(b, op, mask)
    if mask is not None:
        y = zeros_for_blind_queries(b, y, mask)
    replace(op, [y, op.key, op.value, scores])


def seed_caches(facts: AxisFacts, region: CacheRegion, plan: ShardingPlan) -> None:
    """Have all that enters and leaves the region whole, so that no other division spreads in."""
    for op, division in region.divisions.items():
        for index, value in enumerate(op.inputs):
            if value is not None and value not in region.held and value not in facts.static:
                plan.operands.append((op, index, ()))
        if division.partial:
            plan.results.update(dict.fromkeys(op.results, ()))
    plan.caches = [name_of(cache.past) or "" for cache in region.caches]
    if region.caches:
        merged = counted(sum(op.kind == "Softmax" for op in region.divisions), "attention")
        plan.summary.append(
            f"{counted(len(region.caches), 'cache')} divided by position; "
            f"{merged} merged through the log-sum-exp"
        )
    reasons: dict[str, list[str]] = {}
    for cache, error in region.refusals.items():
        reason = f"{error.op.kind} {error.reason}" if error.op else error.reason
        reasons.setdefault(reason, []).append(name_of(cache.past) or "a cache")
    for reason, (first, *rest) in reasons.items():
        more = f", as do {len(rest)} more" if rest else ""
        plan.remarks.append((facts.graph, f"{first} stays whole{more}: {reason}"))


def why_no_cache(graph: GraphOp) -> str:
    """The reason that `find_caches` finds none, with the way out if there is one."""
    kinds = {op.kind for op in graph.ops}
    if "com.microsoft::GroupQueryAttention" in kinds:
        return "GroupQueryAttention writes each row at a position of its own"
    reason = "no input is simply lengthened and returned"
    if "If" in kinds:
        return f"{reason} outside an If; choose a branch with --input-values"
    if any(kind.startswith("com.microsoft::") and kind.endswith("Attention") for kind in kinds):
        return f"{reason}; run decompose-contrib first"
    return reason
