"""The passes. Each is imported only when a pipeline names it."""

from __future__ import annotations

from importlib import import_module
from typing import Final

from ..rewrite.passes import Pass

PASSES: Final = {
    "canonicalize": "canonicalize:Canonicalize",
    "tp-shard": "tp_shard:TpShard",
    "cp-shard": "cp_shard:CpShard",
    "fuse-attention": "fuse_attention:FuseAttention",
    "fuse-gqa": "fuse_gqa:FuseGqa",
    "sink-split": "sink_split:SinkSplit",
    "quantize": "quantize:Quantize",
    "stream-memory": "stream_memory:StreamMemory",
}
"""Each pass's module and class, by name."""


def find_pass(name: str) -> type[Pass]:
    module, _, cls = PASSES[name].partition(":")
    return getattr(import_module(f"{__name__}.{module}"), cls)
