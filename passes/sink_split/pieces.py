"""The pieces of a Split, trees of splits and of concats, and where the two undo each other.

This module and those beside it register the functions that `RULES` call.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Final, TypeAlias, cast

from xdsl.ir import OpResult, SSAValue

from ...base.dims import Dim
from ...ir.builder import Builder
from ...ir.op import Op
from ...ir.query import producer, users
from ...ir.types import dtype_of
from ...rewrite.rules import RuleSet
from ...rewrite.rules.builtins import dim
from ...rewrite.rules.data import axis_rank

RULES: Final = RuleSet(Path(__file__).with_name("sink_split.rules"))
Values: TypeAlias = Sequence[SSAValue]


def axis_from_front(op: Op) -> int | None:
    rank = axis_rank(op)
    return op.attr("axis") % rank if rank else None


def has_known_sizes(split: Op) -> bool:
    """Whether the Split's sizes are in its result types."""
    return len(split.operands) == 1 and split.attr("num_outputs") is None


def index_of(piece: SSAValue) -> int:
    return cast("OpResult", piece).index


@RULES.function
def sizes(values: Sequence[SSAValue], axis: int) -> list[Dim] | None:
    known = [size for value in values if (size := dim(value, axis)) is not None]
    return known if len(known) == len(values) else None


@RULES.function
def used(pieces: Sequence[SSAValue]) -> Sequence[SSAValue] | None:
    """The pieces that have users. With only one, sinking would add work."""
    split = cast("Op", producer(pieces[0]))
    read = [piece for piece in pieces if piece.first_use]
    axis = axis_from_front(split)
    if axis is None or len(read) < 2:
        return None
    if has_known_sizes(split):
        return read if sizes(split.results, axis) else None
    return read if len(read) == len(pieces) else None


@RULES.function
def can_split(values: Sequence[SSAValue]) -> bool:
    """Whether `values` may become the pieces of a Split.

    ONNX cannot split the narrow types, so they may only on their way to being dequantized.
    """
    if not dtype_of(values[0]).is_narrow:
        return True
    return all(user.kind == "quant.dequantize" for value in values for user in users(value))


def follows(previous: SSAValue, piece: SSAValue) -> bool:
    """Whether both are pieces of one Split, with only empty pieces between them."""
    split = producer(previous, "Split")
    if split is None or producer(piece) is not split or index_of(piece) <= index_of(previous):
        return False
    between = split.results[index_of(previous) + 1 : index_of(piece)]
    return all(dim(other, split.attr("axis")) == 0 for other in between)


def is_whole(pieces: Sequence[SSAValue]) -> bool:
    """Whether consecutive pieces leave out nothing of what was split."""
    split = cast("Op", producer(pieces[0]))
    others = [*split.results[: index_of(pieces[0])], *split.results[index_of(pieces[-1]) + 1 :]]
    return all(dim(other, split.attr("axis")) == 0 for other in others)


@RULES.builder
def joined(builder: Builder, pieces: Sequence[SSAValue]) -> SSAValue:
    """The concatenation of some pieces of one Split, without copying where they are all."""
    split = cast("Op", producer(pieces[0]))
    axis, source = cast("int", axis_from_front(split)), split.operands[0]
    if all(map(follows, pieces, pieces[1:])):
        if is_whole(pieces):
            return source
        if (known := sizes(split.results, axis)) is not None:
            start, stop = sum(known[: index_of(pieces[0])]), sum(known[: index_of(pieces[-1]) + 1])
            return builder.slice(source, axis, start, stop)
    return builder.concat(pieces, axis)


def _only_user(value: SSAValue, kind: str, axis: int | None) -> Op | None:
    """The one op that reads `value`, once, if it is of `kind` along `axis` in the same block."""
    user = cast("Op | None", value.get_user_of_unique_use())
    if user is None or user.kind != kind or user.parent is not value.owner.parent:
        return None
    return user if axis is not None and axis_from_front(user) == axis else None


