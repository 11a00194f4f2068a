"""What `attention.rules` calls: masks, and attention in plain ops."""

from __future__ import annotations

import math
from functools import partial, reduce
from pathlib import Path
from typing import Final

import numpy as np
from xdsl.ir import SSAValue

from ...base.dims import Dim, differ, exact_div, same
from ...base.dtypes import DType
from ...dialects.tensor.masks import position_tests
from ...dialects.tensor.standard import AttentionOp
from ...ir.builder import Builder
from ...ir.declined import Declined
from ...ir.query import array_of, dims_of, known_dims, origin_of, producer
from ...ir.types import dtype_of, type_of
from ...rewrite.rules import RuleSet
from ...rewrite.rules.builtins import dim, splat
from .indices import counts_from_front

RULES: Final = RuleSet(Path(__file__).with_name("attention.rules"))

_SCORES: Final = 3
_KERNEL_TYPES: Final = (DType.F32, DType.F16, DType.BF16)


def _past_length(op: AttentionOp) -> Dim:
    return 0 if op.past_key is None else known_dims(op.past_key)[2]


def _windows(op: AttentionOp) -> tuple[int, int]:
    return op.attr("left_window_size"), op.attr("right_window_size")


@RULES.function
def needs_explicit_mask(op: AttentionOp) -> bool:
    mask, has_past = op.mask, op.past_key is not None
    if op.key_lengths is not None or _windows(op) != (-1, -1):
        return True
    if op.attr("is_causal") and (mask is not None or has_past or needs_plain_ops(op)):
        return True
    return not has_past and mask is not None and differ(dim(mask, -1), dim(op.key, 2))


@RULES.function
def needs_plain_ops(op: AttentionOp) -> bool:
    q, k, v = op.query, op.key, op.value
    return (
        op.attr("softcap") != 0
        or op.attr("softmax_precision", dtype_of(q)) != dtype_of(q)
        or op.attr("scale", 1) < 0
        or not same(dim(k, 3), dim(v, 3))
        or dtype_of(v) != dtype_of(q)
        or dtype_of(q) not in _KERNEL_TYPES
        or any(scores.first_use for scores in op.results[_SCORES:])
        or _breaks_the_builder(op)
    )


def _breaks_the_builder(op: AttentionOp) -> bool:
    """It fails on operands that are widened to f32, and on one query beside transposed keys."""
    sources = (origin_of(x, "Identity", "Reshape", "Transpose") for x in op.operands[:3])
    casts = filter(None, (producer(x, "Cast") for x in sources))
    if dtype_of(op.query) is DType.F32 and any(dtype_of(c.operands[0]).bits < 32 for c in casts):
        return True
    is_alone = dim(op.query, 0) == 1 and dim(op.query, 2) == 1
    return is_alone and any(producer(x, "Transpose") for x in (op.key, op.value))


@RULES.builder
def explicit_mask(b: Builder, op: AttentionOp) -> SSAValue:
    """The op's mask at full width, with what its attributes and lengths forbid masked out too."""
    rows, columns = known_dims(op.query)[2], _past_length(op) + known_dims(op.key)[2]
    mask, allowed = op.mask, _allowed_by_position(b, op, rows, columns)
    if mask is None:
        assert allowed is not None
        return allowed
    is_boolean = dtype_of(mask) is DType.BOOL
    mask = mask if is_boolean else b.cast(mask, dtype_of(op.query))
    blocked = b.like(False if is_boolean else -math.inf, mask)
    *outer, width = known_dims(mask)
    if differ(width, columns) or (op.key_lengths is not None and width != columns):
        mask = b.concat([mask, b.expand(blocked, [*outer, columns - width])], len(outer))
    if allowed is None:
        return mask
    return b.op("And", allowed, mask) if is_boolean else b.op("Where", allowed, mask, blocked)


def _allowed_by_position(b: Builder, op: AttentionOp, rows: Dim, columns: Dim) -> SSAValue | None:
    keys, lengths = b.range(0, columns), op.key_lengths
    start = _past_length(op) if lengths is None else -rows
    queries = b.reshape(b.range(start, start + rows), [rows, 1])
    tests: list[SSAValue] = []
    if lengths is not None:
        batch = known_dims(lengths)[0]
        lengths = b.reshape(lengths, [batch, 1, 1, 1])
        queries = b.op("Add", queries, lengths)
        tests.append(b.expand(b.op("Less", keys, lengths), [batch, 1, rows, columns]))
    tests += position_tests(b, keys, queries, op.attr("is_causal"), *_windows(op))
    return reduce(partial(b.op, "And"), reversed(tests)) if tests else None


