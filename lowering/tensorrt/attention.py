"""What `attention.rules` calls: masks, and attention in plain ops."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Final

import numpy as np
from xdsl.ir import SSAValue

from ...base.dims import differ, same
from ...base.dtypes import DType
from ...dialects.tensor import attention
from ...dialects.tensor.masks import explicit_mask
from ...dialects.tensor.standard import AttentionOp
from ...ir.builder import Builder
from ...ir.query import array_of, dims_of, origin_of, producer
from ...ir.types import dtype_of, type_of
from ...rewrite.rules import RuleSet
from ...rewrite.rules.builtins import dim, splat
from .indices import counts_from_front

RULES: Final = RuleSet(Path(__file__).with_name("attention.rules"))

_SCORES: Final = 3
_KERNEL_TYPES: Final = (DType.F32, DType.F16, DType.BF16)


@RULES.function
def needs_explicit_mask(op: AttentionOp) -> bool:
    mask, has_past = op.mask, op.past_key is not None
    if op.key_lengths is not None or op.windows != (-1, -1):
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


RULES.builder(explicit_mask)


@RULES.builder
def plain_attention(b: Builder, op: AttentionOp) -> list[SSAValue]:
    """The weights are zeroed and not the result, so that NaN in the values still shows."""
    may_be_blind = op.mask is not None and not _shows_a_key(op.mask)
    return attention.plain_attention(b, op, op.mask, guarded=may_be_blind)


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
    return attention.zeros_for_blind_queries(b, rows, mask)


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


@RULES.function
def shares_operands(q: SSAValue, k: SSAValue, v: SSAValue) -> bool:
    return len({origin_of(x, "Identity") for x in (q, k, v)}) < 3
