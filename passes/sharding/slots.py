"""Where the positions of a cut without static parts lie, as index vectors made at run time."""

from __future__ import annotations

from xdsl.ir import SSAValue

from ...base.dims import Dim, ceil_div, maximum, per_rank
from ...ir.builder import Builder
from ...ir.sharding import Cut, Order


def slot_length(cut: Cut) -> Dim:
    """The most positions of the extent that a rank holds."""
    if cut.parts is None:
        return ceil_div(cut.extent, cut.ranks)
    return int(cut.mask.sum(axis=1).max())


class Slots:
    """A collective joins the ranks' parts, each in a slot of `slot_length` places."""

    def __init__(self, builder: Builder, mesh_axis: str) -> None:
        self.builder, self.mesh_axis = builder, mesh_axis

    def own(self, cut: Cut) -> SSAValue:
        """The positions that this rank holds."""
        b, over, count = self.builder, self.mesh_axis, cut.local_extent(self.mesh_axis)
        rank = per_rank(over, range(cut.ranks))
        if cut.order is Order.CHUNKS:
            return self._within(b.range(rank * count, (rank + 1) * count), cut)
        return self._within(self._position(b.dims(rank), b.range(0, count), cut), cut)

    def contents(self, cut: Cut) -> SSAValue:
        """The position at each place of the joined slots."""
        b, length = self.builder, slot_length(cut)
        if cut.order is Order.CHUNKS:
            return self._within(b.range(0, cut.ranks * length), cut)
        ranks = b.op("Unsqueeze", b.range(0, cut.ranks), [1])
        table = self._position(ranks, b.range(0, length), cut)
        return self._within(b.reshape(table, [cut.ranks * length]), cut)

    def places(self, cut: Cut) -> SSAValue:
        """The place of each position in the joined slots, for a zigzag or turns."""
        b, length, positions = self.builder, slot_length(cut), self.builder.range(0, cut.extent)
        if cut.in_turns:
            rank = self._by("Mod", self._by("Add", positions, cut.start), cut.ranks)
            return b.op("Add", self._by("Mul", rank, length), self._by("Div", positions, cut.ranks))
        front, back = _pieces(cut)
        # Each earlier slot moves a front piece on by a back piece. Back pieces lie in reverse.
        rank = self._by("Div", positions, maximum(front, 1))
        early = b.op("Add", positions, self._by("Mul", rank, back))
        behind = self._by("Sub", positions, cut.ranks * front)
        turn = self._by("Div", behind, maximum(back, 1))
        late = b.op("Sub", behind, self._by("Mul", turn, length + back))
        late = self._by("Add", late, cut.ranks * length - back)
        return b.op("Where", self._by("Less", behind, 0), early, late)

    def _position(self, rank: SSAValue, place: SSAValue, cut: Cut) -> SSAValue:
        """What a zigzag or turns put at a place of a rank's slot. The two broadcast."""
        b = self.builder
        if cut.in_turns:
            ahead = self._by("Add", rank, cut.ranks - cut.start % cut.ranks)
            return b.op("Add", self._by("Mod", ahead, cut.ranks), self._by("Mul", place, cut.ranks))
        front, back = _pieces(cut)
        late = b.op("Sub", b.dims((cut.ranks - 1) * (front + back)), self._by("Mul", rank, back))
        is_early = self._by("Less", place, front)
        return b.op("Add", place, b.op("Where", is_early, self._by("Mul", rank, front), late))

    def _within(self, positions: SSAValue, cut: Cut) -> SSAValue:
        """Positions past the end repeat the last."""
        return self._by("Min", positions, cut.extent - 1)

    def _by(self, kind: str, x: SSAValue, size: Dim) -> SSAValue:
        return self.builder.op(kind, x, self.builder.dims(size))


def _pieces(cut: Cut) -> tuple[Dim, Dim]:
    """The lengths of a zigzag's two pieces. They may differ by one, to need no more padding."""
    length = slot_length(cut)
    return length - length // 2, length // 2
