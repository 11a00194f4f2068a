"""If, Loop and Scan, of which TensorRT takes fewer forms than ONNX has."""

from __future__ import annotations

from xdsl.ir import SSAValue

from ...base.dtypes import DType
from ...ir.builder import Builder
from ...ir.graph import GraphOp
from ...ir.names import name_of
from ...ir.op import Op
from ...ir.query import origin_of, producer
from ...ir.regions import edges_of
from ...ir.types import dtype_of, stated_dims
from ...rewrite.rules.builtins import rank, scalar
from .sizes import has_scan_outputs


def _yielded(op: Op, name: str) -> list[SSAValue]:
    end = op.named_regions[name].block.last_op
    return [] if end is None else list(end.operands)


def state_condition(op: Op) -> None:
    """Give a Loop a condition that is the result of an op.

    TensorRT's parser renames that tensor after the body's argument, even if it is an input of the
    network. With no condition, it leaves the argument undefined.
    """
    if op.kind == "Loop" and producer(first := op.input("cond")) is None:
        b = Builder(op)
        op.set_input(1, b.op("And", first, first) if first else b.constant(True, DType.BOOL))


def control_fault(op: Op) -> str | None:
    if op.regions and DType.U8 in map(dtype_of, (*op.reads(), *op.results)):
        return "TensorRT has u8 for inputs and outputs only"
    if op.kind == "If":
        for pair in zip(_yielded(op, "then_branch"), _yielded(op, "else_branch"), strict=True):
            if len(set(map(rank, pair)) - {None}) > 1:
                return "TensorRT needs both branches to give the same number of dims"
    if op.kind == "Loop" and has_scan_outputs(op) and _may_end_early(op):
        return "TensorRT pads the scan outputs of a loop that its condition ends"
    if op.kind == "Scan" and (outer := op.parent_op()) is not None and outer.name == op.name:
        return "TensorRT has no Scan inside a Scan, nor the batch axis of opset 8"
    return None


def control_risk(op: Op) -> str | None:
    """Why TensorRT may refuse the op. That depends on sizes which only its profile gives."""
    for edge in edges_of(op):
        shapes = [stated_dims(value) for value in edge.operands]
        pairs = [pair for pair in zip(*shapes, strict=False) if len(set(pair)) > 1]
        if edge.is_carried and pairs:
            return "TensorRT cannot build a loop whose carried values change their shapes"
        if any(not isinstance(dim, int) for pair in pairs for dim in pair):
            condition = origin_of(op.operands[0], "Cast", "Not", "Reshape", "Squeeze")
            is_input = isinstance(condition.owner.parent_op(), GraphOp) and not producer(condition)
            name = name_of(condition) if is_input else "INPUT"
            return (
                "TensorRT may fail to build branches whose results differ in a dynamic size; "
                f"compile each by itself, with --input-values {name}:0 and {name}:1"
            )
    return None


def _may_end_early(loop: Op) -> bool:
    first, again = loop.input("cond"), origin_of(_yielded(loop, "body")[0], "Identity")
    is_kept = again is loop.named_regions["body"].block.args[1]
    return not ((first is None or scalar(first)) and (is_kept or scalar(again)))
