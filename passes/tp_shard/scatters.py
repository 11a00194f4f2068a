"""The rule that lets caches which are written in place be divided by their heads."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Final

import numpy as np
from xdsl.ir import SSAValue

from ...dialects.tensor.routing import REGROUPINGS
from ...ir.builder import Builder
from ...ir.query import array_of, dims_of, known_dims, producer
from ...ir.types import shape_of, stated_dims
from ...rewrite.rules import RuleSet

RULES: Final = RuleSet(Path(__file__).with_name("scatters.rules"))

_LARGEST_GRID: Final = 1 << 20
"""The most bytes of constant indices that are read."""


@RULES.function
def scattered_axis(columns: Sequence[SSAValue], joined: int) -> int | None:
    """The one axis with indices of its own, if on every other each update stays where it is."""
    count, shapes = len(columns), [stated_dims(column) for column in columns]
    if joined not in (-1, count) or any(shape[count:] != (1,) for shape in shapes):
        return None
    own = [axis for axis, column in enumerate(columns) if not _counts(column, axis - count - 1)]
    return own[0] if len(own) == 1 and count > 1 else None


def _counts(value: SSAValue, axis: int) -> bool:
    """Whether each element is its own position along `axis`, which is counted from the end."""
    shape, op = shape_of(value), producer(value)
    if op is None or shape is None or None in shape or len(shape) < -axis:
        return False
    if (array := array_of(value, _LARGEST_GRID)) is not None:
        return np.array_equal(array, np.indices(array.shape)[axis])
    if op.kind == "Range":
        return (dims_of(op.operands[0]), dims_of(op.operands[2])) == ((0,), (1,))
    source = stated_dims(op.operands[0]) if op.operands else ()
    if op.kind == "Expand":
        is_kept = len(source) >= -axis and source[axis] == shape[axis]
        return is_kept and _counts(op.operands[0], axis)
    if op.kind not in REGROUPINGS:
        return False
    if shape[axis] == 1:
        ones = (i for i, size in enumerate(source, -len(source)) if size == 1)
        return any(_counts(op.operands[0], i) for i in ones)
    before, after = ([i for i in range(-len(s), 0) if s[i] != 1] for s in (source, shape))
    is_alike = [source[i] for i in before] == [shape[i] for i in after]
    return is_alike and _counts(op.operands[0], before[after.index(axis)])


@RULES.builder
def for_each_element(
    b: Builder, columns: Sequence[SSAValue], axis: int, updates: SSAValue
) -> SSAValue:
    shape, grid = known_dims(updates), known_dims(columns[axis])[:-1]
    return b.expand(b.reshape(columns[axis], [*grid, *[1] * (len(shape) - len(grid))]), shape)
