"""What `windows.rules` calls: the paddings of pools and transposed convolutions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Final

from xdsl.ir import SSAValue

from ...base.dtypes import DType
from ...ir.builder import Builder
from ...ir.declined import Declined
from ...ir.op import Op
from ...ir.query import known_dims, known_shape
from ...ir.types import dtype_of
from ...rewrite.rules import RuleSet

RULES: Final = RuleSet(Path(__file__).with_name("windows.rules"))


def _pads(op: Op) -> tuple[list[int], list[int]]:
    count = len(op.attr("kernel_shape"))
    pads: list[int] = list(op.attr("pads") or [0] * 2 * count)
    return pads[:count], pads[count:]


def _rounded_up(op: Op) -> list[tuple[int, int]]:
    """For each axis: the padding after it that `ceil_mode` amounts to, and the most that counts.

    ONNX drops a window that would start in that padding.
    """
    kernel, ends = op.attr("kernel_shape"), _pads(op)[1]
    rows = zip(kernel, op.attr("strides") or [1] * len(kernel), ends, strict=True)
    return [(end + stride - 1, size - 1) for size, stride, end in rows]


@RULES.function
def may_drop_a_window(op: Op) -> bool:
    return any(padding > most for padding, most in _rounded_up(op))


@RULES.builder
def pooled_without_rounding(b: Builder, op: Op) -> SSAValue:
    """A pool with `ceil_mode`, as one with more padding that the averages do not count."""
    x, (starts, ends) = op.operands[0], _pads(op)
    enough = list(map(min, _rounded_up(op)))
    if op.attr("count_include_pad") and any(starts + ends):
        x = b.op("Pad", x, [0, 0, *starts, 0, 0, *ends])
        starts, enough = [0] * len(starts), [n - end for n, end in zip(enough, ends, strict=True)]
    others = {k: v for k, v in op.attrs.items() if k not in ("ceil_mode", "count_include_pad")}
    return b.op(op.kind, x, **(others | {"pads": (*starts, *enough)}))


@RULES.builder
def pooled_powers(b: Builder, op: Op) -> SSAValue:
    """An LpPool, from the average of the powers over whole windows."""
    x, p = b.cast(op.operands[0], DType.F32), op.attr("p")
    how = {name: op.attr(name) for name in ("auto_pad", "kernel_shape", "pads", "strides")}
    if op.attr("ceil_mode") and op.attr("auto_pad") == "NOTSET":
        how["pads"] = (*_pads(op)[0], *map(min, _rounded_up(op)))
    powers = b.op("Pow", b.op("Abs", x), b.like(p, x))
    means = b.op("AveragePool", powers, count_include_pad=1, dilations=op.attr("dilations"), **how)
    sums = b.times(means, math.prod(op.attr("kernel_shape")))
    return b.cast(b.op("Pow", sums, b.like(1 / p, x)), dtype_of(op.operands[0]))


@RULES.function
def is_strided_and_dilated(op: Op) -> bool:
    return all(max(op.attr(name) or (1,)) > 1 for name in ("strides", "dilations"))


@RULES.builder
def dilated(b: Builder, kernel: SSAValue, steps: Sequence[int]) -> SSAValue:
    """A convolution's kernel with zeros between its elements."""
    for axis, step in enumerate(steps, 2):
        shape = list(known_dims(kernel))
        column = b.op("Unsqueeze", kernel, [axis + 1])
        shape[axis] *= step
        spread = b.reshape(b.op("Pad", column, [0, step - 1], None, [axis + 1]), shape)
        kernel = b.slice(spread, axis, 0, shape[axis] - step + 1)
    return kernel


@RULES.builder
def padded_for_output_shape(b: Builder, op: Op) -> SSAValue:
    """A ConvTranspose with the pads that its `output_shape` stands for."""
    lengths, kernel = (known_dims(x)[2:] for x in op.operands[:2])
    ones = [1] * len(kernel)
    strides, steps = op.attr("strides") or ones, op.attr("dilations") or ones
    extra: list[int] = list(op.attr("output_padding") or [0] * len(kernel))
    starts, ends = list[int](), list[int]()
    for axis, wanted in enumerate(op.attr("output_shape")[-len(kernel) :]):
        full = (lengths[axis] - 1) * strides[axis] + (kernel[axis] - 1) * steps[axis] + 1
        if not isinstance(total := full + extra[axis] - wanted, int):
            raise Declined("the lengths are not static")
        extra[axis], total = extra[axis] - min(total, 0), max(total, 0)
        starts.append(total // 2 if op.attr("auto_pad") == "SAME_UPPER" else total - total // 2)
        ends.append(total - starts[-1])
    changes = {"auto_pad": None, "output_shape": None, "output_padding": tuple(extra)}
    return b.op(op.kind, *op.inputs, **(op.attrs | changes | {"pads": (*starts, *ends)}))


@RULES.function
def pads_output(op: Op) -> bool:
    return any(op.attr("output_padding", ()))


@RULES.builder
def per_channel(b: Builder, vector: SSAValue, x: SSAValue) -> SSAValue:
    """The vector, in a shape that lines it up with axis 1 of `x`."""
    return b.op("Reshape", vector, [-1, *[1] * (len(known_shape(x)) - 2)])
