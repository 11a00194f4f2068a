"""Finds the weights to quantize, and the axis along which each is contracted."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Final, cast

from xdsl.ir import SSAValue

from ...base.dims import estimate, product
from ...base.errors import MeshwrightError
from ...base.quant_formats import COMPUTE_TYPES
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
_SCORING: Final = ("Add", "Cast", "Reshape", "Sigmoid", "Softmax")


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
    def names(self) -> Iterator[str]:
        for op in (*self.path, self.matmul):
            yield from filter(None, (op.node_name, *map(name_of, op.results)))


@dataclass(frozen=True)
class Chosen:
    """One stored weight: the constants that hold it or parts of it, and the matmuls by those."""

    constants: list[ConstantOp]
    uses: list[WeightUse]


def whole_of(weight: Weight) -> Weight:
    """The weight that sharding or split sinking took this part of."""
    while isinstance(weight, Take):
        weight = weight.source
    return weight


def select(graph: GraphOp, session: Session, exclude: Sequence[str], *, tied: bool) -> list[Chosen]:
    by_weight: dict[Weight, Chosen] = {}
    for op in walk(graph.block):
        if isinstance(op, ConstantOp) and len(op.weight.shape) > 1 and op.results[0].first_use:
            by_weight.setdefault(whole_of(op.weight), Chosen([], [])).constants.append(op)
        for use in _weight_uses(op, session):
            by_weight[whole_of(use.path[0].attr("value"))].uses.append(use)
    candidates = [weight for weight in by_weight.values() if weight.uses]
    excluded = _excluded([use for weight in candidates for use in weight.uses], exclude)
    chosen: list[Chosen] = []
    for weight in candidates:
        if any(use.matmul in excluded for use in weight.uses):
            reason = "it is excluded"
        elif (reason := _obstacle(weight, tied)) is None:
            chosen.append(weight)
            continue
        session.remark(weight.uses[0].matmul, f"{weight.constants[0].label} stays float: {reason}")
    return chosen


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


def _obstacle(weight: Chosen, tied: bool) -> str | None:
    whole, axis = whole_of(weight.constants[0].weight), weight.uses[0].axis
    if whole.dtype not in COMPUTE_TYPES:
        return f"it is {whole.dtype}"
    if 0 in whole.shape or whole.shape[axis] == 1:
        return "it is an outer product's factor" if whole.shape[axis] else "it is empty"
    is_narrow = estimate(product(whole.shape)) <= estimate(whole.shape[axis]) ** 2
    if is_narrow and any(_is_ranked(use.matmul.results[0]) for use in weight.uses):
        return "it routes tokens to experts, where a small error changes the choice"
    if tied:
        return None
    if any(use.axis != axis for use in weight.uses):
        return "matmuls contract it along different axes; tied=true quantizes it for all"
    expected = {op for use in weight.uses for op in (*use.path, use.matmul)}
    carriers = [*weight.constants, *(op for use in weight.uses for op in use.path[1:])]
    for op in carriers:
        for reader in (user for result in op.results for user in users(result)):
            if reader not in expected:
                return f"{reader.kind} reads it too; tied=true quantizes it for both"
    return None


def _is_ranked(scores: SSAValue, steps: int = 6) -> bool:
    """Whether a TopK reads the scores, after at most a few ops that keep them scores."""
    return any(
        user.kind == "TopK"
        or (steps > 0 and user.kind in _SCORING and _is_ranked(user.results[0], steps - 1))
        for user in users(scores)
    )


def _excluded(uses: Sequence[WeightUse], patterns: Sequence[str]) -> set[Op]:
    excluded: set[Op] = set()
    for pattern in patterns:
        body = ".*".join(map(re.escape, pattern.split("*")))
        whole_parts = re.compile(rf"(\A|[./]){body}(\Z|[./])")
        matched = {use.matmul for use in uses if any(map(whole_parts.search, use.names))}
        if uses and not matched:
            raise MeshwrightError(
                f'quantize: exclude="{pattern}" matches no matmul by a weight; '
                f"the last one answers to {', '.join(dict.fromkeys(uses[-1].names))}"
            )
        excluded |= matched
    return excluded
