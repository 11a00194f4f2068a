"""Shares out a block's experts, and builds the block again as one rank runs it."""

from __future__ import annotations

from itertools import accumulate

from xdsl.ir import SSAValue

from ...base.dims import Dim
from ...base.shares import Shares, apportion
from ...base.weights import Weight
from ...base.weights.views import Take
from ...dialects.tensor.grouped import RoutedMatMulOp
from ...ir.builder import Builder
from ...ir.factors import Role, axes_with, factors_in, factors_of
from ...ir.names import name_of
from ...ir.query import known_dims, producer, weight_of
from ...ir.traits import is_repeatable
from ..analysis.cost import Costs
from ..analysis.division import layout_at
from ..analysis.rows import copy_op, with_rows
from .blocks import ExpertBlock
from .forms import Form, Owners


class Placer:
    """Where the experts do not divide evenly, the spare ones go to the ranks that hold least."""

    def __init__(self, costs: Costs, mesh_axis: str, shares: Shares) -> None:
        self.costs, self.mesh_axis, self.shares = costs, mesh_axis, shares
        self.loads = [0.0] * len(shares)
        self._placed: dict[object, Owners] = {}

    def owners(self, block: ExpertBlock, count: int) -> Owners:
        weights: set[Weight] = self.costs.weights(block.matmuls)
        key, ranks = (count, frozenset(weights)), range(len(self.loads))
        if key not in self._placed:  # Layers that share their experts must agree.
            order = sorted(ranks, key=lambda rank: self.loads[rank] / self.shares[rank])
            parts = apportion(count, [self.shares[rank] for rank in order])
            counts = [part for _, part in sorted(zip(order, parts, strict=True))]
            size = sum(weight.nbytes for weight in weights) / count
            self.loads = [load + size * n for load, n in zip(self.loads, counts, strict=True)]
            self._placed[key] = Owners(self.mesh_axis, tuple(accumulate(counts, initial=0)))
        return self._placed[key]


def place(block: ExpertBlock, form: Form, tables: dict[SSAValue, SSAValue]) -> None:
    """The block's old ops are left unused. `tables` has the weights behind picked entries."""
    owners, exits = form.owners, set(block.exits())
    b = Builder(block.matmuls[0])
    local = b.op("Sub", form.begin(b), b.dims(owners.start))
    made: dict[SSAValue, SSAValue] = {}

    def entered(b: Builder, value: SSAValue) -> SSAValue:
        if value not in made:
            shape = with_rows(value, block.rows, form.rows)
            if value in tables:
                last = b.dims(owners.stop - owners.start - 1)
                nearest = b.op("Min", b.op("Max", local, b.dims(0)), last)
                rows = b.op("Gather", own_part(b, tables[value], 0, owners), nearest)
            else:
                rows = form.enter(b, value)
            made[value] = b.reshape(rows, shape)
        return made[value]

    for op, have in block.ops.items():
        b = Builder(op)
        if isinstance(op, RoutedMatMulOp):
            inputs = [entered(b, op.x), own_part(b, op.w, 0, owners), local]
        else:
            pairs = zip(op.inputs, have, strict=True)
            inputs = [entered(b, value) if value and has else value for value, has in pairs]
        shapes = [with_rows(result, block.rows, form.rows) for result in op.results]
        for old, new in zip(op.results, copy_op(b, op, inputs, shapes), strict=True):
            made[old] = new
            if old in exits:
                form.leave(b, old, new)


def own_part(b: Builder, value: SSAValue, axis: int, owners: Owners) -> SSAValue:
    """This rank's experts. Only they are stored, if they come from constants by known ops."""
    if (weight := weight_of(value)) is not None:
        return b.constant(Take(weight, axis, ((owners.start, owners.stop),)), name=name_of(value))
    op, shape = producer(value), list[Dim](known_dims(value))
    factors = factors_of(op) if op and len(op.results) == 1 and is_repeatable(op) else None
    members = list(factors_in((factors.results[0] or ())[axis])) if factors else []
    if op is None or factors is None or [each.role for each in members] != [Role.PARALLEL]:
        return b.slice(value, axis, owners.start, owners.stop)
    inputs = op.inputs
    for index, operand in enumerate(inputs):
        for found in axes_with(layout_at(factors.operands, index), members[0]):
            if operand is None or known_dims(operand)[found] != shape[axis]:
                return b.slice(value, axis, owners.start, owners.stop)
            inputs[index] = own_part(b, operand, found, owners)
    shape[axis] = owners.stop - owners.start
    return copy_op(b, op, inputs, [tuple(shape)])[0]
