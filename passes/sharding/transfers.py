"""What a change of sharding becomes on one rank, where parts may be unequal or padded."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from xdsl.ir import SSAValue

from ...base.dims import Dim, estimate, per_rank, product
from ...base.dtypes import Array, DType
from ...dialects.collective.ops import AllGatherOp, AllToAllOp, ReduceScatterOp, SliceOp
from ...ir.builder import Builder
from ...ir.query import known_shape
from ...ir.sharding import Cut, Ranges, runs
from ...ir.types import dtype_of, tensor
from ..analysis.cuts import Cuts, align, handed_over, is_even
from .slots import Slots, slot_length


def rank_ranges(mesh_axis: str, parts: Sequence[Ranges]) -> tuple[tuple[Dim, Dim], ...]:
    """One list of ranges for all ranks. A rank with fewer ranges gets empty ones."""
    count = max(map(len, parts))
    padded = [[*ranges, *[(0, 0)] * (count - len(ranges))] for ranges in parts]
    return tuple(
        (per_rank(mesh_axis, [a for a, _ in column]), per_rank(mesh_axis, [b for _, b in column]))
        for column in zip(*padded, strict=True)
    )


class Transfers:
    """NCCL needs one shape on all ranks, so parts travel in slots as long as the longest."""

    def __init__(self, builder: Builder, mesh_axis: str) -> None:
        self.builder, self.mesh_axis = builder, mesh_axis
        self._slots = Slots(builder, mesh_axis)

    def positions(self, cut: Cut) -> SSAValue:
        """The positions in the whole dim that this rank holds, as an i64 vector."""
        return self.take(self.builder.range(0, cut.size), 0, None, cut)

    def take(self, x: SSAValue, axis: int, held: Cut | None, need: Cut) -> SSAValue:
        """Keep a part of what this rank already holds."""
        b, over = self.builder, self.mesh_axis
        if need.parts is None:
            return self._look_up(x, axis, need.outer, need.inner, self._slots.own(need))
        common = (np.ones_like(need.mask), need.mask, need.outer, need.inner)
        if held is not None:
            common = align(held, need)
            assert common is not None
        have, want, outer, unit = common
        ranges = rank_ranges(over, [runs(w[h]) for h, w in zip(have, want, strict=True)])

        def keep(value: SSAValue, at: int) -> SSAValue:
            if held is None and is_even(need):
                return b.op(SliceOp.name, value, over=over, axis=at)
            return self._select(value, at, ranges, unit)

        return self._on_factor(x, axis, outer, 1, keep)

    def gather(self, x: SSAValue, axis: int, held: Cut) -> SSAValue:
        def collect(slot: SSAValue, at: int) -> SSAValue:
            return self.builder.op(AllGatherOp.name, slot, over=self.mesh_axis, axis=at)

        return self._joined(x, axis, held, collect)

    def term(self, x: SSAValue, held: Cuts, reduction: str, ranks: int) -> SSAValue:
        """A whole tensor that is neutral to the reduction wherever another rank has the element."""
        b = self.builder
        position = b.dims(per_rank(self.mesh_axis, range(ranks)))

        def only_on(rank: int, value: SSAValue) -> SSAValue:
            neutral = b.like(_neutral(reduction, dtype_of(value)), value)
            return b.op("Where", b.op("Equal", position, b.dims(rank)), value, neutral)

        def own_slot(slot: SSAValue, at: int) -> SSAValue:
            return b.concat([only_on(rank, slot) for rank in range(ranks)], at)

        return self._joined(x, *held[0], own_slot) if held else only_on(0, x)

    def _joined(
        self, x: SSAValue, axis: int, held: Cut, join: Callable[[SSAValue, int], SSAValue]
    ) -> SSAValue:
        """The whole dim, given how to make all ranks' slots from this rank's."""

        def whole(value: SSAValue, at: int) -> SSAValue:
            slot = self._padded(value, at, slot_length(held) * held.inner)
            return self._from_slots(join(slot, at), at, held)

        return self._on_factor(x, axis, held.outer, 1, whole)

    def scatter(self, x: SSAValue, axis: int, need: Cut, reduction: str | None) -> SSAValue:
        """This rank's part of the reduction of all ranks' `x`."""

        def reduce(value: SSAValue, at: int) -> SSAValue:
            how = {"over": self.mesh_axis, "axis": at, "reduce": reduction}
            value = self.builder.op(ReduceScatterOp.name, self._to_slots(value, at, need), **how)
            return self._trimmed(value, at, need)

        return self._on_factor(x, axis, need.outer, 1, reduce)

    def exchange(self, x: SSAValue, held: tuple[int, Cut], need: tuple[int, Cut]) -> SSAValue:
        (joined, old), (divided, new) = held, need
        if joined == divided:
            return self._hand_over(x, joined, old, new)

        def send(value: SSAValue, source: int, target: int) -> SSAValue:
            value = self._padded(value, source, slot_length(old) * old.inner)
            value = self._all_to_all(self._to_slots(value, target, new), target, source)
            return self._from_slots(self._trimmed(value, target, new), source, old)

        def along_old(value: SSAValue, source: int) -> SSAValue:
            axis = divided + (source - joined) * (divided > joined)

            def along_new(value: SSAValue, target: int) -> SSAValue:
                return send(value, source + (target - axis) * (source > axis), target)

            return self._on_factor(value, axis, new.outer, 1, along_new)

        return self._on_factor(x, joined, old.outer, 1, along_old)

    def _hand_over(self, x: SSAValue, axis: int, old: Cut, new: Cut) -> SSAValue:
        """Change the parts of one dim. Each rank sends each other just what that needs of it."""
        over, common = self.mesh_axis, align(old, new)
        assert common is not None
        have, want, outer, unit = common
        sent = handed_over(have, want)
        length = int(sent.sum(axis=2).max())

        def send(value: SSAValue, at: int) -> SSAValue:
            slots: list[SSAValue] = []
            for column in sent.swapaxes(0, 1):
                ranges = rank_ranges(over, [runs(s[h]) for s, h in zip(column, have, strict=True)])
                slots.append(self._padded(self._select(value, at, ranges, unit), at, length * unit))
            value = self._all_to_all(self.builder.concat(slots, at), at, at)
            arrived = [_first_copies(column, length) for column in sent.swapaxes(0, 1)]
            return self._select(value, at, rank_ranges(over, arrived), unit)

        return self._on_factor(x, axis, outer, 1, send)

    def _all_to_all(self, x: SSAValue, divided: int, joined: int) -> SSAValue:
        how = {"over": self.mesh_axis, "split_axis": divided, "concat_axis": joined}
        return self.builder.op(AllToAllOp.name, x, **how)

    def _to_slots(self, x: SSAValue, axis: int, cut: Cut) -> SSAValue:
        """A whole dim rearranged so that each rank's part has a slot, in the ranks' order."""
        if cut.parts is None:
            return self._look_up(x, axis, 1, cut.inner, self._slots.contents(cut))
        if is_even(cut):
            return x
        parts = (self._select(x, axis, ranges, cut.inner) for ranges in cut.parts)
        length = slot_length(cut) * cut.inner
        return self.builder.concat([self._padded(part, axis, length) for part in parts], axis)

    def _from_slots(self, x: SSAValue, axis: int, cut: Cut) -> SSAValue:
        """The inverse of `_to_slots`."""
        if is_even(cut):
            return self._select(x, axis, [(0, cut.extent)], cut.inner)
        if cut.parts is None:
            return self._look_up(x, axis, 1, cut.inner, self._slots.places(cut))
        return self._select(x, axis, _first_copies(cut.mask, estimate(slot_length(cut))), cut.inner)

    def _padded(self, x: SSAValue, axis: int, length: Dim) -> SSAValue:
        shape = list(known_shape(x))
        if (size := shape[axis]) == length:
            return x
        assert size is not None
        pads: list[Dim] = [0] * (2 * len(shape))
        pads[len(shape) + axis], shape[axis] = length - size, length
        return self.builder.create("Pad", [x, pads], results=[tensor(dtype_of(x), shape)]).results[
            0
        ]

    def _trimmed(self, slot: SSAValue, axis: int, cut: Cut) -> SSAValue:
        return self._select(slot, axis, [(0, cut.local_extent(self.mesh_axis))], cut.inner)

    def _look_up(
        self, x: SSAValue, axis: int, outer: Dim, inner: Dim, indices: SSAValue
    ) -> SSAValue:
        def look_up(value: SSAValue, at: int) -> SSAValue:
            return self.builder.op("Gather", value, indices, axis=at)

        return self._on_factor(x, axis, outer, inner, look_up)

    def _on_factor(
        self,
        x: SSAValue,
        axis: int,
        outer: Dim,
        inner: Dim,
        action: Callable[[SSAValue, int], SSAValue],
    ) -> SSAValue:
        """Apply `action` along the middle factor of an axis of `outer * extent * inner`."""
        if outer == inner == 1:
            return action(x, axis)
        shape = known_shape(x)
        size = shape[axis]
        assert size is not None
        leading, trailing = [outer] * (outer != 1), [inner] * (inner != 1)
        factors = [*leading, size // (outer * inner), *trailing]
        exposed = self.builder.reshape(x, [*shape[:axis], *factors, *shape[axis + 1 :]])
        y = action(exposed, axis + len(leading))
        shape, stop = known_shape(y), axis + len(factors)
        return self.builder.reshape(y, [*shape[:axis], product(shape[axis:stop]), *shape[stop:]])

    def _select(
        self, x: SSAValue, axis: int, ranges: Sequence[tuple[Dim, Dim]], unit: Dim
    ) -> SSAValue:
        pieces = [self.builder.slice(x, axis, a * unit, b * unit) for a, b in ranges or [(0, 0)]]
        return self.builder.concat(pieces, axis)


def _neutral(reduction: str, dtype: DType) -> float:
    if reduction in ("sum", "prod"):
        return int(reduction == "prod")
    if dtype.is_float:
        return -np.inf if reduction == "max" else np.inf
    return np.iinfo(dtype.numpy).min if reduction == "max" else np.iinfo(dtype.numpy).max


def _first_copies(mask: Array, length: int) -> Ranges:
    """Where each position first appears once the rows of `mask` fill slots of `length`."""
    slots = np.cumsum(mask, axis=1) - 1 + length * np.arange(len(mask))[:, None]
    order = slots[mask.argmax(axis=0), np.arange(mask.shape[1])][mask.any(axis=0)]
    pieces = np.split(order, np.flatnonzero(np.diff(order) != 1) + 1)
    return tuple((int(piece[0]), int(piece[-1]) + 1) for piece in pieces if piece.size)
