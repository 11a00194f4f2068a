"""The `lower-quant` pass."""

from __future__ import annotations

from dataclasses import dataclass

from ...frontend.quant_spellings import recognise_all
from ...ir.graph import GraphOp
from ...rewrite.passes import Pass, Session
from ..targets import TargetOption
from . import onnxruntime, tensorrt


@dataclass(frozen=True)
class LowerQuant(Pass):
    """Lowers the quant dialect to the target's quantization ops, and the rest to f32 arithmetic.

    The results are the same either way; see [Quantization](quantization.md).

    target: `onnx` writes what onnxruntime's CPU provider runs. `tensorrt` writes only signed,
        symmetric values in full blocks.
    """

    name = "lower-quant"
    lowers = True

    target: TargetOption = "onnx"

    def run(self, graph: GraphOp, session: Session) -> None:
        recognise_all(graph, everything=self.target == "tensorrt")
        (tensorrt if self.target == "tensorrt" else onnxruntime).lower(graph, session)
