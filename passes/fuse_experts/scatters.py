"""Reads the scatters that write, or add to, whole rows."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.ir import SSAValue

from ...base.dims import broadcast, minimum, product
from ...dialects.tensor.routing import REGROUPINGS
from ...ir.builder import Builder
from ...ir.op import Op
from ...ir.query import origin_of, producer
from ...ir.types import shape_of, stated_dims
from .numbers import uniform


@dataclass(frozen=True)
class Scatter:
    """`data[rows] = updates`, or with `adds`, `data.index_add(0, rows, updates)`."""

    data: SSAValue
    rows: SSAValue
    """The indices, as they were before any reshape."""
    updates: SSAValue
    adds: bool

    def added_to_data(self, b: Builder, total: SSAValue) -> SSAValue:
        return total if uniform(self.data) == 0 else b.op("Add", self.data, total)


def scatter_of(op: Op) -> Scatter | None:
    is_scatter = op.kind in ("ScatterND", "ScatterElements")
    if not is_scatter or op.attr("reduction") not in ("none", "add"):
        return None
    data, indices, updates = op.operands
    if op.attr("reduction") == "none" and stated_dims(indices) == stated_dims(updates):
        indices, updates = _unstretched(indices, updates, data)
    shape, given = shape_of(data), shape_of(updates)
    if not shape or not given or None in (*shape, *given) or shape[1:] != given[1:]:
        return None
    if op.kind == "ScatterElements":
        if op.attr("axis") % len(shape) or len(set(map(shape_of, op.operands[1:]))) != 1:
            return None
        indices = origin_of(indices, "Expand")
        if len(stated_dims(indices)) != len(shape):
            return None
    if stated_dims(indices)[:1] != given[:1] or product(stated_dims(indices)) != given[0]:
        return None
    return Scatter(data, plain_rows(indices), updates, op.attr("reduction") == "add")


def _unstretched(indices: SSAValue, updates: SSAValue, data: SSAValue) -> tuple[SSAValue, SSAValue]:
    """TorchScript expands both against the first row of `data`, which changes no size."""
    index, rows = (origin_of(value, "Expand") for value in (indices, updates))
    shape, own, whole = map(stated_dims, (updates, rows, data))
    if not (own and whole) or own[0] is None or whole[0] is None:
        return indices, updates
    is_same = shape == (broadcast(own[0], minimum(1, whole[0])), *own[1:])
    return (index, rows) if is_same and stated_dims(index)[:1] == own[:1] else (indices, updates)


def plain_rows(indices: SSAValue) -> SSAValue:
    """Indices of rows before the steps that keep which rows they name."""
    indices = origin_of(indices, *REGROUPINGS, "Cast")
    op = producer(indices, "Add")
    if op is not None and uniform(op.operands[0]) == 0:
        return plain_rows(op.operands[1])
    return indices
