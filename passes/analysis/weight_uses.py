"""Finds the weights of matmuls, and the axis along which each is contracted."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Final, cast

from xdsl.ir import SSAValue

from ...base.weights import Weight
from ...base.weights.views import Take
from ...ir.core_ops import ConstantOp
from ...ir.factors import Layout, Role, axes_with, factors_in, factors_of
from ...ir.graph import GraphOp, walk
from ...ir.names import name_of
from ...ir.op import Op
from ...ir.query import path_to, producer, users
from ...ir.types import dtype_of
from ...rewrite.passes import Session
from ...rewrite.rules.builtins import rank

_CARRIERS: Final = ("Cast", "Identity", "Transpose", "Split", "Slice", "Gather", "GatherND")
"""Casts, and those `MovesData` ops that keep a weight's axes apart. The Gathers pick an expert."""


@dataclass(frozen=True)
class WeightUse:
    """A matmul by a weight."""

    matmul: Op
    activation_index: int
    activation_axis: int
    """The index of the other operand, and the axis on which it is contracted."""
    path: tuple[Op, ...]
    """The ops from the constant up to the matmul."""
    axis: int

    @property
    def activation(self) -> SSAValue:
        return cast("SSAValue", self.matmul.input(self.activation_index))

    @property
    def weight(self) -> Weight:
        """The whole weight, or the part of it that this matmul reads."""
        return self.path[0].attr("value")

    @property
    def names(self) -> Iterator[str]:
        for op in (*self.path, self.matmul):
            yield from filter(None, (op.node_name, *map(name_of, op.results)))


@dataclass(frozen=True, eq=False)
class MatmulWeight:
    """One stored weight: the constants that hold it or parts of it, and the matmuls by those."""

    constants: list[ConstantOp]
    uses: list[WeightUse]

    @property
    def whole(self) -> Weight:
        return whole_of(self.constants[0].weight)

    @property
    def axis(self) -> int:
        """The axis that its first matmul contracts."""
        return self.uses[0].axis

    @property
    def sharing(self) -> str | None:
        """How it is read otherwise than by matmuls along `axis`, if it is."""
        if any(use.axis != self.axis for use in self.uses):
            return "matmuls contract it along different axes"
        expected = {op for use in self.uses for op in (*use.path, use.matmul)}
        for op in (*self.constants, *(op for use in self.uses for op in use.path[1:])):
            for reader in (user for result in op.results for user in users(result)):
                if reader not in expected:
                    return f"{reader.kind} reads it too"
        return None


def whole_of(weight: Weight) -> Weight:
    """The weight that sharding or split sinking took this part of."""
    while isinstance(weight, Take):
        weight = weight.source
    return weight


def cut_like(vector: Weight, part: Weight, axis: int) -> Weight:
    """Of a vector along an axis of a whole weight, the elements that `part` has."""
    if not isinstance(part, Take):
        return vector
    source = cut_like(vector, part.source, axis)
    return Take(source, 0, part.ranges) if part.axis == axis else source


def matmul_weights(graph: GraphOp, session: Session) -> list[MatmulWeight]:
    """In the order of their first matmuls."""
    by_weight: dict[Weight, MatmulWeight] = {}
    used: dict[Weight, None] = {}
    for op in walk(graph.block):
        if isinstance(op, ConstantOp) and len(op.weight.shape) > 1 and op.results[0].first_use:
            by_weight.setdefault(whole_of(op.weight), MatmulWeight([], [])).constants.append(op)
        for use in _weight_uses(op, session):
            by_weight[whole_of(use.weight)].uses.append(use)
            used[whole_of(use.weight)] = None
    return [by_weight[whole] for whole in used]


def _contracted(layout: Layout | None) -> int | None:
    axes = axes_with(layout, Role.REDUCED)
    return axes[0] if len(axes) == 1 else None


def _weight_uses(op: Op, session: Session) -> Iterator[WeightUse]:
    paths = [
        (i, path) for i, value in enumerate(op.inputs) if value and (path := _from_constant(value))
    ]
    if not paths or op.kind in _CARRIERS:
        return
    factors = factors_of(op)
    if factors is None:
        if op.kind in ("MatMul", "Gemm", "Einsum"):
            session.remark(op, "stays float: the rank of an operand is unknown")
        return
    axes = {i: a for i, a in enumerate(map(_contracted, factors.operands)) if a is not None}
    for index, path in paths if factors.is_matmul else ():
        value = op.input(index)
        if value is None or index not in axes or dtype_of(value).is_integer:
            continue
        summed = {*factors_in((factors.operands[index] or ())[axes[index]])}
        other = [
            i
            for i, axis in axes.items()
            if i != index and not summed.isdisjoint(factors_in((factors.operands[i] or ())[axis]))
        ]
        axis = _axis_in_constant(path, value, axes[index])
        if axis is None or not other:
            session.remark(op, f"{path[0].label} stays float: no one axis of it is contracted")
        else:
            yield WeightUse(op, other[0], axes[other[0]], path, axis)


def _from_constant(value: SSAValue) -> tuple[Op, ...]:
    """The ops that bring a float matrix from a constant to `value`; none if it is computed."""
    path = path_to(value, *_CARRIERS)
    op = producer(path[0].operands[0] if path else value)
    if not isinstance(op, ConstantOp) or len(op.weight.shape) < 2 or not op.weight.dtype.is_float:
        return ()
    tables = (each.operands[0] for each in path if each.kind.startswith("Gather"))
    # Rows of an embedding are activations.
    return () if any((rank(table) or 0) < 3 for table in tables) else (op, *path)


def _axis_in_constant(path: Sequence[Op], value: SSAValue, axis: int) -> int | None:
    for op in reversed(path[1:]):
        factors = factors_of(op)
        if factors is None:
            return None
        wanted = (factors.results[op.results.index(value)] or ())[axis]
        sources = [i for i, each in enumerate(factors.operands[0] or ()) if each is wanted]
        if len(sources) != 1:
            return None
        value, axis = op.operands[0], sources[0]
    return axis
