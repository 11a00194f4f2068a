"""The `int8-kernels` pass."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Final

from ...base.quant_formats import SIGNED, UNSIGNED
from ...base.wording import counted
from ...dialects.quant.ops import DequantizeGroupsOp, DequantizeOp
from ...ir.graph import GraphOp, ops_of
from ...ir.query import known_weight, weight_of
from ...rewrite.passes import Pass, Session

_INT8_ACCURACY: Final = 4


@dataclass(frozen=True)
class Int8Kernels(Pass):
    """Lets onnxruntime round the inputs of matmuls with integer weights to int8, block by block.

    That is MatMulNBits' `accuracy_level = 4`. It is faster, and changes results a little; without
    this pass the kernels compute in floats. Put it after `quantize`. TensorRT ignores it.
    """

    name = "int8-kernels"
    lossy = True

    def run(self, graph: GraphOp, session: Session) -> None:
        stored = [op for op in ops_of(graph, DequantizeOp, DequantizeGroupsOp) if weight_of(op.q)]
        matrices = [op for op in stored if len(known_weight(op.q).shape) > 1]
        chosen = [op for op in matrices if known_weight(op.q).dtype in (*SIGNED, *UNSIGNED)]
        for op in chosen:
            op.accuracy_level = _INT8_ACCURACY
        if chosen:
            session.summaries.append(f"{self.name}: {counted(len(chosen), 'weight')}")
        else:
            session.warn(None, f"{self.name} found no integer weight; put it after quantize")