@RULES.function
def split_leaves(pieces: Values, axis: int) -> Values | None:
    """The pieces, each replaced by its own pieces if it is only split again."""
    leaves: list[SSAValue] = []
    waiting = list(reversed(pieces))
    while waiting:
        piece = waiting.pop()
        inner = _only_user(piece, "Split", axis)
        if inner is not None and has_known_sizes(inner):
            waiting += reversed(inner.results)
        else:
            leaves.append(piece)
    return leaves if sizes(leaves, axis) else None


@RULES.function
def is_outermost(result: SSAValue, axis: int) -> bool:
    """Whether a tree of concats ends here."""
    return _only_user(result, "Concat", axis) is None


@RULES.function
def concat_leaves(values: Values, axis: int) -> Values:
    """The operands, each replaced by its own if it is a concat that nothing else reads."""
    leaves: list[SSAValue] = []
    waiting = list(reversed(values))
    while waiting:
        value = waiting.pop()
        inner = producer(value, "Concat")
        if inner and axis_from_front(inner) == axis and _only_user(value, "Concat", axis):
            waiting += reversed(inner.operands)
        else:
            leaves.append(value)
    return leaves


@RULES.function
def piece_runs(values: Values, axis: int) -> list[Values]:
    """A concat's operands, in runs that can be read straight from the tensor that was split."""
    runs: list[list[SSAValue]] = []
    for value in values:
        split = producer(value, "Split")
        if runs and split and axis_from_front(split) == axis and follows(runs[-1][-1], value):
            runs[-1].append(value)
        else:
            runs.append([value])
    readable: list[Values] = []
    for run in runs:
        # A part of a tensor takes a Slice, which saves a copy only if it replaces the concat.
        whole = len(run) == 1 or is_whole(run)
        sliceable = not whole and len(runs) == 1 and has_known_sizes(cast("Op", run[0].owner))
        if whole or (sliceable and sizes(cast("Op", run[0].owner).results, axis)):
            readable.append(run)
        else:
            readable += [[value] for value in run]
    return readable


@RULES.builder
def each_joined(builder: Builder, runs: Sequence[Values]) -> Values:
    return [run[0] if len(run) == 1 else joined(builder, run) for run in runs]


@RULES.function
def common_segments(parts: Values, pieces: Values, axis: int) -> list[tuple[Values, Values]] | None:
    """Cuts a concat's parts and a split's pieces wherever both have a boundary.

    Each segment must be one part or one piece; otherwise nothing would be saved.
    """
    part_sizes, piece_sizes = sizes(parts, axis), sizes(pieces, axis)
    if part_sizes is None or piece_sizes is None or 0 in part_sizes:
        return None
    ends: dict[Dim, int] = {end: i for i, end in enumerate(accumulate(part_sizes), 1)}
    segments: list[tuple[Values, Values]] = []
    first_part = first_piece = 0
    offsets = list(accumulate(piece_sizes))
    for stop, end in enumerate(offsets, 1):
        if end in ends and offsets[stop : stop + 1] != [end]:
            segments.append((parts[first_part : ends[end]], pieces[first_piece:stop]))
            first_part, first_piece = ends[end], stop
    complete = (first_part, first_piece) == (len(parts), len(pieces)) and len(segments) > 1
    simple = all(
        len(own_parts) == 1 or sum(size != 0 for size in sizes(own_pieces, axis) or ()) == 1
        for own_parts, own_pieces in segments
    )
    return segments if complete and simple else None


@RULES.builder
def recut(builder: Builder, segments: Sequence[tuple[Values, Values]], axis: int) -> Values:
    values: list[SSAValue] = []
    for parts, pieces in segments:
        whole, wanted = builder.concat(parts, axis), sizes(pieces, axis) or ()
        if sum(size != 0 for size in wanted) > 1:
            values += builder.split(whole, axis, wanted)
        else:
            values += [builder.slice(whole, axis, 0, 0) if size == 0 else whole for size in wanted]
    return values
