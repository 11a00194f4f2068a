"""Counts indices from the front where TensorRT does not."""

from __future__ import annotations

from typing import Final

from xdsl.ir import SSAValue

from ...base.dims import is_nonnegative
from ...ir.builder import Builder
from ...ir.op import Op
from ...ir.per_rank import depends_on_rank
from ...ir.query import dims_of, origin_of, producer, weight_of
from ...ir.types import dtype_of
from ...rewrite.rules.builtins import dim

_GATHERS: Final = ("Gather", "GatherElements", "GatherND")
_SCATTERS: Final = ("ScatterElements", "ScatterND")
_RESHAPES: Final = ("Expand", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")


def wrap_indices(op: Op) -> None:
    """Add the axis's length to negative indices.

    A gather leaves them undefined on a dynamic axis, and a scatter does not document them at all.
    """
    if op.kind not in (*_GATHERS, *_SCATTERS):
        return
    data, indices, *rest = op.operands
    first, count = _indexed_axes(op)
    is_static = all(isinstance(dim(data, first + index), int) for index in range(count))
    if (is_static and op.kind in _GATHERS) or counts_from_front(indices):
        return
    b = Builder(op)
    lengths = b.op("Shape", data, start=first, end=first + count or None)
    lengths = b.cast(lengths if count > 1 else b.reshape(lengths, []), dtype_of(indices))
    # One below the front must come out unchanged, or a runtime that wraps would take it.
    is_below = b.op("Less", indices, b.op("Neg", lengths))
    indices = b.op("Where", is_below, b.op("Sub", indices, lengths), indices)
    is_negative = b.op("Less", indices, b.like(0, indices))
    op.set_inputs([data, b.op("Where", is_negative, b.op("Add", indices, lengths), indices), *rest])


def _indexed_axes(op: Op) -> tuple[int, int]:
    """The first axis that the indices address, and how many they do."""
    if not op.kind.endswith("ND"):
        return op.attr("axis"), 1
    if not isinstance(count := dim(op.operands[1], -1), int):
        raise op.error("TensorRT needs the last dim of its indices to be static")
    return op.attr("batch_dims", 0), count


def counts_from_front(indices: SSAValue) -> bool:
    indices = origin_of(indices, *_RESHAPES)
    if (weight := weight_of(indices)) is not None and not depends_on_rank(weight):
        return bool((weight.array() >= 0).all())
    if (sizes := dims_of(indices)) is not None:
        return all(map(is_nonnegative, sizes))
    if (steps := producer(indices, "Range")) is not None:
        return all(map(counts_from_front, steps.operands[::2]))
    if (largest := producer(indices, "Max")) is not None:
        return any(map(counts_from_front, largest.operands))
    if (choice := producer(indices, "Where")) is not None:  # As `wrap_indices` leaves them.
        test, total, plain = choice.operands
        less, add = producer(test, "Less"), producer(total, "Add")
        if less and add and less.operands[0] is add.operands[0] is plain:
            lengths = origin_of(add.operands[1], "Cast", "Reshape")
            return dims_of(less.operands[1]) == (0,) and producer(lengths, "Shape") is not None
    return False
