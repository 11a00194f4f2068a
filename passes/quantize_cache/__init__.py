"""The `quantize-cache` pass."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from ...base.quant_formats import FORMATS
from ...base.wording import counted
from ...ir.edit import remove_dead
from ...ir.graph import GraphOp
from ...rewrite.passes import Pass, Session
from .caches import find_caches
from .narrowing import narrow_cache


@dataclass(frozen=True)
class QuantizeCache(Pass):
    """Keeps the KV cache in 8 bits, with a scale for each head of each token.

    A cache is an input that is lengthened and returned. Its two ports take the narrow type, and
    two more, whose names end in `_scale`, carry the scales. No calibration is needed. Attention
    reads a dequantized copy, a layer at a time. `--verify` lets each model fill its own cache, so
    it measures the loss on made-up feeds only.
    """

    name = "quantize-cache"
    lossy = True

    format: Literal["fp8", "int8"]

    @property
    def wants_undivided(self) -> bool:
        return True

    def run(self, graph: GraphOp, session: Session) -> None:
        if not (caches := find_caches(graph, session)):
            if graph.prev_op is None:  # Later graphs are encoders.
                session.warn(None, "quantize-cache found no float cache that grows with each token")
            return
        for cache in caches:
            narrow_cache(graph, cache, FORMATS[self.format].element)
        remove_dead(graph)
        session.summaries.append(f"{self.name}: {counted(len(caches), 'cache')} to {self.format}")
