"""Cuts the operand of a grouped op into its groups, with as little copying as pays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Final, cast

from xdsl.ir import SSAValue

from ..base.dims import Dim, estimate
from ..ir.builder import Builder
from ..ir.op import Op
from ..ir.query import known_shape, producer
from ..ir.traits import Elementwise
from ..ir.types import dtype_of, shape_of, tensor, type_of
from ..rewrite.rules.builtins import dim, same_shape

_LARGE_GROUP: Final = 4096
"""From about this many elements, copying a group costs more than starting a few more ops."""
_MAX_OPS: Final = 16


def cut_into_groups(
    builder: Builder, x: SSAValue, axis: int, sizes: Sequence[Dim]
) -> Sequence[SSAValue]:
    """If `x` is an activation of groups that were just joined, large ones are never joined."""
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
