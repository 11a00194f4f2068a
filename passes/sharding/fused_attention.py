"""TensorRT's multi-device Attention, which gathers keys and values itself."""

from __future__ import annotations

from ...dialects.collective.ops import AllGatherOp
from ...dialects.tensor.factors.attention import has_positions
from ...dialects.tensor.standard import AttentionOp
from ...ir.builder import Builder
from ...ir.edit import replace
from ...ir.factors import ranked
from ...ir.graph import GraphOp
from ...ir.op import Op
from ...ir.query import producer
from ...ir.types import value_type


def fusion_obstacle(op: Op) -> str | None:
    """Why TensorRT's multi-device Attention cannot be trusted with this op."""
    if len(op.operands) > 3 or len(op.results) > 1 or has_positions(op):
        return "has a mask or a cache, whose meaning across ranks TensorRT does not document"
    if op.attr("softcap") or len(ranked(op.operands[0])) != 4:
        return "has a softcap or packed heads"
    return None


def fuse_gathers(graph: GraphOp, mesh_axis: str) -> None:
    """Let each Attention whose K and V come straight from a gather do that itself."""
    if len(graph.axes) > 1:
        return  # The op names no group, so it spans the whole mesh.
    for op in graph.ops:
        if not isinstance(op, AttentionOp) or fusion_obstacle(op):
            continue
        gathers = [g for v in op.operands[1:] if (g := producer(v, AllGatherOp.name))]
        if [(g.attr("over"), g.attr("axis")) for g in gathers] == [(mesh_axis, 2)] * 2:
            inputs = [op.operands[0], *(gather.operands[0] for gather in gathers)]
            attributes = {"scale": op.attr("scale"), "nb_rank": graph.axes[mesh_axis]}
            types = [value_type(op.results[0])]
            replace(op, Builder(op).create("trt::Attention", inputs, attributes, types).results)
