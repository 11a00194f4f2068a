"""Finds like ops on the pieces of a Split."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import cast

from xdsl.ir import SSAValue

from ...dialects.collective.ops import AllReduceOp
from ...ir.op import Op
from ...ir.query import producer, users, weight_of
from ...ir.traits import Commutative, Unary, is_repeatable
from .pieces import axis_from_front
from .rule_set import RULES


@dataclass(frozen=True)
class Group:
    """One op for each piece, and for each of those its operands, in one order for all."""

    pieces: Sequence[SSAValue]
    members: Sequence[Op]
    inputs: Sequence[Sequence[SSAValue | None]]

    @property
    def split(self) -> Op:
        return cast("Op", producer(self.pieces[0]))


def _identity(value: SSAValue | None) -> Hashable:
    """What must agree between members: the Split that gives a piece, or the value itself."""
    return producer(value, "Split") or weight_of(value) or value


def _candidates(piece: SSAValue) -> Iterator[tuple[Op, list[SSAValue | None]]]:
    for op in users(piece):
        local = op.parent is piece.owner.parent
        has_own_rule = op.has_trait(Unary) or isinstance(op, AllReduceOp)
        if local and not has_own_rule and is_repeatable(op):
            inputs = op.inputs
            swap = op.has_trait(Commutative) and len(inputs) == 2 and inputs[0] is not piece
            yield op, inputs[::-1] if swap else inputs


@RULES.function
def like_users(pieces: Sequence[SSAValue]) -> Iterator[Group]:
    """Each way to choose an op of one kind for every piece; those that agree in full come first."""
    exact: dict[Hashable, dict[SSAValue, tuple[Op, list[SSAValue | None]]]] = {}
    loose: dict[Hashable, dict[SSAValue, tuple[Op, list[SSAValue | None]]]] = {}
    for piece in pieces:
        for op, inputs in _candidates(piece):
            attributes = {**op.attrs, "axis": _axis_attribute(op)}
            form = (op.kind, len(op.results), frozenset(_without_defaults(op, attributes)))
            operands = tuple(map(_identity, inputs))
            exact.setdefault((form, operands), {}).setdefault(piece, (op, inputs))
            # Ops that differ only in constants or pieces look as if they should merge, so they are
            # tried too, for the sake of the reason.
            if all(value is None or producer(value, "Split", "Constant") for value in inputs):
                place = (form, len(inputs), inputs.index(piece))
                loose.setdefault(place, {}).setdefault(piece, (op, inputs))
    seen: set[tuple[Op, ...]] = set()
    for by_piece in (*exact.values(), *loose.values()):
        members = tuple(op for op, _ in by_piece.values())
        if len(set(members)) == len(pieces) and members not in seen:
            seen.add(members)
            if members[0].kind == "Split" and not _should_go_first(members, pieces[0]):
                continue
            yield Group(pieces, members, [inputs for _, inputs in by_piece.values()])


def _should_go_first(inner: Sequence[Op], piece: SSAValue) -> bool:
    """Whether to exchange Splits of the pieces with the Split that gives `piece`.

    The exchange is its own inverse, so one order must win: the split whose pieces are used alike
    comes second, where it can sink further. In a tie that is the one on the earlier axis.
    """

    def used_alike(values: Sequence[SSAValue]) -> bool:
        readers = [users(value) for value in values]
        kinds = {frozenset(op.kind for op in ops) - {"return"} for ops in readers}
        distinct = len({op for ops in readers for op in ops}) == sum(map(len, readers))
        return distinct and len(kinds) == 1 and all(kinds)

    grid = [op.results for op in inner]
    outer_axis, inner_axis = (
        axis_from_front(op) or 0 for op in (cast("Op", piece.owner), inner[0])
    )
    outer_score = any(map(used_alike, zip(*grid, strict=True))), inner_axis
    return outer_axis != inner_axis and outer_score > (any(map(used_alike, grid)), outer_axis)


def _axis_attribute(op: Op) -> int | None:
    written = op.attr("axis")
    is_plain = isinstance(written, int) and written < 0 and op.kind != "OneHot"
    return axis_from_front(op) if is_plain else written


def _without_defaults(op: Op, attributes: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    specs = op.signature().attributes
    for key, value in attributes.items():
        if key == "axis" or key not in specs or specs[key].default != value:
            yield key, value


@RULES.function
def results(group: Group) -> list[SSAValue]:
    """The members' first results, then their second ones, and so on."""
    columns = zip(*(member.results for member in group.members), strict=True)
    return [result for column in columns for result in column]
