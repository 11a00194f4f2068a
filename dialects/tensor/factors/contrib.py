"""Rows for onnxruntime's fused norms, activations and matmuls."""

from __future__ import annotations

from dataclasses import replace
from typing import Final

from xdsl.ir import SSAValue

from ....base import dims
from ....base.dtypes import DType
from ....ir.factors import (
    Factor,
    FactorMap,
    NoFactorsError,
    Role,
    axis_of,
    broadcast_operand,
    factors_for,
    fresh,
    ranked,
)
from ....ir.inference import HasResultTypes
from ....ir.op import Op, OperandNames
from ....ir.traits import attach
from ....ir.types import ValueType, dtype_of, shape_of, tensor
from .contraction import matmul
from .elementwise import elementwise
from .normalisation import layer_norm

MICROSOFT: Final = "com.microsoft::"

_OPERANDS: Final = {
    "Attention": "input weights bias mask_index past attention_bias past_sequence_length",
    "EmbedLayerNormalization": """input_ids segment_ids word_embedding position_embedding
        segment_embedding gamma beta mask position_ids""",
    "GroupQueryAttention": """query key value past_key past_value seqlens_k total_sequence_length
        cos_cache sin_cache position_ids attention_bias head_sink k_scale v_scale q_norm_weight
        k_norm_weight query_seqlens""",
    "MoE": "input router_probs fc1_weights fc1_bias fc2_weights fc2_bias fc3_weights fc3_bias",
    "QMoE": """input router_probs fc1_weights fc1_scales fc1_bias fc2_weights fc2_scales fc2_bias
        fc3_weights fc3_scales fc3_bias fc1_zero_points fc2_zero_points fc3_zero_points
        router_weights""",
    "MultiHeadAttention": """query key value bias key_padding_mask attention_bias past_key
        past_value past_sequence_length cache_indirection""",
}
for _kind, _names in _OPERANDS.items():
    attach(OperandNames(_names), MICROSOFT + _kind)


def contrib(names: str) -> list[str]:
    return [MICROSOFT + name for name in names.split()]


def required(op: Op, operand: int | str) -> SSAValue:
    """An operand of an op that has no signature to vouch for it."""
    if (value := op.input(operand)) is None:
        raise op.error(f"operand {op.position_of(operand)} is required")
    return value


@factors_for(*contrib("Gelu BiasGelu FastGelu QuickGelu BiasAdd"))
def _activation(op: Op) -> FactorMap:
    required(op, 0)
    return elementwise(op)


@factors_for(*contrib("BiasSplitGelu"))
def _bias_split_gelu(op: Op) -> FactorMap:
    shape = ranked(required(op, 0))
    half = dims.exact_div(shape[-1], 2) if shape and shape[-1] is not None else None
    if half is None:
        raise NoFactorsError
    rows, halves = fresh(shape[:-1]), (Factor(2, Role.WHOLE), Factor(half))
    return FactorMap([[*rows, halves], [halves]], [[*rows, halves[1]]])


@factors_for("::SimplifiedLayerNormalization", *contrib("SimplifiedLayerNormalization"))
def _simplified_layer_norm(op: Op) -> FactorMap:
    factors = layer_norm(op, required(op, 0), op.attr("axis", -1), Role.WHOLE)
    dtypes = [dtype_of(required(op, 1)), DType.F32]
    return replace(factors, results=factors.results[:2], dtypes=dtypes)


@factors_for(*contrib("SkipLayerNormalization SkipSimplifiedLayerNormalization"))
def _skip_layer_norm(op: Op) -> FactorMap:
    factors = layer_norm(op, required(op, 0), -1, Role.WHOLE)
    results = [*factors.results, factors.results[0]]
    return replace(factors, results=results, dtypes=[None, DType.F32, DType.F32])


@factors_for(*contrib("EmbedLayerNormalization"))
def _embed_layer_norm(op: Op) -> FactorMap:
    ids, table = ranked(required(op, "input_ids")), ranked(required(op, "word_embedding"))
    if len(ids) != 2 or len(table) != 2:
        raise op.error("needs ids and a word embedding of rank 2")
    # Positions and the mask's length both count along the sequence.
    tokens, hidden = [Factor(ids[0]), Factor(ids[1], Role.WHOLE)], Factor(table[1], Role.WHOLE)
    positions = broadcast_operand(op.input("position_ids"), tokens)
    dtype = dtype_of(required(op, "word_embedding"))
    return FactorMap(
        [tokens, tokens, None, None, None, None, None, tokens, positions][: len(op.inputs)],
        [[*tokens, hidden], tokens[:1], [*tokens, hidden]],
        [dtype, DType.I32, dtype],
    )


