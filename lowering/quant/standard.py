"""What both targets do: keep the ops that they run, and compute the others."""

from __future__ import annotations

from ...base.dtypes import DType
from ...dialects.quant.ops import DequantizeOp, QuantizeOp, ScalingOp
from ...ir.builder import Builder
from ...ir.edit import remove_dead, replace
from ...ir.graph import GraphOp, ReturnOp, ops_of
from ...ir.lookup import op_class
from ...ir.query import producer, users
from ...ir.types import dtype_of, shape_of, tensor, type_of
from .arithmetic import Arithmetic
from .rounding import F32, number, to_bits


def compute_unsupported(graph: GraphOp, arithmetic: Arithmetic) -> None:
    """Afterwards every quantize and dequantize is one that the target has, with a float scale."""
    support = arithmetic.support
    for op in ops_of(graph, DequantizeOp):
        # No op of onnxruntime reads f4e2m1 from an input, so ONNX's own op is all that can be had.
        is_fed = dtype_of(op.q) is DType.F4E2M1 and producer(op.q) is None
        if not support.runs(op) and (support.strict or not is_fed):
            replace(op, [arithmetic.dequantize(op)])
    for op in ops_of(graph, op_class("BitCast")):
        x = op.operands[0]
        if dtype_of(x) in (DType.F8E4M3FN, DType.F8E8M0) and op.attr("to") is DType.U8:
            replace(op, [to_bits(Builder(op), arithmetic.codes(x), dtype_of(x))])
    arithmetic.forget_unused(graph)
    for op in reversed(ops_of(graph, QuantizeOp)):  # One may give another its zero point.
        if not support.runs(op):
            _encode(op, arithmetic)
    for op in ops_of(graph, ScalingOp):
        _match_types(op, arithmetic)
    remove_dead(graph)


def _encode(op: QuantizeOp, arithmetic: Arithmetic) -> None:
    """Store the codes of a quantize whose result something other than a dequantize reads."""
    q, to, support = op.q, op.to, arithmetic.support
    is_output = all(isinstance(user, ReturnOp) for user in users(q))
    if to not in support.elements and not support.strict:
        return  # ONNX has the op, and no other spelling would give onnxruntime this type.
    if to not in support.elements and not (to is DType.U8 and is_output):
        reader = next((user for user in users(q) if not isinstance(user, DequantizeOp)), op)
        raise reader.error(
            f"{support.name} has no {to} tensors, and this op needs one; quantize the model with "
            "QuantizeLinear and DequantizeLinear around float ops, or use --target onnx"
        )
    codes = arithmetic.codes(q)
    b = Builder.after(codes)
    if to in support.elements:
        saturate = op.attrs.get("saturate")
        replace(op, [b.op("quant.quantize", codes, number(b, 1), to=to, saturate=saturate)])
    else:
        replace(op, [b.cast(codes, to)])


def _match_types(op: ScalingOp, arithmetic: Arithmetic) -> None:
    """Give the scale and the float side of the op one type, which the target has."""
    b, is_quantize = Builder(op), isinstance(op, QuantizeOp)
    data, scale, *zero = op.operands
    outer = dtype_of(data if is_quantize else op.results[0])
    if op.attr("precision") or not (outer and dtype_of(scale)):
        return
    if outer is dtype_of(scale) and outer in arithmetic.support.scales:
        return
    scale = arithmetic.parameter(b, scale)
    if is_quantize:
        op.set_inputs([b.cast(data, F32), scale, *zero])
        return
    wide = tensor(F32, shape_of(op.results[0]))
    [y] = b.create(op.kind, [data, scale, *zero], op.attrs | {"to": None}, [wide]).results
    replace(op, [b.cast(y, outer)])


def spell(op: ScalingOp, kind: str, **attributes: object) -> None:
    """Replace a quantize or dequantize by an op with ONNX's operands and attributes."""
    grouping = {"axis": op.axis, "block_size": op.block}
    kinds = [type_of(op.results[0])]
    replace(op, Builder(op).create(kind, op.inputs, grouping | attributes, kinds).results)


def spell_standard(op: ScalingOp) -> None:
    if isinstance(op, DequantizeOp):
        spell(op, "DequantizeLinear")
        return
    kept = {name: op.attrs.get(name) for name in ("saturate", "precision")}
    spell(op, "QuantizeLinear", output_dtype=None if op.zero else op.attr("to"), **kept)
