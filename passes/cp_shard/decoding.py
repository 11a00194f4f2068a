"""Readies a decoder for having its caches divided by position, and seeds that."""

from __future__ import annotations

from dataclasses import replace as changed

from xdsl.ir import SSAValue

from ...base.dims import as_symbol, substitute, symbols
from ...base.port_names import recognise_decoder
from ...base.wording import counted
from ...dialects.tensor.attention import plain_attention, zeros_for_blind_queries
from ...dialects.tensor.factors.attention import has_positions
from ...dialects.tensor.fold.equalities import map_sizes
from ...dialects.tensor.masks import explicit_mask
from ...dialects.tensor.standard import AttentionOp
from ...ir.builder import Builder
from ...ir.edit import merge_duplicates, remove_dead, replace
from ...ir.graph import GraphOp
from ...ir.names import name_of
from ...ir.query import known_dims
from ...ir.stages import input_types, output_types
from ...ir.types import TensorType, dtype_of, stated_dims
from ...rewrite.passes import Session
from ..fuse_gqa import FuseGqa
from ..sharding.annotations import ShardingPlan
from ..sharding.axis_facts import AxisFacts
from ..sharding.caches import CacheRegion, find_caches, length_formula


def prepare_caches(graph: GraphOp, session: Session) -> None:
    """Write out each attention over a cache, since Attention does not return its log-sum-exp.

    Fusing it first finds the KV heads that are repeated, which then need not be.
    """
    _relate_mask(graph)
    lengths = {cache.length for cache in find_caches(graph)}
    told = {name for n in lengths if length_formula(graph, n) for name in symbols(n)}
    if not told:
        return
    FuseGqa().run(graph, changed(session, diagnostics=[], summaries=[]))
    for op in graph.ops:
        if isinstance(op, AttentionOp) and _can_write_out(op):
            keys = op.key if op.past_key is None else op.past_key
            if not told.isdisjoint(symbols(known_dims(keys)[-2])):
                _write_out(op)
    merge_duplicates(graph.block)
    remove_dead(graph)


def _relate_mask(graph: GraphOp) -> None:
    """Say that an export's mask spans the cache and the new tokens. The runner checks that."""
    inputs, outputs = (
        {name: kind.shape if isinstance(kind, TensorType) else None for name, kind in ports.items()}
        for ports in (input_types(graph), output_types(graph))
    )
    ports, lengths = recognise_decoder(inputs, outputs), {c.length for c in find_caches(graph)}
    if ports is None or len(lengths) != 1:
        return
    widths = {role: (inputs[name] or (None,))[-1] for name, role in ports.roles.items()}
    total, new, [past] = as_symbol(widths.get("mask")), widths["tokens"], lengths
    if total is not None and new is not None and total not in symbols(past + new):
        map_sizes(graph, lambda dim: substitute(dim, {total: past + new}))


def _can_write_out(op: AttentionOp) -> bool:
    shapes = [stated_dims(value) for value in op.operands]
    is_known = all(shapes[:3]) and not any(None in shape for shape in shapes)
    return is_known and isinstance(shapes[0][-1], int)


def _write_out(op: AttentionOp) -> None:
    b, is_packed = Builder(op), len(known_dims(op.query)) == 3

    def by_heads(x: SSAValue, count: str) -> SSAValue:
        if not is_packed:
            return x
        batch, length, width = known_dims(x)
        heads = b.reshape(x, [batch, length, op.attr(count), width // op.attr(count)])
        return b.transpose(heads, [0, 2, 1, 3])

    q = by_heads(op.query, "q_num_heads")
    k, v = (by_heads(x, "kv_num_heads") for x in (op.key, op.value))
    mask = op.mask
    if mask is not None or has_positions(op) or op.key_lengths is not None:
        mask = explicit_mask(b, op)
    if op.past_key is not None and op.past_value is not None:
        k, v = b.concat([op.past_key, k], 2), b.concat([op.past_value, v], 2)
    y, scores = plain_attention(b, op, q, k, v, mask)
    if mask is not None:
        y = zeros_for_blind_queries(b, y, mask)
    if is_packed:
        y = b.reshape(b.transpose(y, [0, 2, 1, 3]), known_dims(op.results[0]))
    replace(op, [b.cast(y, dtype_of(op.results[0])), k, v, scores])


def seed_caches(facts: AxisFacts, region: CacheRegion, plan: ShardingPlan) -> None:
    """Have all that enters and leaves the region whole, so that no other division spreads in."""
    for op, division in region.divisions.items():
        for index, value in enumerate(op.inputs):
            if value is not None and value not in region.held and value not in facts.static:
                plan.operands.append((op, index, ()))
        if division.partial:
            plan.results.update(dict.fromkeys(op.results, ()))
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
