"""What gathers, slices and exchanges become on one rank, where parts may be unequal or padded."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from xdsl.ir import SSAValue

from ...base.dims import Dim, estimate, per_rank
from ...dialects.collective.ops import AllGatherOp, AllToAllOp, SliceOp
from ...ir.builder import Builder
from ...ir.query import known_shape
from ...ir.sharding import Cut, Ranges, runs
from ...ir.types import dtype_of, tensor
from ..analysis.cuts import align, is_even


def rank_ranges(mesh_axis: str, parts: Sequence[Ranges]) -> tuple[tuple[Dim, Dim], ...]:
    """One list of ranges for all ranks. A rank with fewer ranges gets empty ones."""
    count = max(map(len, parts))
    padded = [[*ranges, *[(0, 0)] * (count - len(ranges))] for ranges in parts]
    return tuple(
        (per_rank(mesh_axis, [a for a, _ in column]), per_rank(mesh_axis, [b for _, b in column]))
        for column in zip(*padded, strict=True)
    )


class Transfers:
    def __init__(self, builder: Builder, mesh_axis: str) -> None:
        self.builder, self.mesh_axis = builder, mesh_axis

    def positions(self, cut: Cut) -> SSAValue:
        """The positions in the whole dim that this rank holds, as an i64 vector."""
        return self.take(self.builder.range(0, cut.size), 0, None, cut)

    def _padded(self, x: SSAValue, axis: int, cut: Cut, start: Dim, count: Dim) -> SSAValue:
        """Some positions of the cut's extent. Those past its end repeat the last."""
        b, sizes = self.builder, (cut.outer, cut.extent, cut.inner)
        indices = b.op("Min", b.range(start, start + count), b.dims(cut.extent - 1))
        return self._on_factor(x, axis, sizes, lambda v, a: b.op("Gather", v, indices, axis=a))

    def _on_factor(
        self,
        x: SSAValue,
        axis: int,
        sizes: tuple[Dim, Dim, Dim],
        action: Callable[[SSAValue, int], SSAValue],
    ) -> SSAValue:
        """Apply `action` along the middle factor of an axis whose size is the product `sizes`."""
        shape, (outer, extent, inner) = known_shape(x), sizes
        before, after = shape[:axis], shape[axis + 1 :]
        if outer == inner == 1:
            return action(x, axis)
        leading, trailing = [outer] * (outer != 1), [inner] * (inner != 1)
        exposed = self.builder.reshape(x, [*before, *leading, extent, *trailing, *after])
        y = action(exposed, axis + len(leading))
        size = known_shape(y)[axis + len(leading)]
        assert size is not None
        return self.builder.reshape(y, [*before, outer * size * inner, *after])

    def _select(
        self, x: SSAValue, axis: int, ranges: Sequence[tuple[Dim, Dim]], unit: Dim
    ) -> SSAValue:
        pieces = [self.builder.slice(x, axis, a * unit, b * unit) for a, b in ranges]
        return self.builder.concat(pieces, axis)

    def take(self, x: SSAValue, axis: int, held: Cut | None, need: Cut) -> SSAValue:
        """Keep a part of what this rank already holds."""
        b, over = self.builder, self.mesh_axis
        if need.parts is None:
            count = need.local_extent(over)
            start = per_rank(over, [count * r for r in range(need.ranks)])
            return self._padded(x, axis, need, start, count)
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

        length = per_rank(over, have.sum(axis=1).tolist())
        return self._on_factor(x, axis, (outer, length * unit, 1), keep)

    def gather(self, x: SSAValue, axis: int, held: Cut) -> SSAValue:
        b, over, unit = self.builder, self.mesh_axis, held.inner
        length = held.local_extent(over)
        longest = length if held.parts is None else estimate(length)

        def collect(value: SSAValue, at: int) -> SSAValue:
            if longest != length:
                # NCCL needs one shape on all ranks.
                shape = list(known_shape(value))
                pads: list[Dim] = [0] * (2 * len(shape))
                pads[len(shape) + at], shape[at] = (longest - length) * unit, longest * unit
                kind = tensor(dtype_of(value), shape)
                value = b.create("Pad", [value, pads], results=[kind]).results[0]
            value = b.op(AllGatherOp.name, value, over=over, axis=at)
            ranges = [(0, held.extent)] if held.parts is None else _first_copies(held)
            return self._select(value, at, ranges, unit)

        return self._on_factor(x, axis, (held.outer, length * unit, 1), collect)

    def exchange(self, x: SSAValue, held: tuple[int, Cut], need: tuple[int, Cut]) -> SSAValue:
        b, over = self.builder, self.mesh_axis
        (joined, old), (divided, new) = held, need
        if new.parts is None:
            x = self._padded(x, divided, new, 0, new.local_extent(over) * new.ranks)
        x = b.op(AllToAllOp.name, x, over=over, split_axis=divided, concat_axis=joined)
        return b.slice(x, joined, 0, old.size)


def _first_copies(cut: Cut) -> list[tuple[int, int]]:
    """Where each position first appears once the parts are padded and joined, as ranges."""
    mask = cut.mask
    slots = np.cumsum(mask, axis=1) - 1 + mask.sum(axis=1).max() * np.arange(cut.ranks)[:, None]
    order = slots[mask.argmax(axis=0), np.arange(mask.shape[1])]
    pieces = np.split(order, np.flatnonzero(np.diff(order) != 1) + 1)
    return [(int(piece[0]), int(piece[-1]) + 1) for piece in pieces]
