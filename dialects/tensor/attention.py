"""Writes Attention out in plain ops, for readers that lack one of its features."""

from __future__ import annotations

import math

from xdsl.ir import SSAValue

from ...base.dims import exact_div
from ...base.dtypes import DType
from ...ir.builder import Builder
from ...ir.declined import Declined
from ...ir.query import known_dims
from ...ir.types import dtype_of
from .standard import AttentionOp


def plain_attention(
    b: Builder, op: AttentionOp, q: SSAValue, k: SSAValue, v: SSAValue, mask: SSAValue | None
) -> list[SSAValue]:
    """The result, and the scores at the stage that `qk_matmul_output_mode` asks for.

    The operands have rank 4, and the mask holds all that the op hides. The result is NaN for a
    query that sees no key: see `zeros_for_blind_queries`.
    """
    dtype, head_size, scale = dtype_of(q), known_dims(q)[3], op.attr("scale")
    if scale is None:
        if not isinstance(head_size, int):
            raise Declined("the default scale needs a static head size")
        scale = 1 / math.sqrt(head_size)
    # In f16, half on each side keeps both within its range. Otherwise the long keys are spared.
    of_keys = math.sqrt(abs(scale)) or 1 if dtype is DType.F16 else 1
    keys = b.transpose(b.times(k, of_keys), [0, 1, 3, 2])
    raw = capped = _grouped_product(b, b.times(q, scale / of_keys), keys)
    if cap := op.attr("softcap"):
        limit = b.like(cap, raw)
        capped = b.op("Mul", b.op("Tanh", b.op("Div", raw, limit)), limit)

    biased, bias = capped, mask
    if bias is not None:
        if dtype_of(bias) is DType.BOOL:
            bias = b.op("Where", bias, b.like(0, q), b.like(-math.inf, q))
        biased = b.op("Add", capped, bias)
    precision = DType(op.attr("softmax_precision", dtype))
    weights = b.cast(b.op("Softmax", b.cast(biased, precision), axis=-1), dtype)
    result = _grouped_product(b, weights, b.cast(v, dtype))
    stage: int = op.attr("qk_matmul_output_mode")
    scores = (raw, capped, biased, weights)[stage]
    if scores is weights and mask is not None:
        scores = zeros_for_blind_queries(b, weights, mask)
    return [result, scores]


def zeros_for_blind_queries(b: Builder, rows: SSAValue, mask: SSAValue) -> SSAValue:
    """Zeros for a query that sees no key, as in ONNX."""
    peak = b.op("ReduceMax", mask, [-1], keepdims=1)
    if dtype_of(mask) is DType.BOOL:
        return b.op("Where", peak, rows, b.like(0, rows))
    return b.op("Where", b.op("Equal", peak, b.like(-math.inf, mask)), b.like(0, rows), rows)


def _grouped_product(b: Builder, x: SSAValue, shared: SSAValue) -> SSAValue:
    """The heads that share a KV head become its rows, so that it need not be repeated."""
    (batch, heads, rows, depth), (_, own, _, columns) = known_dims(x), known_dims(shared)
    if (group := exact_div(heads, own)) is None:
        raise Declined(f"{own} heads do not divide {heads}")
    product = b.op("MatMul", b.reshape(x, [batch, own, group * rows, depth]), shared)
    return b.reshape(product, [batch, heads, rows, columns])
