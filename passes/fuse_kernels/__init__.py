"""The `fuse-kernels` pass."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Final, Literal

from ...ir.graph import GraphOp
from ...rewrite.passes import Pass, Session
from ...rewrite.rules import RuleSet
from ..canonicalize import Canonicalize
from ..fuse_attention.functions import is_number
from ..fuse_gqa import FuseGqa
from .projections import join_projections

RULES: Final = RuleSet(Path(__file__).with_name("fuse_kernels.rules"))
RULES.function(is_number)
ONNXRUNTIME_RULES: Final = RuleSet(Path(__file__).with_name("onnxruntime.rules"))


@dataclass(frozen=True)
class FuseKernels(Pass):
    """Fuses attention, norms, rotary embeddings and projections into ops that targets run fast.

    Lowering runs it on a checkpoint's graph, unless that has a memory schedule. Sharding and
    quantization go before it.

    target: the reader whose kernels to suit.
    skip: fuse nothing, here or in lowering.
    """

    name = "fuse-kernels"

    target: Literal["onnx", "tensorrt"] = "onnx"
    skip: bool = False

    def run(self, graph: GraphOp, session: Session) -> None:
        graph.unfused = 0
        if self.skip:
            return
        # Whoever wants to know why some attention stays unfused runs `fuse-gqa` itself.
        FuseGqa().run(graph, replace(session, diagnostics=[], summaries=[]))
        join_projections(graph)
        RULES.apply(graph, session.rules)
        if self.target == "onnx":
            ONNXRUNTIME_RULES.apply(graph, session.rules)
        Canonicalize().run(graph, session)
