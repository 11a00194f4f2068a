"""Proves that a value is one number for every expert that a token has not chosen."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Final, NamedTuple

import numpy as np
from xdsl.ir import SSAValue

from ...base.dims import Dim
from ...base.dtypes import Array, DType, limits
from ...dialects.tensor.routing import REGROUPINGS, distinct_choices, is_below
from ...ir.builder import Builder
from ...ir.declined import Declined
from ...ir.op import Op
from ...ir.query import known_dims, producer
from ...ir.traits import Elementwise
from ...ir.types import dtype_of
from .batching import Batcher
from .numbers import computed, counts_up, small_array, uniform
from .pieces import (
    EXPERT,
    INNER,
    TOKEN,
    Piece,
    Pieces,
    arranged,
    behind,
    joined,
    labelled,
    size_in,
    spread,
)
from .thresholds import marked_experts, marks_the_best, scores_compared
from .trial import PRODUCTS

_DEPTH: Final = 48
_MOVES: Final = (*REGROUPINGS, "Transpose", "Expand", "Tile", "Split", "Slice", "Gather")
_KEEP_ZERO: Final = ("ReduceSum", "ReduceMax", "ReduceMin", "ReduceMean")
_NEGLIGIBLE_SCORE: Final = -1e9


class Choice(NamedTuple):
    """Numbers of experts, for each token."""

    indices: SSAValue
    pieces: Pieces
    are_distinct: bool = False


@dataclass(frozen=True)
class Idle:
    """A value is `number` wherever none of the `choices` names the expert."""

    number: Array
    choices: tuple[Choice, ...] = ()


def _union(number: Array | None, *parts: Idle) -> Idle | None:
    choices = tuple(dict.fromkeys(choice for part in parts for choice in part.choices))
    return None if number is None else Idle(number, choices)


class Selection:
    def __init__(self, batcher: Batcher, tokens: Dim, count: int) -> None:
        self.batcher, self.tokens, self.count = batcher, tokens, count
        self._known: dict[tuple[SSAValue, Pieces], Idle | None] = {}

    def idle(self, value: SSAValue, pieces: Pieces, depth: int = _DEPTH) -> Idle | None:
        if (value, pieces) not in self._known:
            number, op, found = uniform(value), producer(value), None
            if number is not None:
                found = Idle(number)
            elif op is not None and depth and size_in(pieces, EXPERT) == self.count:
                try:
                    found = self._of_result(op, value, pieces, depth - 1)
                except Declined:
                    found = None
            self._known[value, pieces] = found
        return self._known[value, pieces]

    def _of_result(self, op: Op, value: SSAValue, pieces: Pieces, depth: int) -> Idle | None:
        if op.kind in ("ScatterElements", "OneHot", "Softmax", "Concat"):
            axes = spread(pieces, known_dims(value))
            axis: int = op.attr("axis") % len(axes)
            if size_in(axes[axis], EXPERT) == self.count == known_dims(value)[axis]:
                return self._along_experts(op, axes, axis, depth)
        if scores_compared(op) is not None:
            return self._above_threshold(op, pieces)
        pairs = zip(op.inputs, behind(op, value, pieces, INNER), strict=True)
        operands = [(each, own) for each, own in pairs if each is not None and own is not None]
        if op.kind == "Equal" and (choice := self._one_hot(operands)) is not None:
            return Idle(np.array(False), (choice,))
        if op.kind in (*_MOVES, *_KEEP_ZERO):
            found = self.idle(*operands[0], depth)
            return found if found and (op.kind in _MOVES or found.number == 0) else None
        if not (op.has_trait(Elementwise) or op.kind in PRODUCTS) or op.kind == "Gemm":
            return None
        if op.kind == "Where" and (test := self.idle(*operands[0], depth)) is not None:
            taken = self.idle(*operands[1 if test.number else 2], depth)
            return taken and _union(taken.number, test, taken)
        parts = [self.idle(each, own, depth) for each, own in operands]
        factors = {"Div": 1, "Mul": 2, "And": 2, "SwiGLU": 2, "MatMul": 2, "Einsum": len(parts)}
        for part in parts[: factors.get(op.kind, 0)]:
            if part is not None and part.choices and part.number == 0:
                return part
        known = [part for part in parts if part is not None]
        if len(known) != len(parts) or op.kind in PRODUCTS:
            return None
        return _union(computed(op, [part.number for part in known]), *known)

    def _along_experts(self, op: Op, axes: list[Pieces], axis: int, depth: int) -> Idle | None:
        first, pieces = op.operands[0], joined(axes)
        if op.kind == "Concat":
            return self.idle(self.batcher.for_concat(op), pieces, depth)
        if op.kind == "OneHot":
            values = small_array(op.operands[2])
            choice = self._choice(first, joined([*axes[:axis], *axes[axis + 1 :]]))
            return None if values is None else Idle(np.asarray(values[0]), (choice,))
        if (before := self.idle(first, pieces, depth)) is None:
            return None
        if op.kind == "Softmax":
            lowest = max(limits(dtype_of(first))[0], _NEGLIGIBLE_SCORE)
            is_masked = before.choices and float(before.number) <= lowest
            return _union(np.zeros_like(before.number), before) if is_masked else None
        shape, whole = known_dims(op.operands[1]), known_dims(first)
        if (*shape[:axis], self.count, *shape[axis + 1 :]) != whole:
            return None
        slots = (Piece(INNER, (-2,), shape[axis]),) * (shape[axis] != 1)
        choice = self._choice(op.operands[1], joined([*axes[:axis], slots, *axes[axis + 1 :]]))
        return _union(before.number, before, Idle(before.number, (choice,)))

    def _above_threshold(self, op: Op, pieces: Pieces) -> Idle | None:
        b, is_kept = self.batcher.b, marks_the_best(op)
        mask = arranged(b, op.results[0], pieces, TOKEN, EXPERT)
        if known_dims(mask)[0] != self.tokens:
            return None
        indices = marked_experts(b, mask if is_kept else b.op("Not", mask))
        choice = Choice(indices, labelled(known_dims(indices), (TOKEN, INNER)), are_distinct=True)
        return Idle(np.array(not is_kept), (choice,))

    def _one_hot(self, operands: list[tuple[SSAValue, Pieces]]) -> Choice | None:
        for (numbers, own), (indices, other) in (operands, operands[::-1]):
            in_order = list(own) == sorted(own, key=lambda piece: piece.key)
            if {p.label for p in own} == {EXPERT} and in_order and counts_up(numbers, self.count):
                return self._choice(indices, other)
        return None

    def _choice(self, indices: SSAValue, pieces: Pieces) -> Choice:
        is_plain = {piece.label for piece in pieces} <= {TOKEN, INNER}
        slots = size_in(pieces, INNER)
        if not is_plain or size_in(pieces, TOKEN) != self.tokens or not isinstance(slots, int):
            raise Declined("the experts are not chosen for each token")
        if not dtype_of(indices).is_integer:
            raise Declined("the numbers of the experts are floats")
        last = pieces[-1:]
        is_last = [(piece.label, piece.size) for piece in last] == [(INNER, slots)]
        return Choice(indices, pieces, is_last and distinct_choices(indices, self.count) == slots)


def chosen_experts(
    b: Builder, choices: tuple[Choice, ...], count: int
) -> tuple[SSAValue, SSAValue | None]:
    """The experts as `[tokens, k]`, and which of them to count if a token may name one twice.

    Any numbers will do as long as they include the chosen ones, so those out of range are wrapped.
    """
    parts: list[SSAValue] = []
    for indices, pieces, _ in choices:
        part = b.cast(arranged(b, indices, pieces, TOKEN, INNER), DType.I64)
        parts.append(part if is_below(indices, count) else b.op("Mod", part, b.dims(count)))
    experts = b.concat(parts, 1)
    slots = known_dims(experts)[1]
    if slots == 1 or (len(choices) == 1 and choices[0].are_distinct):
        return experts, None
    if not isinstance(slots, int):
        raise Declined("several masks choose the experts")
    same = b.op("Equal", b.op("Unsqueeze", experts, [2]), b.op("Unsqueeze", experts, [1]))
    earlier = b.op("And", same, b.constant(np.tri(slots, k=-1, dtype=bool)))
    repeats = b.op("ReduceSum", b.cast(earlier, DType.I64), [2], keepdims=0)
    return experts, b.op("Equal", repeats, b.dims(0))
