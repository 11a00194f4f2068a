"""The pieces of a Split, and the tensors that they make up."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from xdsl.ir import OpResult, SSAValue

from ...base.dims import Dim
from ...ir.builder import Builder
from ...ir.op import Op
from ...ir.query import producer, users
from ...ir.types import dtype_of
from ...rewrite.rules.builtins import dim
from ...rewrite.rules.data import axis_rank
from .rule_set import RULES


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
