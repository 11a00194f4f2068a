"""Builds the operands of `tensor.routed_matmul`."""

from __future__ import annotations

from typing import Final

import numpy as np
from xdsl.ir import SSAValue

from ...base.dims import Dim, product
from ...base.dtypes import DType
from ...ir.builder import Builder
from ...ir.declined import Declined
from ...ir.op import Op
from ...ir.query import ints_of, known_dims, known_shape, origin_of, producer
from ...ir.types import dtype_of

REGROUPINGS: Final = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")


def experts_of_runs(b: Builder, ends: SSAValue, rows: Dim) -> SSAValue:
    """Each row's expert, where consecutive runs of rows stop at `ends`. Later rows get none."""
    row = b.op("Unsqueeze", b.range(0, rows), [1])
    is_past = b.op("GreaterOrEqual", row, b.cast(ends, DType.I64))
    return b.op("ReduceSum", b.cast(is_past, DType.I64), [1], keepdims=0)


def experts_along(b: Builder, x: SSAValue, axis: int, sizes: SSAValue) -> SSAValue:
    """The expert of each row of `x`, where runs of these `sizes` follow each other along `axis`."""
    *lead, _ = shape = known_dims(x)
    axis %= len(shape)
    experts = experts_of_runs(b, b.op("CumSum", sizes, b.dims(0)), shape[axis])
    line = [size if each == axis else 1 for each, size in enumerate(lead)]
    return b.expand(b.reshape(experts, line), lead)


def routed_product(b: Builder, x: SSAValue, stack: SSAValue, experts: SSAValue) -> SSAValue:
    """A routed matmul of `[..., K]`, with one of `experts` for each of its rows."""
    if not dtype_of(x).is_float:
        raise Declined("a routed matmul takes floats only")
    *lead, inner = known_dims(x)
    rows = product(lead)
    y = b.op("tensor.routed_matmul", b.reshape(x, [rows, inner]), stack, b.reshape(experts, [rows]))
    return b.reshape(y, [*lead, known_dims(stack)[2]])


def routed_bias(b: Builder, x: SSAValue, stack: SSAValue, experts: SSAValue) -> SSAValue:
    return b.op("Add", x, b.op("Gather", stack, experts))


def from_grouped_matmul(op: Op, b: Builder) -> SSAValue:
    """The result of ONNX's GroupedMatMul."""
    x, w, chosen, *bias = op.operands
    if len(known_dims(x)) != 2 or len(known_dims(chosen)) != 2 or len(known_dims(w)) != 3:
        raise op.error("needs operands of rank 2, 3 and 2")
    tokens, choices = known_dims(x)[0], known_dims(chosen)[1]
    w = b.transpose(w, [0, 2, 1] if op.attr("transB") else [0, 1, 2])
    experts = b.reshape(chosen, [tokens * choices])
    y = routed_product(b, repeated(b, x, choices), w, experts)
    y = routed_bias(b, y, bias[0], experts) if bias else y
    return b.reshape(y, [tokens, choices, known_dims(w)[2]])


def repeated(b: Builder, x: SSAValue, count: Dim) -> SSAValue:
    """Each row of `x`, `count` times in a row."""
    rows, *rest = known_shape(x)
    assert rows is not None
    if count == 1:
        return x
    copies = b.expand(b.reshape(x, [rows, 1, *rest]), [rows, count, *rest])
    return b.reshape(copies, [rows * count, *rest])


def is_below(indices: SSAValue, count: Dim) -> bool:
    """Whether the indices are positions along an axis of this size, as a TopK's are."""
    value = origin_of(indices, *REGROUPINGS, "Cast", "Expand", "Slice", "Transpose")
    if (table := _renumbering(value)) is not None:
        return count == len(table)
    if (pick := producer(value, "Gather")) is not None:
        return is_below(pick.operands[0], count)
    op = producer(value, "TopK", "ArgMax", "ArgMin")
    if op is None or value is not op.results[-1]:
        return False
    axis: int = op.attr("axis")
    return known_shape(op.operands[0])[axis] == count


def checked(b: Builder, indices: SSAValue, count: Dim) -> SSAValue:
    """As in a Gather, negative indices count from the end, and those out of range are an error."""
    if is_below(indices, count):
        return indices
    if not isinstance(count, int):
        raise Declined("the ranks hold different numbers of experts")
    return b.op("Gather", b.constant(np.arange(count)), indices)


def _renumbering(indices: SSAValue) -> tuple[int, ...] | None:
    """The table that the indices are picked from, if it has 0, 1 and so on, in any order."""
    pick = producer(indices, "Gather")
    table = ints_of(pick.operands[0]) if pick else None
    return table if table and sorted(table) == list(range(len(table))) else None


def distinct_choices(indices: SSAValue, count: Dim) -> int | None:
    """The k for which each k of the indices, in order, are one TopK's picks among `count`."""
    value = origin_of(indices, *REGROUPINGS, "Cast")
    if (pick := producer(value, "Gather")) is not None and _renumbering(value) is not None:
        value = origin_of(pick.operands[1], *REGROUPINGS, "Cast")
    op = producer(value, "TopK")
    if op is None or not (is_below(indices, count) and is_below(value, count)):
        return None
    *outer, choices = known_shape(op.results[1])
    is_last = op.attr("axis") in (-1, len(outer))
    return choices if is_last and isinstance(choices, int) else None


def tally(b: Builder, groups: SSAValue, count: int) -> tuple[SSAValue, SSAValue]:
    """The size of each of `count` groups, and for each row how many of its group come before it."""
    column = b.op("Unsqueeze", groups, [1])
    hits = b.cast(b.op("Equal", column, b.constant(np.arange(count))), DType.I32)
    sizes = b.op("ReduceSum", hits, [0], keepdims=0)
    ahead = b.op("GatherElements", b.op("CumSum", hits, b.dims(0), exclusive=1), column, axis=1)
    return b.cast(sizes, DType.I64), b.cast(b.op("Squeeze", ahead, [1]), DType.I64)
