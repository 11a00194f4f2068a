"""One op's share on each rank: a cut for some of the factors in its factor map."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Final

from ...base.dims import Dim
from ...ir.declined import Declined
from ...ir.factors import Axis, Factor, FactorMap, Layout, Role, Sum, factors_in, size_of
from ...ir.op import Op
from ...ir.sharding import Cut
from . import cuts
from .cuts import Cuts

LOCAL_ROLES: Final = frozenset({Role.PARALLEL, Role.POSITIONAL})
"""The roles that can be divided without communication."""
ANY_ROLE: Final = LOCAL_ROLES | {Role.REDUCED, Role.LOOKUP, Role.STATISTIC}


@dataclass(slots=True)
class Division:
    op: Op
    factors: FactorMap
    ranks: int
    parts: dict[Factor, Cut] = field(default_factory=dict[Factor, Cut])
    needs: list[Cuts] = field(default_factory=list[Cuts])
    """What each of `op.inputs` must hold."""
    gives: list[Cuts] = field(default_factory=list[Cuts])
    """What each result holds."""

    @property
    def roles(self) -> set[Role]:
        return {factor.role for factor in self.parts}

    @property
    def partial(self) -> str | None:
        """The reduction that the results await."""
        return self.factors.reduction if self.roles & {Role.REDUCED, Role.LOOKUP} else None

    @property
    def first_divided(self) -> int:
        """The index of the first operand that is needed in parts, or 0 if none is."""
        return next((index for index, need in enumerate(self.needs) if need), 0)

    def local_size(self, axis: Axis, mesh_axis: str) -> Dim | None:
        cut = self.compose(axis)
        return size_of(axis) if cut is None else cut.local_size(mesh_axis)

    def spread(self, layout: Layout | None, given: Cuts) -> None:
        """Divide the factors under the cut axes of one operand or result."""
        for index, cut in given:
            if layout is None or index >= len(layout):
                raise Declined("needs that operand whole", self.op, final=True)
            self._spread(layout[index], cut)

    def _spread(self, axis: Axis, cut: Cut) -> None:
        if isinstance(axis, Factor):
            if axis.size != cut.size:
                raise Declined(f"has a dim of {axis.size} that may not be {cut.size}", self.op)
            united = cuts.union([((0, cut),), ((0, self.parts.get(axis, cut)),)])
            if not united:
                raise Declined("would need one dim divided in two ways", self.op)
            self.parts[axis] = united[0][1]
            return
        members = axis.segments if isinstance(axis, Sum) else axis
        sizes = tuple(map(size_of, members))
        if isinstance(axis, Sum):
            parts = cuts.segment(cut, sizes, _used(axis), axis.sparse)
        else:
            parts = cuts.factorise(cut, sizes) if members else None
        if parts is None:
            shape = (" + " if isinstance(axis, Sum) else " x ").join(map(str, sizes))
            raise Declined(f"has a dim of {shape} that these parts do not fit", self.op)
        for member, part in zip(members, parts, strict=True):
            if part is not None:
                self._spread(member, part)

    def compose(self, axis: Axis, *, narrow: bool = False) -> Cut | None:
        """The cut of a dim. `narrow` leaves out unused segments even if nothing is divided."""
        if isinstance(axis, Factor):
            return self.parts.get(axis)
        members = axis.segments if isinstance(axis, Sum) else axis
        parts = tuple(map(self.compose, members))
        if not any(parts) and not (narrow and isinstance(axis, Sum)):
            return None
        sizes = tuple(map(size_of, members))
        if isinstance(axis, Sum):
            cut = cuts.join(parts, sizes, _used(axis), self.ranks)
        else:
            cut = cuts.multiply(parts, sizes)
        if cut is None and any(parts):
            raise Declined("joins that dim with one whose size is not static", self.op)
        return cut

    def cuts_of(self, layout: Layout | None, *, narrow: bool = False) -> Cuts:
        composed = (self.compose(axis, narrow=narrow) for axis in layout or ())
        return tuple((index, cut) for index, cut in enumerate(composed) if cut is not None)

    def push(self, index: int, held: Cuts, allowed: Iterable[Role]) -> Division:
        """Divide the op so that it uses what operand `index` holds."""
        self.spread(layout_at(self.factors.operands, index), held)
        return self.finish(allowed)

    def pull(self, wanted: Sequence[tuple[int, Cuts]], allowed: Iterable[Role]) -> Division:
        """Divide the op so that each listed result holds at least what is wanted of it."""
        for index, need in wanted:
            self.spread(layout_at(self.factors.results, index), need)
        if len(wanted) > 1:
            # Results share factors, and one that any of them needs whole cannot be divided.
            for index, need in wanted:
                own = Division(self.op, self.factors, self.ranks)
                layout = layout_at(self.factors.results, index) or ()
                own.spread(layout, need)
                for factor in {f for axis in layout for f in factors_in(axis)} - own.parts.keys():
                    self.parts.pop(factor, None)
            if not self.parts:
                raise Declined("has another result that is needed whole", self.op)
        return self.finish(allowed)

    def finish(self, allowed: Iterable[Role]) -> Division:
        """Check that the op can run so, and work out `needs` and `gives`."""
        op, roles = self.op, self.roles
        for factor in self.parts:
            if factor.role not in allowed:
                raise Declined(f"needs all {factor.size} elements of that dim together", op)
        if not roles <= LOCAL_ROLES:
            if len(roles) > 1 or not cuts.is_partition(list(self.parts.values())):
                raise Declined("sums over parts that overlap", op)
            if Role.LOOKUP in roles and not all(map(_is_consecutive, self.parts.values())):
                raise Declined("looks up rows that are not consecutive on a rank", op)
        self.needs = self._all(self.factors.operands, op.inputs)
        self.gives = self._all(self.factors.results, op.results)
        return self

    def _all(self, layouts: Sequence[Layout | None], values: Sequence[object]) -> list[Cuts]:
        return [
            () if value is None else self.cuts_of(layout_at(layouts, index))
            for index, value in enumerate(values)
        ]


def _used(axis: Sum) -> tuple[bool, ...]:
    return tuple(not (isinstance(s, Factor) and s.role is Role.UNUSED) for s in axis.segments)


def _is_consecutive(cut: Cut) -> bool:
    ranges = cut.element_ranges()
    return ranges is not None and all(len(spans) == 1 for spans in ranges)


def layout_at(layouts: Sequence[Layout | None], index: int) -> Layout | None:
    return layouts[index] if index < len(layouts) else None
