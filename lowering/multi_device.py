"""The `lower-multi-device` pass."""

from __future__ import annotations

from dataclasses import dataclass

from ..base.dtypes import DType
from ..dialects.collective.ops import AllGatherOp
from ..ir.builder import Builder
from ..ir.edit import replace
from ..ir.graph import GraphOp
from ..ir.op import Op
from ..ir.types import dtype_of
from ..rewrite.passes import Pass, Session
from .targets import TargetOption


@dataclass(frozen=True)
class LowerMultiDevice(Pass):
    """Lowers TensorRT's multi-device Attention to all-gathers of keys and values, and Attention.

    This lets onnxruntime run what `cp-shard{strategy=tensorrt}` made. For TensorRT the op stays
    if it is in f16 or bf16, the types that TensorRT documents for it.

    target: Who reads the result.
    """

    name = "lower-multi-device"
    lowers = True

    target: TargetOption = "onnx"

    def run(self, graph: GraphOp, session: Session) -> None:
        ops = [op for op in graph.ops if op.kind == "trt::Attention" and op.attr("nb_rank")]
        if self.target == "onnx":
            for op in ops:
                _gather(op, graph)
            return
        spread = [op for op in ops if op.attr("nb_rank") > 1]
        wide = [op for op in spread if dtype_of(op.operands[0]) not in (DType.F16, DType.BF16)]
        if kept := [op for op in spread if op not in wide]:
            session.remark(kept[0], "TensorRT's multi-device Attention needs SM 100 or later")
        limit = "TensorRT's multi-device Attention takes f16 and bf16 only"
        if wide:
            session.remark(wide[0], f"{limit}, so keys and values are gathered instead")
        for op in wide:
            if not _gather(op, graph):
                raise op.error(f"{limit}; cast its operands")


def _gather(op: Op, graph: GraphOp) -> bool:
    """Replace the op, if it has no mask and a mesh axis has its number of ranks."""
    axes = [axis for axis, size in graph.axes.items() if size == op.attr("nb_rank")]
    if (
        len(op.operands) != 3
        or op.attrs.keys() - {"nb_rank", "scale", "TRT_decomposable"}
        or not axes
    ):
        return False
    builder, (q, *rest) = Builder(op), op.operands
    k, v = (builder.op(AllGatherOp.name, x, over=axes[0], axis=2) for x in rest)
    replace(op, [builder.op("Attention", q, k, v, scale=op.attr("scale"))])
    return True
