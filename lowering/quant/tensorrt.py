"""Lowers the quant dialect to what TensorRT builds: symmetric, signed, and in full blocks."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Final

from xdsl.ir import SSAValue

from ...base.dims import ceil_div, estimate, exact_div
from ...base.dtypes import DType
from ...base.quant_formats import COMPUTE_TYPES, LIMITS, SIGNED, Scheme
from ...base.weights import Weight, views
from ...base.weights.packing import Copy, Reinterpret, recentre
from ...dialects.collective.ops import CollectiveOp, ShardOp
from ...dialects.quant.ops import DequantizeOp, QuantizeBlocksOp, QuantizeOp, ScalingOp
from ...ir.builder import Builder
from ...ir.edit import replace
from ...ir.graph import GraphOp, ops_of
from ...ir.lookup import op_class
from ...ir.names import name_of
from ...ir.op import Op
from ...ir.query import known_dims, known_weight, origin_of, path_to, producer, users, weight_of
from ...ir.types import dtype_of, shape_of, type_of
from ...rewrite.passes import Session
from ...rewrite.rules import RuleSet
from ...rewrite.rules.builtins import dim, rank
from .arithmetic import Arithmetic
from .contents import all_zero, positive
from .groups import lower_groups
from .standard import compute_unsupported, expand_scales, spell, spell_standard
from .support import (
    DOCUMENTED_BLOCKS,
    TENSORRT,
    has_full_blocks,
    is_blocks_wide,
    is_documented,
    moved_operands,
)

RULES: Final = RuleSet(Path(__file__).with_name("tensorrt.rules"))
RULES.function(all_zero)
RULES.function(positive)

_EXACT_IN_F32: Final = 1 << 24
_CARRIERS: Final = ("Cast", "Reshape", "Transpose")


def lower(graph: GraphOp, session: Session) -> None:
    lower_groups(graph, Arithmetic(TENSORRT), session)
    _separate_shared_weights(graph)
    RULES.apply(graph, session.rules)
    arithmetic = Arithmetic(TENSORRT)
    expand_scales(graph, arithmetic)
    _remark_on_missing_kernels(graph, session)
    for op in ops_of(graph, op_class("MatMulInteger")):
        _multiply_codes(op, arithmetic)
    for op in ops_of(graph, op_class("MatMul"), op_class("Gemm")):
        _separate_formats(op, arithmetic)
    for op in ops_of(graph, op_class("Cast")):
        x = op.operands[0]
        if dtype_of(x) in LIMITS and op.attr("to") in COMPUTE_TYPES and moved_operands(producer(x)):
            replace(op, [Builder(op).cast(arithmetic.codes(x), op.attr("to"))])
    compute_unsupported(graph, arithmetic)
    for op in reversed(ops_of(graph, ScalingOp)):
        _spell(op)


def _remark_on_missing_kernels(graph: GraphOp, session: Session) -> None:
    lacking = [op for op in ops_of(graph, DequantizeOp) if not TENSORRT.runs(op)]
    integer = ops_of(graph, op_class("MatMulInteger"))
    ops = [op for op in (*lacking, *integer) if op.results[0].first_use]
    others = f" and {len(ops) - 1} more ops" if len(ops) > 1 else ""
    message = (
        f"TensorRT has no quantized form for this op{others} (it documents signed, symmetric "
        "values: int4 in full blocks of 64 or 128, int8 and fp8 by channel, mxfp8 and nvfp4); "
        "the same results are computed in f32, without its narrow kernels"
    )
    if any(dtype_of(op.q) is DType.I4 and not is_documented(op) for op in lacking):
        message += "; quantize{format=int4 block=64} gives a float model such blocks"
    if ops:
        session.remark(ops[0], message)


@RULES.function
def documented_block(y: SSAValue) -> int | None:
    """A smaller block that TensorRT documents, if the weight's blocks or rows are made of such."""
    op = producer(y)
    assert isinstance(op, DequantizeOp)
    if op.axis is None or rank(op.q) != 2 or (op.block is not None and is_documented(op)):
        return None
    length = op.block or dim(op.q, 1 - op.axis % 2) or 1
    sizes = DOCUMENTED_BLOCKS.get(dtype_of(op.q), ())
    return next((size for size in sizes if exact_div(length, size) is not None), None)


