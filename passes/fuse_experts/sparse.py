"""Computes a sum over all experts from the chosen ones alone.

Each value that has an element for every token and expert is built again as a matrix, with a row
for every choice.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue

from ...base.dims import Dim
from ...dialects.collective.ops import MeshOp
from ...dialects.tensor.routing import REGROUPINGS, repeated
from ...ir.builder import Builder
from ...ir.declined import Declined
from ...ir.op import Op
from ...ir.query import known_dims, producer
from ...ir.traits import Elementwise, is_repeatable
from ..analysis.rows import copy_op
from .batching import Batcher
from .pieces import (
    EXPERT,
    FEATURE,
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
from .selection import Selection, chosen_experts
from .trial import is_stored, weight_index


def sparse_sum(batcher: Batcher, terms: SSAValue, axis: int, *, single: bool = False) -> SSAValue:
    """The sum of `terms` over `axis`, as `[tokens, features]`. Its last other axis has features.

    With `single`, it declines unless each token has one expert at most.
    """
    b, shape = batcher.b, known_dims(terms)
    count, labels = shape[axis], [*[TOKEN] * (len(shape) - 2), FEATURE]
    if not isinstance(count, int) or count < 2 or len(shape) < 2:
        raise Declined("the number of experts is not fixed")
    pieces = labelled(shape, [*labels[:axis], EXPERT, *labels[axis:]])
    tokens, features = size_in(pieces, TOKEN), size_in(pieces, FEATURE)
    idle = Selection(batcher, tokens, count).idle(terms, pieces)
    if idle is None or idle.number != 0 or not idle.choices:
        raise Declined("the terms of the other experts are not known to be 0")
    experts, counts = chosen_experts(b, idle.choices, count)
    slots = known_dims(experts)[1]
    if single and slots != 1:
        raise Declined("a token may have several experts")
    y = chosen_results(batcher, terms, pieces, experts)
    if counts is not None:
        y = b.op("Where", b.op("Unsqueeze", counts, [2]), y, b.like(0, y))
    return b.reshape(y, [tokens, features]) if slots == 1 else b.op("ReduceSum", y, [1], keepdims=0)


def chosen_results(
    batcher: Batcher, value: SSAValue, pieces: Pieces, experts: SSAValue
) -> SSAValue:
    """`value` for the `[tokens, k]` experts only, as `[tokens, k, features]`."""
    b, features = batcher.b, size_in(pieces, FEATURE)
    rows = _Rows(batcher, experts, size_in(pieces, EXPERT))
    y = b.expand(rows.of(value, pieces), [rows.count, features])
    return b.reshape(y, [rows.tokens, rows.slots, features])


class _Rows:
    def __init__(self, batcher: Batcher, experts: SSAValue, count: Dim) -> None:
        self.batcher, self.b, self.experts, self.stack = batcher, batcher.b, experts, count
        self.tokens, self.slots = known_dims(experts)
        self.count = self.tokens * self.slots
        self.flat = self.b.reshape(experts, [self.count])
        self._made: dict[tuple[SSAValue, Pieces], SSAValue] = {}
        self._routed: set[SSAValue] = set()
        """What has been made from a routed matmul."""

    def of(self, value: SSAValue, pieces: Pieces) -> SSAValue:
        """The value as `[rows, features]`, with one row if it is the same for all."""
        if (value, pieces) not in self._made:
            op, made = producer(value), None
            sizes = size_in(pieces, TOKEN), size_in(pieces, EXPERT)
            if op and sizes == (self.tokens, self.stack) and not is_stored(value):
                try:
                    made = self._through(op, value, pieces)
                except Declined:
                    made = None
            # Scores are cheaper to pick than to compute again.
            if made is None or (made not in self._routed and size_in(pieces, FEATURE) == 1):
                made = self._picked(value, pieces)
            self._made[value, pieces] = made
        return self._made[value, pieces]

    def _picked(self, value: SSAValue, pieces: Pieces) -> SSAValue:
        b, table = self.b, arranged(self.b, value, pieces, TOKEN, EXPERT, FEATURE)
        tokens, experts, features = known_dims(table)
        if tokens not in (1, self.tokens) or experts not in (1, self.stack):
            raise Declined("is shared by some tokens or experts only")
        if experts == 1:
            matrix = b.reshape(table, [tokens, features])
            return matrix if tokens == 1 else repeated(b, matrix, self.slots)
        if tokens == 1:
            return b.op("Gather", arranged(b, value, pieces, EXPERT, FEATURE), self.flat)
        indices = b.reshape(self.experts, [tokens, self.slots, 1])
        indices = b.expand(indices, [tokens, self.slots, features])
        return b.reshape(b.op("GatherElements", table, indices, axis=1), [self.count, features])

    def _full(self, value: SSAValue, pieces: Pieces) -> SSAValue:
        rows = self.of(value, pieces)
        return self._made_from(self.b.expand(rows, [self.count, size_in(pieces, FEATURE)]), [rows])

    def _made_from(self, value: SSAValue, operands: Sequence[SSAValue | None]) -> SSAValue:
        if not self._routed.isdisjoint(operands):
            self._routed.add(value)
        return value

    def _through(self, op: Op, value: SSAValue, pieces: Pieces) -> SSAValue:
        if op.kind == "Concat" and len(op.operands) == self.stack:
            shape, axis = known_dims(value), int(op.attr("axis"))
            if size_in(spread(pieces, shape)[axis], EXPERT) == self.stack == shape[axis]:
                return self.of(self.batcher.for_concat(op), pieces)
        index = weight_index(op) if op.kind != "Gemm" else None
        given = behind(op, value, pieces, FEATURE if index is None else INNER)
        if index is not None and size_in(given[index] or (), EXPERT) != 1:
            return self._product(op, index, given, pieces)
        if not op.has_trait(Elementwise) and op.kind not in (
            *REGROUPINGS,
            "Transpose",
            "Expand",
            "Tile",
        ):
            return self._by_features(op, value, pieces)
        features, inputs = size_in(pieces, FEATURE), list[SSAValue | None]()
        for operand, own in zip(op.inputs, given, strict=True):
            if operand is not None and own is not None and known_dims(operand):
                if size_in(own, FEATURE) not in (1, features):
                    raise Declined("repeats some features")
                operand = self.of(operand, own)
            inputs.append(operand)
        if op.has_trait(Elementwise):
            return self._made_from(self.b.op(op.kind, *inputs, **op.attrs), inputs)
        if (first := inputs[0]) is None or not known_dims(first):
            raise Declined("is one number")
        return self._made_from(self.b.expand(first, [known_dims(first)[0], features]), inputs)

    def _product(self, op: Op, index: int, given: list[Pieces | None], pieces: Pieces) -> SSAValue:
        own, other = given[index] or (), given[1 - index] or ()
        inner = [piece for piece in other if piece.label == INNER]
        columns = size_in(own, FEATURE)
        if len(inner) != 1 or size_in(other, FEATURE) != 1 or columns == 1:
            raise Declined("is no product by a matrix for each expert")
        w = arranged(self.b, op.operands[index], own, EXPERT, INNER, FEATURE)
        if known_dims(w) != (self.stack, inner[0].size, size_in(pieces, FEATURE)):
            raise Declined("is no product by a matrix for each expert")
        renamed = tuple(p._replace(label=FEATURE) if p.label == INNER else p for p in other)
        x = self._full(op.operands[1 - index], _numbered(renamed))
        y = Builder(self.b.where, op.location).op("tensor.routed_matmul", x, w, self.flat)
        self._routed.add(y)
        return y

    def _by_features(self, op: Op, value: SSAValue, pieces: Pieces) -> SSAValue:
        """An op along the features keeps its axes: the rows take the place of the first other."""
        axes = spread(pieces, known_dims(value))
        in_order = [p.key for p in pieces if p.label == FEATURE]
        if not is_repeatable(op) or isinstance(op, MeshOp) or in_order != sorted(in_order):
            raise Declined("its features are read in another order")
        lead = joined(axes)[0]
        inputs: list[SSAValue | None] = []
        for operand, own in zip(op.inputs, behind(op, value, pieces, FEATURE), strict=True):
            if operand is not None and own and any(piece.label != FEATURE for piece in own):
                shape = self._shape(spread(own, known_dims(operand)), known_dims(operand), lead)
                rows = self._full(operand, _numbered(own))
                operand = self._made_from(self.b.reshape(rows, shape), [rows])
            inputs.append(operand)
        shapes = [self._shape(axes, known_dims(result), lead) for result in op.results]
        y = copy_op(self.b, op, inputs, shapes)[op.results.index(value)]
        return self._made_from(self.b.reshape(y, [self.count, size_in(pieces, FEATURE)]), inputs)

    def _shape(self, axes: list[Pieces], shape: Sequence[Dim], lead: Piece) -> tuple[Dim, ...]:
        kinds = [{piece.label == FEATURE for piece in axis} for axis in axes]
        if joined(axes)[0] != lead or lead.label == FEATURE or {True, False} in kinds:
            raise Declined("its features are not its last axes")
        if len(axes) != len(shape):
            raise Declined("its results differ in rank")
        sizes = (1 if kind == {False} else size for kind, size in zip(kinds, shape, strict=True))
        first = kinds.index({False})
        return tuple(self.count if axis == first else size for axis, size in enumerate(sizes))


def _numbered(pieces: Pieces) -> Pieces:
    """With the features in the order that they are stored in."""
    return tuple(
        piece._replace(key=(index,)) if piece.label == FEATURE else piece
        for index, piece in enumerate(pieces)
    )
