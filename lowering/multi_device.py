"""TensorRT's multi-device Attention, for a target that has none."""

from __future__ import annotations

from ..dialects.collective.ops import AllGatherOp
from ..ir.builder import Builder
from ..ir.edit import replace
from ..ir.graph import GraphOp


def gather_keys_and_values(graph: GraphOp) -> None:
    for op in graph.ops:
        axes = [axis for axis, size in graph.axes.items() if size == op.attr("nb_rank")]
        plain = len(op.operands) == 3 and op.attrs.keys() <= {"nb_rank", "scale"}
        if op.kind == "trt::Attention" and plain and axes:
            builder, (q, *rest) = Builder(op), op.operands
            k, v = (builder.op(AllGatherOp.name, x, over=axes[0], axis=2) for x in rest)
            replace(op, [builder.op("Attention", q, k, v, scale=op.attr("scale"))])
