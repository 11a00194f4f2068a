"""Features of contrib ops that have no standard form here."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Final

from ...dialects.tensor.factors.contrib import MICROSOFT
from ...ir.op import Op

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
_SWITCHES: Final = {
    "Attention": ("past_present_share_buffer", "do_rotary"),
    "GroupQueryAttention": ("smooth_softmax", "sliding_window_cache", "qk_output"),
    "RotaryEmbedding": ("is_packed_batching",),
}


def check_features(op: Op) -> None:
    if not op.kind.startswith(MICROSOFT):
        return
    name = op.kind.removeprefix(MICROSOFT)
    used = [feature for key, feature in _OPERANDS.get(name, {}).items() if op.input(key)]
    used += [switch for switch in _SWITCHES.get(name, ()) if op.attr(switch) not in (None, 0, -1)]
    if used:
        raise op.error(f"cannot be written in standard ops with {used[0]}; use --target onnx")
