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

    The results are the same either way. For onnxruntime, integer weights become `MatMulNBits` or
    `GatherBlockQuantized` unless the rule `fuse_matmul_nbits` is disabled, and FP4 is looked up in
    a table.

    TensorRT gets int4 in blocks of 64 or 128, int8 and FP8 by tensor or channel, MXFP8, and FP4 in
    blocks of 16. Other blocks, zero points, scales for each token, and an activation in another
    scheme than its weight are computed in f32. So is `MatMulInteger`, which is refused if a sum
    could pass 2^24 and is not cast to a float. Q, K and V weights that layers share are stored for
    each layer, since the builder fails otherwise.

    target: `onnx` writes what onnxruntime's CPU provider runs. `tensorrt` writes only signed,
        symmetric values in full blocks.
    """

    name = "lower-quant"
    lowers = True

    target: TargetOption = "onnx"

    def run(self, graph: GraphOp, session: Session) -> None:
        recognise_all(graph, everything=self.target == "tensorrt")
        (tensorrt if self.target == "tensorrt" else onnxruntime).lower(graph, session)
