"""The `lower-multi-device` pass."""

from __future__ import annotations

from dataclasses import dataclass

from ..dialects.collective.ops import AllGatherOp
from ..ir.builder import Builder
from ..ir.edit import replace
from ..ir.graph import GraphOp
from ..rewrite.passes import Pass, Session


@dataclass(frozen=True)
class LowerMultiDevice(Pass):
    """Lowers TensorRT's multi-device Attention to all-gathers of keys and values, and Attention.

    This lets onnxruntime run what `cp-shard{strategy=tensorrt}` made.
    """

    name = "lower-multi-device"
    lowers = True

    def run(self, graph: GraphOp, session: Session) -> None:
        for op in graph.ops:
            axes = [axis for axis, size in graph.axes.items() if size == op.attr("nb_rank")]
            plain = len(op.operands) == 3 and op.attrs.keys() <= {"nb_rank", "scale"}
            if op.kind == "trt::Attention" and plain and axes:
                builder, (q, *rest) = Builder(op), op.operands
                k, v = (builder.op(AllGatherOp.name, x, over=axes[0], axis=2) for x in rest)
                replace(op, [builder.op("Attention", q, k, v, scale=op.attr("scale"))])
