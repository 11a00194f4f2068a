"""The `lower-fused` pass, and what `fused.rules` calls."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

from xdsl.ir import SSAValue

from ..base.dims import Dim, Shape
from ..base.dtypes import DType
from ..base.weights import views
from ..dialects.tensor.stacking import dequantize_of, unstack
from ..ir.builder import Builder
from ..ir.graph import GraphOp
from ..ir.names import name_of
from ..ir.query import known_shape, weight_of
from ..ir.types import shape_of, tensor
from ..rewrite.passes import Pass, Session
from ..rewrite.rules import RuleSet
from ..rewrite.rules.builtins import single_use
from .row_groups import cut_into_groups
from .targets import TargetOption

RULES: Final = RuleSet(Path(__file__).with_name("fused.rules"))
RULES.builder(Builder.times)


@dataclass(frozen=True)
class LowerFused(Pass):
    """Lowers grouped ops, SwiGLU and Splits of narrow types to ops that the target runs.

    Equal groups become one batched op, and unequal ones an op for each group.

    target: `tensorrt` never batches quantized matmuls.
    """

    name = "lower-fused"
    lowers = True

    target: TargetOption = "onnx"

    def run(self, graph: GraphOp, session: Session) -> None:
        without = {"batch_quantized_matmul"} if self.target == "tensorrt" else set[str]()
        RULES.apply(graph, session.rules, without)


@RULES.function
def is_quantized(weight: SSAValue) -> bool:
    return dequantize_of(weight) is not None


@RULES.function
def was_matmul_nbits(weight: SSAValue) -> bool:
    op = dequantize_of(weight)
    return op is not None and op.attr("accuracy_level") is not None


@RULES.function
def is_narrow(dtype: DType) -> bool:
    return dtype.is_narrow


def _batch_shape(x: SSAValue, sizes: Sequence[Dim], axis: int) -> Shape:
    return (*known_shape(x)[:axis], len(sizes), sizes[0], *known_shape(x)[axis + 1 :])


@RULES.function
def can_batch(x: SSAValue, stack: SSAValue, sizes: Sequence[Dim]) -> bool:
    known = all(shape and None not in shape for shape in map(shape_of, (x, stack)))
    return known and len(set(sizes)) == 1 and sizes[0] != 0


@RULES.function
def is_batch(batch: SSAValue, x: SSAValue, sizes: Sequence[Dim], axis: int) -> bool:
    return shape_of(batch) == _batch_shape(x, sizes, axis)


@RULES.builder
def as_batch(builder: Builder, x: SSAValue, sizes: Sequence[Dim], axis: int) -> SSAValue:
    return builder.reshape(x, _batch_shape(x, sizes, axis))


@RULES.builder
def per_group(builder: Builder, stack: SSAValue, x: SSAValue, axis: int) -> SSAValue:
    """A stack, with dims of 1 that line its first axis up with the groups of `as_batch(x)`."""
    count, *item = known_shape(stack)
    shape = (count, *[1] * (len(known_shape(x)) - axis - len(item)), *item)
    weight = weight_of(stack)
    if weight is None or shape == weight.shape or not single_use(stack):
        return builder.reshape(stack, shape)
    known = tuple(size for size in shape if size is not None)
    return builder.constant(views.Reshape(weight, known), name=name_of(stack))


def _busy(sizes: Sequence[Dim]) -> list[int]:
    """The groups that have rows; if none has, one stands for all."""
    return [index for index, size in enumerate(sizes) if size != 0] or [0]


@RULES.builder
def groups(builder: Builder, x: SSAValue, sizes: Sequence[Dim], axis: int) -> Sequence[SSAValue]:
    return cut_into_groups(builder, x, axis, [sizes[index] for index in _busy(sizes)])


@RULES.builder
def items(builder: Builder, stack: SSAValue | None, sizes: Sequence[Dim]) -> list[SSAValue | None]:
    return [None if stack is None else unstack(builder, stack, index) for index in _busy(sizes)]


@RULES.builder
def split_as_f32(
    builder: Builder,
    x: SSAValue,
    sizes: SSAValue | None,
    pieces: Sequence[SSAValue],
    attributes: Mapping[str, Any],
) -> list[SSAValue]:
    types = [tensor(DType.F32, shape_of(piece)) for piece in pieces]
    split = builder.create("Split", [builder.cast(x, DType.F32), sizes], attributes, types)
    return list(split.results)
