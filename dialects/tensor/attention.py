"""Writes Attention, or its cache, out in plain ops."""

from __future__ import annotations

import math

from xdsl.ir import SSAValue

from ...base.dims import Dim, exact_div
from ...base.dtypes import DType
from ...ir.builder import Builder
from ...ir.declined import Declined
from ...ir.edit import replace
from ...ir.query import known_dims
from ...ir.types import NONE, dtype_of, stated_dims, tensor, value_type
from .factors.attention import has_positions
from .masks import write_out_positions
from .standard import AttentionOp


def take_cache_out(op: AttentionOp) -> None:
    """Let Concats lengthen the cache, so that the op has operands of rank 4 and no past."""
    past_key, past_value, b = op.past_key, op.past_value, Builder(op)
    shapes = [stated_dims(value) for value in op.operands[:3]]
    if past_key is None or past_value is None or any(not each or None in each for each in shapes):
        return

    def by_head(x: SSAValue, heads: Dim) -> SSAValue:
        if len(shape := known_dims(x)) == 4:
            return x
        return b.move(b.reshape(x, [*shape[:2], heads, exact_div(shape[2], heads)]), 2, 1)

    if has_positions(op):
        write_out_positions(b, op, b.range(0, known_dims(op.query)[-2]))
    pairs = ((past_key, op.key), (past_value, op.value))
    cache = [b.concat([past, by_head(new, known_dims(past)[1])], 2) for past, new in pairs]
    query = by_head(op.query, op.attr("q_num_heads"))
    attributes = op.attrs | {"q_num_heads": None, "kv_num_heads": None}
    types = [tensor(dtype_of(query), [*known_dims(query)[:3], known_dims(past_value)[3]])]
    types += [NONE, NONE, value_type(op.results[3])] if len(op.results) > 3 else []
    y, *others = b.create(op.kind, [query, *cache, op.mask], attributes, types).results
    if query is not op.query:
        y = b.reshape(b.move(y, 1, 2), stated_dims(op.results[0]))
    replace(op, [y, *cache, *others[2:]])


def plain_attention(
    b: Builder, op: AttentionOp, mask: SSAValue | None, *, guarded: bool = False
) -> list[SSAValue]:
    """The result, and the scores at the stage that `qk_matmul_output_mode` asks for.

    The op has rank 4 and no past, and `mask` holds all that the op hides. Unless it is `guarded`,
    the result is NaN for a query that sees no key: see `zeros_for_blind_queries`.
    """
    q, k, v = op.query, op.key, op.value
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
    if guarded and mask is not None:
        weights = zeros_for_blind_queries(b, weights, mask)
    result = _grouped_product(b, weights, b.cast(v, dtype))
    stage: int = op.attr("qk_matmul_output_mode")
    scores = (raw, capped, biased, weights)[stage]
    if scores is weights and mask is not None and not guarded:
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
