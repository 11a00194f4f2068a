"""Recognises experts whose rows are stacked along an axis of their own, as `[experts, rows, K]`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from xdsl.ir import SSAValue

from ...base.dims import Dim
from ...dialects.tensor.stacking import stored_source
from ...ir.builder import Builder
from ...ir.query import users, weight_of
from ...ir.types import shape_of
from ...rewrite.rules.builtins import dim, scalar
from .pieces import axis_from_front
from .rule_set import RULES


@RULES.function
def sibling_gathers(first: SSAValue, source: SSAValue, axis: int) -> list[SSAValue] | None:
    """`source[0]`, which is `first`, then `source[1]` and so on to the end of the axis."""
    count = dim(source, axis)
    if not isinstance(count, int) or count < 2 or weight_of(source) is not None:
        return None
    items = {
        scalar(op.operands[1]): op.results[0]
        for op in users(source)
        if op.kind == "Gather" and op.parent is first.owner.parent and op.operands[0] is source
        if axis_from_front(op) == axis and shape_of(op.operands[1]) == ()
    }
    if len(items) < count or not all(index in items for index in range(count)):
        return None
    return [first, *(items[index] for index in range(1, count))]


@RULES.function
def are_expert_rows(items: Sequence[SSAValue], axis: int) -> bool:
    """Whether each item has rows along `axis`, and is multiplied by a weight.

    Q, K and V are unstacked too, and merging their axes would gain nothing.
    """
    shape = shape_of(items[0])
    if shape is None or None in shape or axis >= len(shape) - 1:
        return False
    return all(map(_is_projected, items))


def _is_projected(item: SSAValue) -> bool:
    return any(
        op.operands[0] is item and weight_of(stored_source(op.operands[1])) is not None
        for op in users(item)
        if op.kind in ("MatMul", "Gemm")
    )


@RULES.builder
def end_to_end(builder: Builder, stack: SSAValue, items: Sequence[SSAValue], axis: int) -> SSAValue:
    """The stack with its `axis` merged into the next one."""
    shape = list(cast("Sequence[Dim]", shape_of(items[0])))
    shape[axis] *= len(items)
    return builder.reshape(stack, shape)