@RULES.builder
def in_smaller_blocks(b: Builder, y: SSAValue, block: int) -> SSAValue:
    op = producer(y)
    assert isinstance(op, DequantizeOp) and op.axis is not None
    scales, shape, axis = known_weight(op.scale), known_dims(op.q), op.axis % 2
    if op.block is None:
        axis, scales = 1 - axis, views.Reshape(scales, (1, shape[1]) if axis else (shape[0], 1))
    count = ceil_div(shape[axis], block)
    repeated = views.Repeat(scales, axis, op.block // block if op.block else estimate(count), count)
    constant = b.constant(repeated, name=name_of(op.scale))
    return b.op(op.kind, op.q, constant, **op.attrs | {"axis": axis, "block": block})


@RULES.function
def signed_type(value: SSAValue) -> DType:
    return SIGNED[dtype_of(value)]


@RULES.function
def type_number(value: SSAValue) -> int:
    return int(dtype_of(value))


@RULES.function
def runs(value: SSAValue) -> bool:
    op = producer(value)
    return isinstance(op, ScalingOp) and TENSORRT.runs(op)


@RULES.function
def has_dynamic_kernel(q: SSAValue) -> bool:
    """It blocks one of the last two of two or three axes, and only dequantizes read its results."""
    op, axes = producer(q), rank(q)
    assert isinstance(op, QuantizeBlocksOp)
    if axes not in (2, 3) or op.axis % axes < axes - 2 or not has_full_blocks(op):
        return False
    is_mx = Scheme.of(op.scale_type) is Scheme.POWER_OF_TWO
    if is_mx and axes == 2 and not is_blocks_wide(op.scales, op.axis):
        return False  # The builder fails on a matrix that is one block wide.
    readers = [user for result in op.results for user in users(result)]
    if not all(isinstance(user, DequantizeOp) and TENSORRT.runs(user) for user in readers):
        return False
    is_pair = all(tuple(u.operands) == op.results and u.attr("block") == 32 for u in readers)
    return dtype_of(op.x) in COMPUTE_TYPES and (is_pair or not is_mx)


@RULES.builder
def recentred(b: Builder, value: SSAValue) -> SSAValue:
    return b.constant(recentre(known_weight(value)), name=name_of(value))


@RULES.builder
def converted(b: Builder, value: SSAValue, to: DType) -> SSAValue:
    return b.constant(views.Cast(known_weight(value), to), name=name_of(value))


@RULES.builder
def as_bytes(b: Builder, value: SSAValue) -> SSAValue:
    return b.constant(Reinterpret(known_weight(value), DType.U8), name=name_of(value))


def _spell(op: ScalingOp) -> None:
    """FP8 activations get the names that TensorRT's own exporters give them."""
    is_quantize = isinstance(op, QuantizeOp)
    source = op if is_quantize else producer(op.operands[0])
    is_fp8 = isinstance(source, QuantizeOp) and source.to is DType.F8E4M3FN and not source.block
    if not is_fp8 or op.block:
        spell_standard(op)
    else:
        spell(op, f"trt::TRT_FP8{'Quantize' if is_quantize else 'Dequantize'}Linear")


def _dequantize_behind(value: SSAValue) -> Op | None:
    while (op := producer(value)) and (op.kind == "Cast" or moved_operands(op)):
        value = op.operands[0]
    return producer(value, "quant.dequantize", "trt::TRT_MXFP8DequantizeLinear")


def _format(op: Op) -> tuple[DType, int | None] | None:
    if not isinstance(op, DequantizeOp) or not TENSORRT.runs(op):
        return None
    return dtype_of(op.q), op.block


def _separate_formats(op: Op, arithmetic: Arithmetic) -> None:
    """The builder fails on a quantized activation whose partner is quantized in another way."""
    first, second = map(_dequantize_behind, op.operands[:2])
    if first is None or second is None or (_format(first) and _format(first) == _format(second)):
        return
    for side in dict.fromkeys((first, second)):
        if isinstance(side, DequantizeOp) and isinstance(side.q.owner, QuantizeOp):
            replace(side, [arithmetic.dequantize(side)])


def _multiply_codes(op: Op, arithmetic: Arithmetic) -> None:
    """TensorRT multiplies only floats. Sums above 2^24 round, as a later Cast rounds them too."""
    inner = dim(op.operands[0], -1)
    low, high = LIMITS[DType.U8]
    is_exact = isinstance(inner, int) and inner * (high - low) ** 2 <= _EXACT_IN_F32
    if not is_exact and not _only_becomes_float(op.results[0]):
        raise op.error(
            "TensorRT has no integer matmul, and f32 may not hold these sums exactly; "
            "Cast the result to a float type"
        )
    b, sides = Builder(op), list[SSAValue]()
    for index in (0, 1):
        side, zero = arithmetic.codes(op.operands[index]), op.input(index + 2)
        if zero is not None and not all_zero(zero):
            offset = arithmetic.parameter(b, zero)
            is_per_row = index == 0 and rank(zero) == 1 and shape_of(zero) != (1,)
            side = b.op("Sub", side, b.op("Unsqueeze", offset, [1]) if is_per_row else offset)
        sides.append(side)
    replace(op, [b.cast(b.op("MatMul", *sides), DType.I32)])


def _only_becomes_float(value: SSAValue) -> bool:
    return all(
        user.attr("to").is_float
        if user.kind == "Cast"
        else (user.kind in ("Add", "Reshape", "Split") or isinstance(user, CollectiveOp | ShardOp))
        and all(map(_only_becomes_float, user.results))
        for user in users(value)
    )


def _separate_shared_weights(graph: GraphOp) -> None:
    """Copy the shared quantized weights that TensorRT's builder cannot take.

    It merges matmuls that read one activation, such as Q, K and V, and fails or crashes if it
    merges the same quantized weights twice, as it would in ALBERT's layers.
    """
    matmuls = ops_of(graph, op_class("MatMul"), op_class("Gemm"))
    siblings, readers = Counter(op.operands[0] for op in matmuls), Counter[Weight]()
    for matmul in matmuls:
        x, w, *rest = matmul.inputs
        first = producer(origin_of(matmul.operands[1], *_CARRIERS))
        if not isinstance(first, DequantizeOp) or siblings[matmul.operands[0]] < 2:
            continue
        if (data := weight_of(first.q)) is None:
            continue
        if readers[data]:
            b = Builder(matmul)
            w = b.constant(Copy(data, readers[data]), name=name_of(first.q))
            for op in (first, *path_to(matmul.operands[1], *_CARRIERS)):
                types = [type_of(op.results[0])]
                [w] = b.create(op.kind, [w, *op.inputs[1:]], op.attrs, types).results
            matmul.set_inputs([x, w, *rest])
        readers[data] += 1