def matmul_order(op: Op, side: str, rank: int) -> list[int]:
    """The permutation that FusedMatMul applies to operand `side`, "A" or "B"."""
    order = list(range(rank))
    if rank > 2 and op.attr(f"transBatch{side}"):
        order = [*order[1:-1], 0, rank - 1]
    if rank > 1 and op.attr(f"trans{side}"):
        order[-2:] = order[:-3:-1]
    return order


@factors_for(*contrib("FusedMatMul"))
def _fused_matmul(op: Op) -> FactorMap:
    shapes = [ranked(required(op, index)) for index in (0, 1)]
    orders = [matmul_order(op, side, len(shape)) for side, shape in zip("AB", shapes, strict=True)]
    a, b = (tuple(s[axis] for axis in order) for s, order in zip(shapes, orders, strict=True))
    factors = matmul(op, a, b)
    factors.operands = [
        [(layout or ())[order.index(axis)] for axis in range(len(order))]
        for layout, order in zip(factors.operands, orders, strict=True)
    ]
    return factors


@factors_for(*contrib("GemmFastGelu"))
def _gemm_fast_gelu(op: Op) -> FactorMap:
    product = matmul(op, ranked(required(op, 0)), ranked(required(op, 1)))
    bias = [broadcast_operand(v, product.results[0] or ()) for v in op.operands[2:]]
    return FactorMap([*product.operands, *bias], product.results, is_matmul=True).whole(-1)


@HasResultTypes.on(*contrib("MatMulNBits"))
def _matmul_nbits(op: Op) -> list[ValueType]:
    """Most become a MatMul on import. Those that stay, such as with computed weights, run whole."""
    x, columns = required(op, 0), op.attr("N")
    shape = shape_of(x)
    is_known = shape and isinstance(columns, int) and columns > 0
    return [tensor(dtype_of(x), (*shape[:-1], columns) if shape and is_known else None)]


@HasResultTypes.on(*contrib("MoE QMoE"))
def _mixture_of_experts(op: Op) -> list[ValueType]:
    """They run whole, until `fuse-experts` takes them apart."""
    x = required(op, 0)
    return [tensor(dtype_of(x), shape_of(x))]


def packed_per_byte(op: Op) -> int:
    """How many elements of a GatherBlockQuantized's table share a byte of its last axis."""
    if dtype_of(required(op, 0)) is not DType.U8:
        return 1
    if (bits := op.attr("bits", 4)) not in (2, 4, 8):
        raise op.error(f"bits must be 2, 4 or 8, not {bits}")
    return 8 // bits


@factors_for(*contrib("GatherBlockQuantized"))
def _gather_block_quantized(op: Op) -> FactorMap:
    stored, indices = ranked(required(op, 0)), fresh(ranked(required(op, 1)))
    axis = axis_of(op, op.attr("gather_axis", 0), len(stored))
    blocked = axis_of(op, op.attr("quantize_axis", 1), len(stored))
    table = fresh(stored, Role.WHOLE)
    width = Factor(dims.product([stored[-1], packed_per_byte(op)]), Role.WHOLE)
    row = [*table[:-1], width]
    parameters = [fresh(ranked(value), Role.WHOLE) for value in op.operands[2:]]
    sizes = [layout[axis].size if len(layout) == len(table) else None for layout in parameters]
    if axis != blocked and all(dims.same(size, stored[axis]) for size in sizes):
        table[axis].role = Role.LOOKUP
        for layout in parameters:
            layout[axis] = table[axis]
    result = [*row[:axis], *indices, *row[axis + 1 :]]
    return FactorMap([table, indices, *parameters], [result], [dtype_of(required(op, 2))])


@factors_for(*contrib("CausalConvWithState"))
def _causal_convolution(op: Op) -> FactorMap:
    """Each channel has its own kernel and state. Only the plain, channels-first form has a row."""
    x, kernel = ranked(required(op, 0)), ranked(required(op, 1))
    special = {k for k, v in op.attrs.items() if v} - {"activation", "dilation", "ndim"}
    if special or len(x) != 3 or len(kernel) != 3 or kernel[2] is None:
        raise NoFactorsError
    batch, channels = fresh(x[:2])
    kept = (kernel[2] - 1) * op.attr("dilation", 1)
    length, one, taps, history = fresh([x[2], 1, kernel[2], kept], Role.WHOLE)
    layout, state = [batch, channels, length], [batch, channels, history]
    operands = [layout, [channels, one, taps], [channels], state]
    return FactorMap(operands[: len(op.inputs)], [layout, state])
