"""Builds attention's causal and window masks from the positions of keys and queries."""

from __future__ import annotations

import math
from collections.abc import Iterator

from xdsl.ir import SSAValue

from ...base.dtypes import DType
from ...ir.builder import Builder
from ...ir.factors import ranked
from ...ir.types import dtype_of
from .standard import AttentionOp


def position_tests(
    b: Builder,
    keys: SSAValue,
    queries: SSAValue | int,
    causal: bool,
    left: int = -1,
    right: int = -1,
    *,
    left_is_open: bool = False,
) -> Iterator[SSAValue]:
    """The comparisons that all hold where a query may see a key. The positions broadcast.

    A query sees `left` keys before it and `right` after it, or all of them for -1. With
    `left_is_open` the farthest on the left is left out, as in onnxruntime's windows.
    """

    def shifted(kind: str, distance: int) -> SSAValue:
        if isinstance(queries, int):
            return b.dims(queries + distance if kind == "Add" else queries - distance)
        return b.op(kind, queries, b.dims(distance))

    if causal:
        yield b.op("LessOrEqual", keys, b.dims(queries) if isinstance(queries, int) else queries)
    elif right >= 0:
        yield b.op("LessOrEqual", keys, shifted("Add", right))
    if left >= 0:
        yield b.op("Greater" if left_is_open else "GreaterOrEqual", keys, shifted("Sub", left))


def restricted(b: Builder, mask: SSAValue | None, allowed: SSAValue) -> SSAValue:
    """A boolean or additive mask that also hides what is not `allowed`."""
    if mask is None:
        return allowed
    if dtype_of(mask) is DType.BOOL:
        return b.op("And", mask, allowed)
    return b.op("Where", allowed, mask, b.like(-math.inf, mask))


def write_out_positions(b: Builder, op: AttentionOp, queries: SSAValue) -> None:
    """Move the op's causal and window masks into its mask, for queries at these new positions."""
    past = 0 if op.past_key is None else ranked(op.past_key)[2]
    new = ranked(op.key)[-2]
    assert past is not None and new is not None
    column = b.op("Unsqueeze", queries, [1])
    ahead = b.op("Sub", b.range(-past, new), column)
    windows = op.attr("left_window_size"), op.attr("right_window_size")
    first, *rest = position_tests(b, ahead, 0, op.attr("is_causal"), *windows)
    allowed = restricted(b, op.mask, b.op("And", first, *rest) if rest else first)
    op.set_inputs([*op.inputs[:3], allowed, *op.inputs[4:]])
    for name in ("is_causal", "left_window_size", "right_window_size"):
        op.set_attr(name, None)
