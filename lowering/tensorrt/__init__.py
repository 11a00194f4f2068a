"""The `lower-for-tensorrt` pass, and what `ops.rules` calls."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Final

import numpy as np
from onnx import defs
from xdsl.ir import Block, SSAValue

from ...base.dims import Dim, symbols
from ...base.dtypes import DType
from ...base.weights import Dense, views
from ...ir.builder import Builder
from ...ir.declined import Declined
from ...ir.edit import merge_duplicates, remove_dead
from ...ir.graph import GraphOp, walk
from ...ir.op import Op
from ...ir.query import array_of, dims_of, known_dims, producer, users, weight_of
from ...ir.types import dtype_of, shape_of, tensor
from ...rewrite.passes import Pass, Session
from ...rewrite.rules import RuleSet, apply_rules
from ...rewrite.rules.builtins import dim, is_output, rank
from . import attention, windows
from .control import control_risk, state_condition
from .indices import counts_from_front, wrap_indices
from .limits import check_op
from .resize import resized_by_gathers, rounds_a_length

RULES: Final = RuleSet(Path(__file__).with_name("ops.rules"))
_OPSET_29: Final = RuleSet(Path(__file__).with_name("opset29.rules"))
RULES.function(counts_from_front)
RULES.function(rounds_a_length)
RULES.builder(resized_by_gathers)
RULES.builder(windows.per_channel)


@dataclass(frozen=True)
class LowerForTensorRT(Pass):
    """Puts standard ops in forms that TensorRT builds and reads correctly, or names the obstacle.

    Each rewrite stands with its reason in a `.rules` file of `lowering/tensorrt/`. Attention goes
    to the domain `trt` with `TRT_decomposable = 1`, without which a build needs a fused kernel for
    the exact shapes. Its caches become Concats, and windows and causal offsets a mask. With a soft
    cap, or another feature that TensorRT would ignore, it is written as plain ops. f64 stays, with
    a remark, since TensorRT computes it in f32.

    These are refused:

    - Ops that TensorRT lacks, and those of other domains, which its parser could take for standard
      ones. A plugin passes if its domain starts with `trt` or it has a `plugin_version`.
    - Strings, sequences, i16, unsigned types other than u8, and tensors of more than 8 dims.
    - Integer matrix products, scatters with a reduction, dilated pools, and training modes.
    - Resize with antialiasing, a crop or a kept aspect ratio, of integers, or on leading axes.
    - Axes that are computed at run time, sizes that come from an input of floats, and dynamic sizes
      of a convolution's kernel or channels or of a rotary head.
    - If branches of different ranks, scan outputs of a Loop that may end early, and nested Scans.
    - LSTM with `clip` or `input_forget`, and activations that differ between directions.
    - Collectives on FP8, most casts to 4-bit and 8-bit floats, and tensors that end in half a byte.
    """

    name = "lower-for-tensorrt"
    lowers = True

    def run(self, graph: GraphOp, session: Session) -> None:
        remove_dead(graph)
        newer = [_OPSET_29] if defs.onnx_opset_version() >= 29 else []
        if apply_rules([attention.RULES, windows.RULES, RULES, *newer], graph, session.rules):
            merge_duplicates(graph.block)  # Every layer has built the same mask.
            remove_dead(graph)
        for op in list(walk(graph.block)):
            check_op(op)
            wrap_indices(op)
            state_condition(op)
            if op.regions and (risk := control_risk(op)):
                session.warn(op, risk)
        if wide := next((op for op in walk(graph.block) if _reads_f64(op)), None):
            session.remark(wide, "TensorRT computes f64 in f32")


def _reads_f64(op: Op) -> bool:
    return DType.F64 in map(dtype_of, op.operands)


@RULES.function
@_OPSET_29.function
def common_type(x: SSAValue, other: SSAValue) -> DType:
    """A float type that holds both `x`, a float, and `other`."""
    return DType.F64 if DType.F64 in (dtype_of(x), dtype_of(other)) else DType.F32


@RULES.builder
def retyped(b: Builder, op: Op, x: SSAValue) -> SSAValue:
    """The op again, on a first operand of another element type."""
    result = tensor(dtype_of(x), shape_of(op.results[0]))
    return b.create(op.kind, [x, *op.inputs[1:]], op.attrs, [result]).results[0]


@RULES.builder
def widened(b: Builder, op: Op) -> SSAValue:
    """The op again, with its operands of bytes as i32. TensorRT does not cast an i8 constant."""

    def wide(x: SSAValue) -> SSAValue:
        if dtype_of(x) not in (DType.I8, DType.U8):
            return x
        weight = weight_of(x)
        return b.cast(x, DType.I32) if weight is None else b.constant(views.Cast(weight, DType.I32))

    return b.op(op.kind, *(x and wide(x) for x in op.inputs), **op.attrs)


@RULES.function
def reads_byte_constant(op: Op) -> bool:
    return any(dtype_of(x) is DType.I8 and weight_of(x) is not None for x in op.operands)


@RULES.builder
def wrapped(b: Builder, x: SSAValue, dtype: DType) -> SSAValue:
    """A result that was computed as i32, wrapped round if it is to be a byte."""
    if dtype is DType.I8:
        half = b.like(128, x)
        return b.cast(b.op("Sub", b.op("Mod", b.op("Add", x, half), b.like(256, x)), half), dtype)
    return b.cast(b.op("Mod", x, b.like(256, x)), dtype) if dtype is DType.U8 else x


@RULES.builder
def swapped(b: Builder, x: SSAValue | None) -> SSAValue | None:
    """An operand of a recurrent op, with its first two axes exchanged."""
    return x and b.transpose(x, [1, 0, 2])


@RULES.builder
def filled_as_i32(b: Builder, op: Op) -> SSAValue:
    """A ConstantOfShape again, with its value widened."""
    value, kind = (
        views.Cast(op.attr("value"), DType.I32),
        tensor(DType.I32, shape_of(op.results[0])),
    )
    return b.create(op.kind, op.inputs, {"value": Dense.of(value.array())}, [kind]).results[0]


@RULES.builder
def positions(b: Builder, size: Dim) -> SSAValue:
    return b.range(0, size)


@RULES.function
def is_empty(axes: SSAValue | None) -> bool:
    return axes is None or dims_of(axes) == ()


@RULES.function
def may_be_infinite(x: SSAValue) -> bool:
    return (values := array_of(x)) is None or bool(np.isinf(values.astype(np.float64)).any())


@RULES.function
def has_further_results(y: SSAValue) -> bool:
    op = producer(y)
    return op is not None and len(op.results) > 1


@RULES.function
def axes_from(x: SSAValue, axis: int) -> tuple[int, ...] | None:
    shape = shape_of(x)
    return None if shape is None else tuple(range(axis, len(shape)))


@RULES.function
def updates_in_place(op: Op) -> bool:
    """Whether a TensorScatter has the one form that TensorRT takes."""
    cache, [result] = op.operands[0], op.results
    return (
        isinstance(cache.owner, Block)
        and isinstance(cache.owner.parent_op(), GraphOp)
        and len(users(cache)) == 1  # Any other reader would see the update.
        and is_output(result)
        and weight_of(op.operands[1]) is None  # The builder fails on a constant update.
        and rank(cache) == 4
        and (capacity := dim(cache, 2)) is not None
        and not symbols(capacity)
        and op.attr("axis") in (2, -2)
        and op.attr("mode") == "linear"
    )


@RULES.builder
def scatter_indices(b: Builder, op: Op) -> SSAValue:
    """For each element of a TensorScatter's update, its position along the axis."""
    shape, starts = known_dims(op.operands[1]), op.input("write_indices")
    axis: int = op.attr("axis") % len(shape)
    length, capacity = shape[axis], dim(op.operands[0], axis)
    if capacity is None:
        raise Declined("the length of the cache is unknown")
    ones = [1] * (len(shape) - 1)
    indices = b.reshape(b.range(0, length), [*ones[:axis], length, *ones[axis:]])
    if starts is not None:
        indices = b.op("Add", indices, b.reshape(b.cast(starts, DType.I64), [shape[0], *ones]))
    if op.attr("mode") == "circular":
        indices = b.op("Mod", indices, b.dims(capacity))
    return b.expand(indices, shape)
