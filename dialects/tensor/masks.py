"""Builds attention's causal and window masks from the positions of keys and queries."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial, reduce

from xdsl.ir import SSAValue

from ...base.dims import Dim, differ
from ...base.dtypes import DType
from ...ir.builder import Builder
from ...ir.factors import ranked
from ...ir.query import known_dims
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
    past, new = _past_length(op), ranked(op.key)[-2]
    assert new is not None
    column = b.op("Unsqueeze", queries, [1])
    ahead = b.op("Sub", b.range(-past, new), column)
    first, *rest = position_tests(b, ahead, 0, op.attr("is_causal"), *op.windows)
    allowed = restricted(b, op.mask, b.op("And", first, *rest) if rest else first)
    op.set_inputs([*op.inputs[:3], allowed, *op.inputs[4:]])
    for name in ("is_causal", "left_window_size", "right_window_size"):
        op.set_attr(name, None)


def explicit_mask(b: Builder, op: AttentionOp) -> SSAValue:
    """The op's mask at full width, with what its attributes and lengths forbid masked out too."""
    rows, columns = known_dims(op.query)[-2], _past_length(op) + known_dims(op.key)[-2]
    mask, allowed = op.mask, _allowed_by_position(b, op, rows, columns)
    if mask is None:
        assert allowed is not None
        return allowed
    is_boolean = dtype_of(mask) is DType.BOOL
    mask = mask if is_boolean else b.cast(mask, dtype_of(op.query))
    blocked = b.like(False if is_boolean else -math.inf, mask)
    *outer, width = known_dims(mask)
    if differ(width, columns) or (op.key_lengths is not None and width != columns):
        mask = b.concat([mask, b.expand(blocked, [*outer, columns - width])], len(outer))
    if allowed is None:
        return mask
    return b.op("And", allowed, mask) if is_boolean else b.op("Where", allowed, mask, blocked)


def _allowed_by_position(b: Builder, op: AttentionOp, rows: Dim, columns: Dim) -> SSAValue | None:
    keys, lengths = b.range(0, columns), op.key_lengths
    start = _past_length(op) if lengths is None else -rows
    queries = b.reshape(b.range(start, start + rows), [rows, 1])
    tests: list[SSAValue] = []
    if lengths is not None:
        batch = known_dims(lengths)[0]
        lengths = b.reshape(lengths, [batch, 1, 1, 1])
        queries = b.op("Add", queries, lengths)
        tests.append(b.expand(b.op("Less", keys, lengths), [batch, 1, rows, columns]))
    tests += position_tests(b, keys, queries, op.attr("is_causal"), *op.windows)
    return reduce(partial(b.op, "And"), reversed(tests)) if tests else None


def _past_length(op: AttentionOp) -> Dim:
    return 0 if op.past_key is None else known_dims(op.past_key)[2]
