"""What a row of the op table says."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import TypeAlias

from xdsl.ir import SSAValue
from xdsl.traits import MemoryEffect, Pure

from ..base import dims
from ..base.dims import Dim, Shape
from ..base.dtypes import DType
from .lookup import op_class
from .op import Op
from .traits import Hook, attach
from .types import shape_of


class Role(Enum):
    """What happens if each rank has only a part of a factor."""

    PARALLEL = "parallel"
    """It computes that part of the results."""
    REDUCED = "reduced"
    """Its results are partial, and `FactorMap.reduction` combines them."""
    POSITIONAL = "positional"
    """As parallel, but the op must be told which positions it has (a causal mask)."""
    LOOKUP = "lookup"
    """As reduced, but the op must give zeros for positions that the rank lacks (a Gather)."""
    STATISTIC = "statistic"
    """As parallel, but the op must first combine a statistic over all parts (a norm)."""
    WHOLE = "whole"
    """The op cannot run."""
    UNUSED = "unused"
    """Nothing: the op does not read these elements (what a Slice leaves out)."""

    __hash__ = object.__hash__


@dataclass(eq=False, slots=True)
class Factor:
    """One index of the op's loop nest. Operands and results that share it share the object."""

    size: Dim | None
    role: Role = Role.PARALLEL


@dataclass(frozen=True, slots=True)
class Sum:
    """A dim made of consecutive segments."""

    segments: tuple[Axis, ...]
    sparse: bool = False
    """Whether a rank may hold nothing of a segment, as of a short last block."""


Axis: TypeAlias = Factor | tuple[Factor, ...] | Sum
"""A dim: a factor, a row-major product of factors (empty where it is broadcast), or a sum."""

Layout: TypeAlias = Sequence[Axis]


@dataclass(slots=True)
class FactorMap:
    """How the dims of one op's operands relate to those of its results.

    `operands` lines up with `op.inputs`; an operand whose layout is None or missing is needed
    whole. A result's shape follows from its layout.
    """

    operands: Sequence[Layout | None]
    results: Sequence[Layout | None]
    dtypes: Sequence[DType | None] = ()
    """Result element types, where the op's signature does not imply them."""
    reduction: str = "sum"
    linear: tuple[tuple[int, ...], ...] = ()
    """Sets of operands in which the op is jointly linear: Add has (0, 1), Mul has (0,) and (1,)."""
    bias: int | None = None
    """An operand that is added after the reduction, times `bias_scale`."""
    bias_scale: float = 1.0
    counts: Mapping[str, Axis] = field(default_factory=dict[str, Axis])
    """Attributes that hold the size of some factors, such as a number of heads."""
    is_matmul: bool = False
    is_convolution: bool = False
    """Whether it is a matmul over channels, at each place of a window."""

    @property
    def contracts(self) -> bool:
        """Whether the op sums products of its first two operands."""
        return self.is_matmul or self.is_convolution

    def mark(self, role: Role, axes: Iterable[Axis]) -> FactorMap:
        for axis in axes:
            for factor in factors_in(axis):
                factor.role = role
        return self

    def whole(self, *axes: int) -> FactorMap:
        """Mark axes of the first operand as needed whole."""
        layout = self.operands[0] or ()
        return self.mark(Role.WHOLE, (layout[axis] for axis in axes))


class NoFactorsError(Exception):
    """Too little is known about this op to map its factors: all its operands are needed whole."""


Row: TypeAlias = Callable[[Op], FactorMap]


class HasFactors(Hook[Row]):
    """The op's row of the op table.

    A row raises `NoFactorsError` to decline, and `op.error` for an invalid op. Beyond the op and
    its types it may read only what `array_of` and `dims_of` give: see `form_of`.
    """


def factors_for(*kinds: str) -> Callable[[Row], Row]:
    """A decorator that gives ops their row. An op with a row is pure, unless it says otherwise."""
    attach(Pure(), *(kind for kind in kinds if not op_class(kind).has_trait(MemoryEffect)))
    return HasFactors.on(*kinds)


def factors_of(op: Op) -> FactorMap | None:
    row = op.get_trait(HasFactors)
    try:
        return row.function(op) if row else None
    except NoFactorsError:
        return None


