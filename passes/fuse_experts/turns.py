"""Reads one turn of a loop over experts: how its results go back to the tokens that it found."""

from __future__ import annotations

from typing import Final, NamedTuple

from xdsl.ir import SSAValue

from ...dialects.tensor.factors.indexing import slice_spans
from ...dialects.tensor.routing import REGROUPINGS
from ...ir.factors import factors_of
from ...ir.op import Op
from ...ir.query import dims_of, ints_of, origin_of, producer
from ...ir.types import stated_dims
from .numbers import small_array, uniform
from .scatters import Scatter, plain_rows, scatter_of

_MASKING: Final = (*REGROUPINGS, "Cast", "Equal", "Gather", "OneHot", "Slice", "Split", "Transpose")


class Turn(NamedTuple):
    scatter: Scatter
    search: Op
    axis: int
    """The scatter's rows are the positions that this NonZero found along this axis of its mask."""
    keeps_one: bool
    """Whether only one result counts for a row that is named twice."""


def turn_of(op: Op) -> Turn | None:
    if op.kind == "Add":
        return _added_apart(*op.operands) or _added_apart(*op.operands[::-1])
    if (scatter := scatter_of(op)) is None:
        return None
    rows = scatter.rows
    wrap = producer(rows, "Mod")
    if wrap is not None and dims_of(wrap.operands[1]) == stated_dims(scatter.data)[:1]:
        rows = wrap.operands[0]
    if (found := _coordinate(rows)) is None:
        return None
    total = producer(scatter.updates, "Add")
    for old, new in (total.operands, total.operands[::-1]) if total and not scatter.adds else ():
        read = producer(old, "Gather", "GatherND")  # As in `y[rows] += results`.
        if read is None or read.operands[0] is not scatter.data or read.attr("axis"):
            continue
        if _coordinate(plain_rows(read.operands[1])) == found and new.type == old.type:
            return Turn(Scatter(scatter.data, rows, new, True), *found, keeps_one=True)
    return Turn(scatter, *found, keeps_one=not scatter.adds)


def _added_apart(total: SSAValue, term: SSAValue) -> Turn | None:
    """TorchScript writes `index_add` as a scatter into zeros, and a sum."""
    op = producer(term, "ScatterElements", "ScatterND")
    turn = op and turn_of(op)
    if turn is None or total.type != term.type or uniform(turn.scatter.data) != 0:
        return None
    return turn._replace(scatter=Scatter(total, turn.scatter.rows, turn.scatter.updates, True))


def is_written_once(turn: Turn) -> bool:
    """Whether no result is lost: all count, or the mask compares a TopK's indices with a number."""
    value, axes, is_compared = turn.search.operands[0], [turn.axis % 2, 1 - turn.axis % 2], False
    if not turn.keeps_one or len(stated_dims(value)) != 2:
        return not turn.keeps_one
    while (op := producer(value, *_MASKING)) and (factors := factors_of(op)):
        own = [(factors.results[op.results.index(value)] or ())[axis] for axis in axes]
        first, *others = (list(layout or ()) for layout in factors.operands)
        if any(axis not in first or any(axis in other for other in others) for axis in own):
            return False
        if is_compared and op.kind not in (*REGROUPINGS, "Transpose"):
            return False
        if op.kind == "OneHot" and ((pair := small_array(op.operands[2])) is None or pair[0]):
            return False
        is_compared |= op.kind in ("Equal", "OneHot")
        value, axes = op.operands[0], list(map(first.index, own))
    best = producer(value, "TopK")
    if best is None or value is not best.results[1] or not is_compared:
        return False
    return best.attr("axis") % len(stated_dims(value)) == axes[1]


def _coordinate(indices: SSAValue) -> tuple[Op, int] | None:
    """The NonZero whose positions along one axis of its mask `indices` are, and that axis."""
    moves = (*REGROUPINGS, "Cast", "Transpose")
    op = producer(origin_of(indices, *moves))
    if op is not None and op.kind == "NonZero":
        return (op, 0) if len(stated_dims(op.operands[0])) == 1 else None
    if op is None or op.kind not in ("Gather", "Slice", "Split"):
        return None
    search = producer(origin_of(op.operands[0], "Transpose"), "NonZero")
    shape = stated_dims(op.operands[0])
    if search is None or None in shape or len(shape) != 2:
        return None
    axis = int(not isinstance(shape[0], int))
    if op.kind == "Slice":
        spans = slice_spans(op) or {}
        is_item = list(spans) == [axis] and spans[axis].length == 1
        found = (spans[axis].start,) if is_item else None
    elif op.attr("axis") % 2 != axis:
        return None
    elif op.kind == "Split":
        is_item = all(stated_dims(piece)[axis] == 1 for piece in op.results)
        found = (op.results.index(origin_of(indices, *moves)),) if is_item else None
    else:
        found = ints_of(op.operands[1])
    return (search, found[0]) if found and len(found) == 1 and isinstance(found[0], int) else None
