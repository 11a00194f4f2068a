"""Describes what a sharding pass chose, as hints."""

from __future__ import annotations

from xdsl.ir import SSAValue

from ....ir.names import name_of
from ....ir.query import known_shape, producer
from ....ir.types import type_of
from ..axis_facts import AxisFacts
from ..sequence import find_sequence, held_cuts
from .attention import Core, find_core
from .file import AttentionLayerHint, DistCollective, FusedAttention, ShardHints, ShardTensor


def describe(facts: AxisFacts, by_sequence: bool, fused: bool) -> ShardHints:
    """`fused` asks for TensorRT's multi-device Attention in place of gathers."""
    groups = facts.graph.devices or ()
    how = DistCollective(len(groups), nb_rank=facts.ranks, groups=groups)
    if not by_sequence:
        return ShardHints("TP", dist_collectives=how, k_seq_len_idx=0, v_seq_len_idx=0)
    divisions, returned = find_sequence(facts), facts.graph.terminator
    cores = [
        core
        for op in facts.ops
        if op in divisions and op.kind in ("MatMul", "Attention") and op not in facts.weight_index
        if (core := find_core(facts, op.operands[0])) and core.scores is op
    ]
    rank = cores[0].key_rank if cores else None
    layers = [
        AttentionLayerHint(name, not fused, False, _fusion(core, facts.ranks) if fused else None)
        for core in cores
        if (name := name_of(_query(core)))
    ]
    inputs = [(name_of(value) or "", value) for value in facts.graph.block.args]
    needed = {
        v: n for d in divisions.values() for v, n in zip(d.op.inputs, d.needs, strict=True) if n
    }
    return ShardHints(
        "CP",
        tuple(layers),
        dist_collectives=how,
        inputs=tuple(
            ShardTensor(name, needed[value][0][0], len(known_shape(value)))
            for name, value in inputs
            if value in needed and needed[value][0][1].outer == 1
        ),
        outputs=tuple(
            ShardTensor(name, cuts[0][0], len(known_shape(value)))
            for name, value in zip(returned.names, returned.operands, strict=True)
            if (cuts := held_cuts(value, divisions)) and cuts[0][1].outer == 1
        ),
        k_seq_len_idx=cores[0].key_axis if cores else 0,
        v_seq_len_idx=0 if rank is None else rank - 2,
        kv_rank=rank,
    )


def _query(core: Core) -> SSAValue:
    """Polygraphy names the query as it is before any scaling."""
    query = core.scores.operands[0]
    scaling = producer(query, "Mul")
    return scaling.operands[0] if scaling and type_of(scaling.operands[1]).size == 1 else query


def _fusion(core: Core, ranks: int) -> FusedAttention:
    rank = core.key_rank
    keys = None if core.is_fused else (*range(rank - 2), rank - 1, rank - 2)
    return FusedAttention(core.is_causal, k_shuffle=keys, nb_rank=ranks)
