"""What `contrib.rules` calls, attention aside."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Final

from xdsl.ir import SSAValue

from ...base.dims import Dim
from ...base.dtypes import DType
from ...dialects.tensor.factors.contrib import matmul_order, required
from ...dialects.tensor.factors.contrib_attention import rotary_heads
from ...ir.builder import Builder
from ...ir.op import Op
from ...ir.query import known_dims
from ...rewrite.rules import RuleSet

RULES: Final = RuleSet(Path(__file__).with_name("contrib.rules"))
RULES.builder(Builder.times)


@RULES.function
def setting(attributes: Mapping[str, Any], name: str, default: Any) -> Any:
    return attributes.get(name, default)


@RULES.function
def only_uses(op: Op, indices: Sequence[int]) -> bool:
    return all(result.index in indices or result.first_use is None for result in op.results)


@RULES.builder
def plus(b: Builder, x: SSAValue, other: SSAValue | None) -> SSAValue:
    return x if other is None else b.op("Add", x, other)


@RULES.builder
def turned(b: Builder, op: Op, side: str) -> SSAValue:
    x = op.operands["AB".index(side)]
    return b.transpose(x, matmul_order(op, side, len(known_dims(x))))


@RULES.builder
def embedding_sum(b: Builder, op: Op) -> SSAValue:
    ids, segments = required(op, "input_ids"), op.input("segment_ids")
    positions = op.input("position_ids") or b.range(0, known_dims(ids)[1])
    words = b.op("Gather", op.input("word_embedding"), ids)
    total = b.op("Add", words, b.op("Gather", op.input("position_embedding"), positions))
    return plus(b, total, segments and b.op("Gather", op.input("segment_embedding"), segments))


@RULES.builder
def mask_lengths(b: Builder, mask: SSAValue | None, batch: Dim) -> SSAValue:
    if mask is None:
        return b.expand(b.constant(0, DType.I32), [batch])
    ones = b.cast(b.op("Equal", mask, b.like(1, mask)), DType.I32)
    return b.op("ReduceSum", ones, [1], keepdims=0)


@RULES.builder
def rotary_embedding(b: Builder, op: Op) -> SSAValue:
    x, positions, cos, sin = op.operands
    shape = known_dims(x)
    if len(known_dims(positions)) < 2:  # It is the position of the first token.
        positions = b.op("Add", b.range(0, shape[-2]), positions)
    positions = b.expand(positions, [shape[0], shape[-2]])
    attributes = {
        "num_heads": rotary_heads(op)[0] if len(shape) == 3 else None,
        "interleaved": op.attr("interleaved"),
        "rotary_embedding_dim": op.attr("rotary_embedding_dim"),
    }
    return b.op("RotaryEmbedding", x, cos, sin, positions, **attributes)
