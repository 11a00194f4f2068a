"""The `lower-fused` pass, and what `fused.rules` calls."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final, cast

from xdsl.ir import SSAValue

from ..base.dims import Dim, Shape, estimate, product
from ..base.dtypes import DType
from ..base.weights import views
from ..dialects.tensor.stacking import dequantize_of, stored_source, unstack
from ..ir.builder import Builder
from ..ir.graph import GraphOp
from ..ir.names import name_of
from ..ir.op import Op
from ..ir.query import known_shape, producer, weight_of
from ..ir.traits import Elementwise
from ..ir.types import dtype_of, shape_of, tensor, type_of
from ..rewrite.passes import Pass, Session
from ..rewrite.rules import RuleSet
from ..rewrite.rules.builtins import dim, same_shape, single_use
from .targets import TargetOption

RULES: Final = RuleSet(Path(__file__).with_name("fused.rules"))
RULES.builder(Builder.times)
_LARGE_GROUP: Final = 4096
"""From about this many elements, copying a group costs more than starting a few more ops."""
_LARGE_MATRIX: Final = 1 << 15
"""From about this many elements, onnxruntime's batched MatMul loses more than fewer ops gain."""
_MAX_OPS: Final = 16


@dataclass(frozen=True)
class LowerFused(Pass):
    """Lowers grouped ops, SwiGLU and Splits of narrow types to ops that the target runs.

    Equal groups become one batched op, and unequal ones an op for each group. On a CPU a batch of
    large matrices is slower than separate ones; for onnxruntime's GPU providers, add
    `--disable-rule unroll_large_matmul`.

    target: `onnx` does not batch large matrices, and scatters 16-bit floats with a reduction in
        f32. `tensorrt` does not batch quantized matrices.
    """

    name = "lower-fused"
    lowers = True

    target: TargetOption = "onnx"

    def run(self, graph: GraphOp, session: Session) -> None:
        for_onnx = {"batch_quantized_matmul", "unroll_large_matmul", "widen_scatter_of_halves"}
        without = for_onnx if self.target == "tensorrt" else set[str]()
        RULES.apply(graph, session.rules, without)


@RULES.function
def is_quantized(weight: SSAValue) -> bool:
    return dequantize_of(weight) is not None


@RULES.function
def was_matmul_nbits(weight: SSAValue) -> bool:
    op = dequantize_of(weight)
    return op is not None and op.attr("accuracy_level") is not None


@RULES.function
def has_large_matrices(stack: SSAValue) -> bool:
    is_stored = weight_of(stored_source(stack)) is not None
    return is_stored and estimate(product(known_shape(stack)[1:])) >= _LARGE_MATRIX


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
    return _cut_into_groups(builder, x, axis, [sizes[index] for index in _busy(sizes)])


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


def _cut_into_groups(
    builder: Builder, x: SSAValue, axis: int, sizes: Sequence[Dim]
) -> Sequence[SSAValue]:
    """The groups of `x`, with as little copying as pays.

    If `x` is an activation of groups that were just joined, large ones are never joined.
    """
    if len(sizes) == 1:
        return [x]
    is_large = estimate(type_of(x).size) >= _LARGE_GROUP * len(sizes)
    path = _Path(axis, sizes, _MAX_OPS if is_large else 0)
    if not path.reaches_groups(x):
        return builder.split(x, axis, sizes)
    return [path.replay(builder, index)[x] for index in range(len(sizes))]


@dataclass
class _Path:
    """The ops between concats of the groups and a later value, which treat all rows alike."""

    axis: int
    sizes: Sequence[Dim]
    budget: int
    concats: list[Op] = field(default_factory=list[Op])
    ops: list[Op] = field(default_factory=list[Op])

    def reaches_groups(self, value: SSAValue) -> bool:
        op, shape = producer(value), shape_of(value)
        if op is None or not shape:
            return False
        if op in self.ops or op in self.concats:
            return True
        along = op.kind in ("Concat", "Split") and op.attr("axis") % len(shape) == self.axis
        if op.kind == "Concat":
            self.concats.append(op)
            return along and [dim(part, self.axis) for part in op.operands] == list(self.sizes)
        tensors = [operand for operand in op.operands if shape_of(operand) != ()]
        if op.kind == "Split":
            by_rows = not along and len(op.operands) == 1
        else:
            elementwise = op.has_trait(Elementwise)
            by_rows = elementwise and all(same_shape(operand, value) for operand in tensors)
        self.budget -= 1
        if self.budget < 0 or not by_rows or not all(map(self.reaches_groups, tensors)):
            return False
        self.ops.append(op)
        return True

    def replay(self, builder: Builder, index: int) -> dict[SSAValue, SSAValue]:
        """Builds the ops again for one group, and gives that group's part of each value."""
        parts: dict[SSAValue, SSAValue] = {op.results[0]: op.operands[index] for op in self.concats}
        for op in self.ops:
            shapes = [list(known_shape(result)) for result in op.results]
            for shape in shapes:
                shape[self.axis] = self.sizes[index]
            types = list(map(tensor, map(dtype_of, op.results), shapes))
            inputs = [parts.get(cast("SSAValue", value), value) for value in op.inputs]
            copy = builder.create(op.kind, inputs, op.attrs, types)
            parts.update(zip(op.results, copy.results, strict=True))
        return parts
