"""The `decompose-contrib` pass."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Final

from ...dialects.tensor.factors.contrib import MICROSOFT
from ...ir.edit import merge_duplicates, remove_dead
from ...ir.graph import GraphOp, walk
from ...ir.op import Op
from ...rewrite.passes import Pass, Session
from . import attention
from .builders import RULES

__all__ = ["RULES", "DecomposeContrib", "attention"]

_OPERANDS: Final[Mapping[str, Mapping[str, str]]] = {
    "MultiHeadAttention": {
        "past_sequence_length": "a shared cache buffer",
        "cache_indirection": "cache_indirection",
    },
    "GroupQueryAttention": {
        "head_sink": "attention sinks",
        "k_scale": "a quantized cache",
        "v_scale": "a quantized cache",
        "query_seqlens": "query_seqlens",
    },
}
_RESULTS: Final[Mapping[str, Sequence[int]]] = {
    "MultiHeadAttention": (3,),
    "SkipLayerNormalization": (1, 2),
    "SkipSimplifiedLayerNormalization": (1, 2),
}
_SWITCHES: Final = {
    "Attention": ("past_present_share_buffer", "do_rotary"),
    "GroupQueryAttention": ("smooth_softmax", "sliding_window_cache", "qk_output"),
    "RotaryEmbedding": ("is_packed_batching",),
}


@dataclass(frozen=True)
class DecomposeContrib(Pass):
    """Rewrites onnxruntime's contrib ops (`com.microsoft`) as standard ops.

    It takes the attention, rotary, norm, Gelu and fused matmul ops in `contrib.rules`. They get the
    results of onnxruntime's CPU kernels, quirks included: the last `unidirectional` query sees
    every key, and a first prompt of GroupQueryAttention counts on from its first position id.

    A feature that has no standard form is an error. Among them are sinks, a quantized, sliding or
    shared cache, `cache_indirection`, `do_rotary` in Attention, packed batches, and scores or
    statistics as results.
    """

    name = "decompose-contrib"
    lowers = True

    def run(self, graph: GraphOp, session: Session) -> None:
        for op in walk(graph.block):
            check_features(op)
        if RULES.apply(graph, session.rules):
            merge_duplicates(graph.block)  # Every layer has built the same masks and positions.
            remove_dead(graph)


def check_features(op: Op) -> None:
    """Refuse the features of contrib ops that have no standard form here."""
    if not op.kind.startswith(MICROSOFT):
        return
    name = op.kind.removeprefix(MICROSOFT)
    used = [feature for key, feature in _OPERANDS.get(name, {}).items() if op.input(key)]
    used += [switch for switch in _SWITCHES.get(name, ()) if op.attr(switch) not in (None, 0, -1)]
    lacking = (result for result in op.results if result.index in _RESULTS.get(name, ()))
    used += [f"a use of its result {result.index}" for result in lacking if result.first_use]
    if used:
        raise op.error(f"cannot be written in standard ops with {used[0]}; use --target onnx")