def factors_in(axis: Axis) -> Iterator[Factor]:
    if isinstance(axis, Sum):
        for segment in axis.segments:
            yield from factors_in(segment)
    else:
        yield from (axis,) if isinstance(axis, Factor) else axis


def axes_with(layout: Layout | None, wanted: Factor | Role) -> list[int]:
    """The axes that hold this factor, or any factor in this role."""
    axes = enumerate(layout or ())
    return [i for i, axis in axes if any(wanted in (f, f.role) for f in factors_in(axis))]


def outermost(axis: Axis) -> Factor | None:
    """The factor whose consecutive parts are consecutive parts of the dim, if there is one."""
    members = () if isinstance(axis, Sum) else factors_in(axis)
    return min(members, key=lambda factor: factor.size == 1, default=None)


def locate(layout: Layout | None, factor: Factor) -> int | None:
    """The index of the axis whose outermost factor this is, unless another axis has it too."""
    axes = axes_with(layout, factor)
    return axes[0] if layout and len(axes) == 1 and outermost(layout[axes[0]]) is factor else None


def size_of(axis: Axis) -> Dim | None:
    if isinstance(axis, Factor):
        return axis.size
    if not isinstance(axis, Sum):
        return dims.product(factor.size for factor in axis)
    sizes = [size for size in map(size_of, axis.segments) if size is not None]
    return sum(sizes) if len(sizes) == len(axis.segments) else None


def ranked(value: SSAValue | None) -> Shape:
    """The shape of an operand whose rank the row needs."""
    shape = None if value is None else shape_of(value)
    if shape is None:
        raise NoFactorsError
    return shape


def fresh(shape: Iterable[Dim | None], role: Role = Role.PARALLEL) -> list[Factor]:
    return [Factor(dim, role) for dim in shape]


def axis_of(op: Op, axis: Dim, rank: int) -> int:
    """An axis counted from the front."""
    if not isinstance(axis, int) or not -rank <= axis < rank:
        raise op.error(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def unify(op: Op, a: Dim | None, b: Dim | None) -> Dim | None:
    """The better description of two dims that must be equal for the op to run."""
    if a is None or b is None or a == b:
        return b if a is None else a
    if dims.differ(a, b):
        shapes = " and ".join(str(value.type) for value in op.operands)
        raise op.error(f"sizes {a} and {b} must be equal, in {shapes}")
    return min(a, b, key=lambda dim: (not isinstance(dim, int), "(" in str(dim)))


def broadcast_shapes(op: Op, shapes: Sequence[Shape]) -> list[Dim | None]:
    result: list[Dim | None] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, dim in enumerate(shape, len(result) - len(shape)):
            known = result[axis]
            if known == 1 or dim == 1 or known == dim:
                result[axis] = dim if known == 1 else known
            elif known is None or dim is None:
                result[axis] = next((d for d in (known, dim) if isinstance(d, int)), None)
            elif isinstance(known, int) and isinstance(dim, int):
                listed = " and ".join(f"[{', '.join(map(str, s))}]" for s in shapes)
                raise op.error(f"shapes {listed} do not broadcast")
            else:
                result[axis] = dims.broadcast(known, dim)
    return result


def aligned(shape: Shape, target: Layout) -> list[Axis]:
    """The layout of an operand that is broadcast, from the right, against `target`.

    A dim that might be 1 at run time, but is not known to be, makes its factors whole.
    """
    if len(shape) > len(target):
        raise NoFactorsError
    layout: list[Axis] = []
    for dim, axis in zip(shape, target[len(target) - len(shape) :], strict=True):
        size = size_of(axis)
        if dim == 1 and size != 1:
            layout.append(())
            continue
        if dim is None or size is None or not dims.matches(dim, size):
            for factor in factors_in(axis):
                factor.role = Role.WHOLE
        layout.append(axis)
    return layout


def broadcast_operand(value: SSAValue | None, target: Layout) -> list[Axis] | None:
    """As `aligned`, for an operand that may be left out."""
    return None if value is None else aligned(ranked(value), target)