@RULES.builder
def plain_attention(b: Builder, op: AttentionOp) -> list[SSAValue]:
    """The result, and the scores at the stage that `qk_matmul_output_mode` asks for."""
    q, k, v = op.query, op.key, op.value
    dtype, (_, heads, _, head_size) = dtype_of(q), known_dims(q)
    scale = op.attr("scale")
    if scale is None:
        if not isinstance(head_size, int):
            raise Declined("the default scale needs a static head size")
        scale = 1 / math.sqrt(head_size)
    root = math.sqrt(abs(scale))  # Half on each side keeps the product within f16's range.
    q = b.op("Mul", q, b.like(math.copysign(root, scale), q))
    k = _repeat_heads(b, b.op("Mul", k, b.like(root, k)), heads)
    raw = capped = b.op("MatMul", q, b.transpose(k, [0, 1, 3, 2]))
    if cap := op.attr("softcap"):
        limit = b.like(cap, raw)
        capped = b.op("Mul", b.op("Tanh", b.op("Div", raw, limit)), limit)

    biased, bias, blocked = capped, op.mask, b.like(-math.inf, q)
    if bias is not None:
        if dtype_of(bias) is DType.BOOL:
            bias = b.op("Where", bias, b.like(0, q), blocked)
        biased = b.op("Add", capped, bias)
    precision = DType(op.attr("softmax_precision", dtype))
    weights = b.cast(b.op("Softmax", b.cast(biased, precision), axis=-1), dtype)
    weights = zeros_where_blocked(b, weights, op.mask)
    result = b.op("MatMul", weights, _repeat_heads(b, b.cast(v, dtype), heads))
    return [result, (raw, capped, biased, weights)[op.attr("qk_matmul_output_mode")]]


@RULES.builder
def own_attention(b: Builder, op: AttentionOp) -> SSAValue:
    """Without `TRT_decomposable`, a build fails unless there is a fused kernel for the shapes."""
    how = {"is_causal": op.attr("is_causal"), "scale": op.attr("scale"), "TRT_decomposable": 1}
    return b.create("trt::Attention", op.inputs, how, [type_of(op.results[0])]).results[0]


@RULES.builder
def zeros_where_blocked(b: Builder, rows: SSAValue, mask: SSAValue | None) -> SSAValue:
    """Zeros for a query that sees no key, as in ONNX. TensorRT promises nothing there.

    A NaN in a padded row would reach every other row through the next layer's values.
    """
    if mask is None or _shows_a_key(mask):
        return rows
    peak = b.op("ReduceMax", mask, [-1], keepdims=1)
    if dtype_of(mask) is DType.BOOL:
        return b.op("Where", peak, rows, b.like(0, rows))
    return b.op("Where", b.op("Equal", peak, b.like(-math.inf, mask)), b.like(0, rows), rows)


def _shows_a_key(mask: SSAValue) -> bool:
    """Whether that is certain in every row: the mask is constant, finite, or only causal."""
    mask = origin_of(mask, "Expand")
    if (values := array_of(mask)) is not None:
        visible = values if values.dtype == bool else values > -math.inf
        return bool(np.atleast_1d(visible).any(axis=-1).all())
    if (choice := producer(mask, "Where")) is not None and dtype_of(mask).is_float:
        return all((fill := splat(x)) is not None and fill > -math.inf for x in choice.operands[1:])
    if (test := producer(mask, "LessOrEqual")) is not None:
        keys, queries = test.operands
        first = dims_of(steps.operands[0] if (steps := producer(keys, "Range")) else keys)
        return first is not None and first[:1] == (0,) and counts_from_front(queries)
    return False


def _repeat_heads(b: Builder, x: SSAValue, heads: Dim) -> SSAValue:
    batch, own, length, size = known_dims(x)
    if own in (1, heads):
        return x
    if (group := exact_div(heads, own)) is None:
        raise Declined(f"{own} heads do not divide {heads}")
    grouped = b.expand(b.op("Unsqueeze", x, [2]), [batch, own, group, length, size])
    return b.reshape(grouped, [batch, heads, length, size])


@RULES.function
def shares_operands(q: SSAValue, k: SSAValue, v: SSAValue) -> bool:
    return len({origin_of(x, "Identity") for x in (q, k, v)}) < 3
