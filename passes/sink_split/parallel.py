"""Replaces like ops on the pieces of a Split by one op on the whole, where the op table allows.

The op is built on the whole tensors first, and the table is asked about that op. A piece of size
1 or 0 then cannot pass for a broadcast.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Final, cast

from xdsl.ir import SSAValue

from ...base import dims
from ...base.dims import Dim
from ...base.errors import MeshwrightError
from ...dialects.collective.ops import AllReduceOp
from ...ir.builder import Builder
from ...ir.declined import Declined
from ...ir.factors import (
    Factor,
    FactorMap,
    Layout,
    Role,
    axes_with,
    factors_in,
    factors_of,
    locate,
    outermost,
    size_of,
)
from ...ir.op import Op
from ...ir.query import known_shape, producer, users, weight_of
from ...ir.traits import Commutative, Unary, is_repeatable
from ...ir.types import NONE, ValueType, dtype_of, tensor, value_type
from ...ir.validation import conflict
from ..analysis.division import layout_at
from .pieces import RULES, axis_from_front, can_split, has_known_sizes, index_of, joined, sizes

_SHAPED: Final = ("Reshape", "Expand", "Split")
"""Ops whose result types say what they do, and so cannot be inferred."""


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


@RULES.builder
def on_whole(builder: Builder, group: Group) -> list[SSAValue]:
    """What replaces each of `results(group)`."""
    kind = group.members[0].kind
    columns = list(zip(*group.inputs, strict=True))
    divided = {i: column for i, column in enumerate(columns) if _is_divided(group, column)}
    inputs = [joined(builder, divided[i]) if i in divided else c[0] for i, c in enumerate(columns)]
    types = _shaped_types(group) if kind in _SHAPED else len(group.members[0].results)
    try:
        whole = builder.create(kind, inputs, group.members[0].attrs, types)
        factors = factors_of(whole)
    except MeshwrightError:
        raise Declined(f"the other operands of {kind} fit a piece, but not the whole") from None
    if factors is None:
        raise Declined(f"the op table does not say how {kind} divides")
    factor, counts = _split_factor(group, whole, factors, divided)
    replacements: list[SSAValue] = []
    for index, result in enumerate(whole.results):
        olds = [member.results[index] for member in group.members]
        layout = layout_at(factors.results, index)
        if not any(old.first_use for old in olds):
            replacements += olds
            continue
        if (place := _locate(layout, factor)) is None:
            raise Declined(f"a result of {kind} is not divided as its operand is")
        if not can_split(olds):
            raise Declined(f"ONNX cannot split {dtype_of(result)}")
        replacements += _cut(builder, group, result, olds, place, counts)
    return replacements


def _is_divided(group: Group, column: Sequence[SSAValue | None]) -> bool:
    """Whether an operand is pieces of one Split, in order, as against one common value."""
    if len({weight_of(value) or value for value in column}) == 1:
        return False
    kind, splits = group.members[0].kind, {producer(value, "Split") for value in column}
    if len(splits) != 1 or None in splits:
        if kind == "MatMulInteger" and not has_known_sizes(group.split):
            raise Declined("its sizes are known only at run time, and grouping needs them")
        raise Declined(f"the other operands of {kind} differ from piece to piece")
    order = [index_of(cast("SSAValue", value)) for value in column]
    if order != sorted(set(order)):
        raise Declined(f"the operands of {kind} are pieces that do not correspond")
    return True


def _locate(layout: Layout | None, factor: Factor) -> tuple[int, Dim] | None:
    """The one axis that has `factor`, as its outermost part, and the size of the rest of it."""
    if layout is None or (axis := locate(layout, factor)) is None:
        return None
    inner = size_of(tuple(each for each in factors_in(layout[axis]) if each is not factor))
    return None if inner is None else (axis, inner)


def _split_factor(
    group: Group, whole: Op, factors: FactorMap, divided: dict[int, tuple[SSAValue, ...]]
) -> tuple[Factor, list[Dim] | None]:
    """The factor that the pieces divide, and how much of it each has (None: known at run time)."""
    factor, counts = None, None
    for position, (index, pieces) in enumerate(divided.items()):
        split, layout = cast("Op", producer(pieces[0])), layout_at(factors.operands, index)
        axis = axis_from_front(split)
        own = None if layout is None or axis is None else outermost(layout[axis])
        if own is None or own.role is not Role.PARALLEL or axis is None:
            raise Declined(f"{whole.kind} needs the whole of axis {axis}")
        factor, place = factor or own, _locate(layout, own)
        if place is None or own is not factor or split.input(1) is not group.split.input(1):
            raise Declined(f"the operands of {whole.kind} are split along different axes")
        own_counts = _counts(whole.kind, split, pieces, *place)
        if position and own_counts != counts:
            raise Declined(f"the operands of {whole.kind} are split into different sizes")
        counts = own_counts
    if factor is None:
        raise Declined(f"{whole.kind} reads the same piece each time")
    for index, value in enumerate(whole.inputs):
        is_common = value is not None and index not in divided
        if is_common and axes_with(layout_at(factors.operands, index), factor):
            raise Declined(f"an operand of {whole.kind} spans the split axis of each piece")
    if axes_with(list(factors.counts.values()), factor):
        raise Declined(f"an attribute of {whole.kind} counts along the split axis")
    return factor, counts


def _counts(
    kind: str, split: Op, pieces: Sequence[SSAValue], axis: int, inner: Dim
) -> list[Dim] | None:
    if not has_known_sizes(split):
        if inner != 1 or split.input(1) is None:
            raise Declined(f"the sizes of the pieces are unknown, and {kind} needs them")
        return None
    counts = [dims.exact_div(size, inner) for size in sizes(pieces, axis) or ()]
    if not counts or None in counts:
        raise Declined(f"the pieces would cut the blocks of {inner} that {kind} works on")
    return cast("list[Dim]", counts)


def _cut(
    builder: Builder,
    group: Group,
    result: SSAValue,
    olds: Sequence[SSAValue],
    place: tuple[int, Dim],
    counts: Sequence[Dim] | None,
) -> Sequence[SSAValue]:
    axis, inner = place
    if any(old.type == NONE for old in olds) or (counts is None and inner != 1):
        raise Declined(f"the results of {group.members[0].kind} differ from piece to piece")
    if counts is None:
        inputs, types = [result, group.split.input(1)], list(map(value_type, olds))
        return builder.create("Split", inputs, {"axis": axis}, types).results
    news = builder.split(result, axis, [count * inner for count in counts])
    for old, new in zip(olds, news, strict=True):
        # The members of a shaped op agree in kind and attributes, but their types may not.
        shaped = group.members[0].kind in _SHAPED
        if conflict(value_type(old), value_type(new)) or (shaped and old.type != new.type):
            raise Declined(f"the results of {group.members[0].kind} differ from piece to piece")
    return news


def _shaped_types(group: Group) -> list[ValueType]:
    """The result types of a shaped op on the whole: a member's, with the split dim in full."""
    axis = cast("int", axis_from_front(group.split))
    lengths = sizes(group.pieces, axis)
    if lengths is None or len(group.members[0].operands) != 1:
        raise Declined(f"the shape that {group.members[0].kind} gives is not proven")
    # A piece of size 0 or 1 does not show where its axis goes.
    member = group.members[max(range(len(lengths)), key=lambda i: lengths[i] not in (0, 1))]
    factors = factors_of(member)
    source = factors.operands[0] if factors and factors.operands else None
    own = list(factors_in(source[axis])) if source else []
    is_all = len(group.pieces) == len(group.split.results)
    total = known_shape(group.split.operands[0])[axis] if is_all else None
    types: list[ValueType] = []
    for result, layout in zip(member.results, factors.results if factors else (), strict=False):
        shape = list(known_shape(result))
        axes = [i for i, each in enumerate(layout or ()) if list(factors_in(each)) == own]
        if not own and shape[axis : axis + 1] == [1]:
            axes = [axis]
        if len(own) > 1 or len(axes) != 1:
            raise Declined(f"{member.kind} does not keep the split axis as it is")
        shape[axes[0]] = total or sum(lengths)
        types.append(tensor(dtype_of(result), shape))
    if len(types) != len(member.results):
        raise Declined(f"the op table does not say how {member.kind} divides")
    return types
