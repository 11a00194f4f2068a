"""How a value is spread over one mesh axis.

As text: `shard<tp, 2 = [0:1 | 1:2] of 2 x 64>`, `shard<cp, 0 = [2 chunks] of S>`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property, lru_cache
from typing import TypeAlias

import numpy as np

from ..base.dims import Dim, Shape, ceil_div, per_rank
from ..base.dtypes import Array
from .tokens import Tokens, format_key

Ranges: TypeAlias = tuple[tuple[int, int], ...]


class Order(StrEnum):
    """How ranks share an extent that may be symbolic."""

    CHUNKS = "chunks"
    """Each has `ceil(extent / ranks)` consecutive positions."""
    ZIGZAG = "zigzag"
    """Each has as many, in two pieces: rank r has piece r from the front, and from the back."""
    TURNS = "turns"
    """Position t is on rank `(start + t) % ranks`, and stays there as the extent grows."""


@dataclass(frozen=True)
class Cut:
    """A division of one dim, seen as `outer * extent * inner`, along its middle factor.

    With `parts`, rank r holds the half-open ranges `parts[r]` of the extent. Parts may be unequal,
    may overlap (shared KV heads) and may have several ranges (fused `[q|k|v]` weights).

    Without `parts` the extent may be symbolic, and `order` says who holds what. In chunks and in a
    zigzag, positions past the end repeat the last one. No rank is ever empty and all have one
    shape, but such a cut cannot be summed over. Turns have no padding, so a part may be empty.
    """

    ranks: int
    outer: Dim
    extent: Dim
    inner: Dim
    parts: tuple[Ranges, ...] | None = None
    order: Order = Order.CHUNKS
    start: Dim = 0
    """For turns, how many positions were dealt out before the first of these."""

    @cached_property
    def _hash(self) -> int:
        return hash((self.outer, self.extent, self.inner, self.parts, self.order, self.start))

    def __hash__(self) -> int:
        return self._hash

    @staticmethod
    def from_mask(mask: Array, outer: Dim = 1, inner: Dim = 1) -> Cut | None:
        """The cut in which rank r holds the positions set in `mask[r]`; None if all hold all.

        The extent is made as short as it can be, so that equal divisions compare equal.
        """
        if mask.all():
            return None
        edges = np.flatnonzero((mask[:, 1:] != mask[:, :-1]).any(axis=0)) + 1
        step = math.gcd(mask.shape[1], *edges.tolist())
        mask = mask[:, ::step]
        length = mask.shape[1]
        period = next(p for p in divisors(length) if (mask[:, p:] == mask[:, : length - p]).all())
        parts = tuple(runs(row) for row in mask[:, :period])
        return Cut(len(mask), outer * (length // period), period, inner * step, parts)

    @staticmethod
    def from_ranges(
        parts: Sequence[Sequence[tuple[int, int]]], extent: int, outer: Dim = 1, inner: Dim = 1
    ) -> Cut | None:
        step = math.gcd(extent, *(edge for ranges in parts for span in ranges for edge in span))
        coarse = tuple(tuple((a // step, b // step) for a, b in ranges) for ranges in parts)
        return Cut.from_mask(
            Cut(len(parts), 1, extent // step, 1, coarse).mask, outer, inner * step
        )

    @staticmethod
    def even(ranks: int, extent: Dim, outer: Dim = 1, inner: Dim = 1) -> Cut:
        """Equal consecutive parts, padded where `extent` may not divide."""
        if isinstance(extent, int) and extent % ranks == 0:
            parts = tuple(((r, r + 1),) for r in range(ranks))
            return Cut(ranks, outer, ranks, inner * (extent // ranks), parts)
        return Cut(ranks, outer, extent, inner)

    @staticmethod
    def zigzag(ranks: int, extent: Dim, outer: Dim = 1, inner: Dim = 1) -> Cut:
        """Equal parts in which late positions make up for early ones, padded as `even` is."""
        pieces = 2 * ranks
        if isinstance(extent, int) and extent % pieces == 0:
            parts = [[(r, r + 1), (pieces - 1 - r, pieces - r)] for r in range(ranks)]
            if cut := Cut.from_ranges(parts, pieces, outer, inner * (extent // pieces)):
                return cut
        return Cut(ranks, outer, extent, inner, order=Order.ZIGZAG)

    @property
    def in_turns(self) -> bool:
        return self.order is Order.TURNS

    def turns_before(self, position: Dim, rank: int) -> Dim:
        """How many of the positions before this one `rank` holds."""
        before, through = (
            ceil_div(n - rank, self.ranks) for n in (self.start, self.start + position)
        )
        return through - before

    @property
    def size(self) -> Dim:
        return self.outer * self.extent * self.inner

    @cached_property
    def mask(self) -> Array:
        """Which positions of the extent each rank holds, as booleans of shape [ranks, extent]."""
        assert self.parts is not None and isinstance(self.extent, int)
        mask = np.zeros((self.ranks, self.extent), bool)
        for row, ranges in zip(mask, self.parts, strict=True):
            for start, stop in ranges:
                row[start:stop] = True
        return mask

    @cached_property
    def is_partition(self) -> bool:
        """Whether exactly one rank holds each position."""
        return self.in_turns if self.parts is None else bool((self.mask.sum(axis=0) == 1).all())

    def local_extent(self, mesh_axis: str) -> Dim:
        if self.in_turns:
            return per_rank(
                mesh_axis, [self.turns_before(self.extent, r) for r in range(self.ranks)]
            )
        if self.parts is None:
            return ceil_div(self.extent, self.ranks)
        return per_rank(mesh_axis, [sum(b - a for a, b in ranges) for ranges in self.parts])

    def local_size(self, mesh_axis: str) -> Dim:
        return self.outer * self.local_extent(mesh_axis) * self.inner

    @lru_cache(maxsize=1 << 10)  # noqa: B019 (equal cuts share the answer)
    def element_ranges(self) -> tuple[Ranges, ...] | None:
        """Each rank's ranges along the whole dim, if they are static."""
        outer, inner = self.outer, self.inner
        if self.parts is None or not (isinstance(outer, int) and isinstance(inner, int)):
            return None
        rows = (runs(np.tile(row, outer)) for row in self.mask)
        return tuple(tuple((a * inner, b * inner) for a, b in ranges) for ranges in rows)


@dataclass(frozen=True)
class Sharding:
    """A value's state on one mesh axis: cut along some dims, partial, or (with neither) whole.

    A value with several cuts is held as their intersection. A partial value is the reduction
    (`sum`, `max`, `min` or `prod`) of what the ranks hold.
    """

    mesh_axis: str
    cuts: tuple[tuple[int, Cut], ...] = ()
    partial: str | None = None

    def local_shape(self, shape: Shape) -> Shape:
        sizes = {axis: cut.local_size(self.mesh_axis) for axis, cut in self.cuts}
        return tuple(sizes.get(axis, dim) for axis, dim in enumerate(shape))


def divisors(n: int) -> list[int]:
    """In ascending order."""
    small = [d for d in range(1, math.isqrt(n) + 1) if n % d == 0]
    return sorted({*small, *(n // d for d in small)})


def runs(row: Array) -> Ranges:
    """The ranges in which a boolean vector is set."""
    edges = np.flatnonzero(np.diff(row, prepend=False, append=False)).tolist()
    return tuple(zip(edges[::2], edges[1::2], strict=True))


def format_sharding(sharding: Sharding) -> str:
    words = [format_key(sharding.mesh_axis)]
    words += [f"{axis} = {_format_cut(cut)}" for axis, cut in sharding.cuts]
    words += [f"partial {sharding.partial}"] if sharding.partial else []
    return f"shard<{', '.join(words)}>"


def _format_cut(cut: Cut) -> str:
    parts = f"{cut.ranks} {cut.order}" + ("" if cut.start == 0 else f" from {cut.start}")
    if cut.parts is not None:
        parts = " | ".join(", ".join(f"{a}:{b}" for a, b in ranges) for ranges in cut.parts)
    outer = "" if cut.outer == 1 else f"{cut.outer} x "
    return f"{outer}[{parts}] of {cut.extent}" + ("" if cut.inner == 1 else f" x {cut.inner}")


def read_sharding(tokens: Tokens) -> Sharding:
    tokens.expect("shard")
    tokens.expect("<")
    mesh_axis, partial = tokens.key(), None
    cuts: dict[int, Cut | None] = {}
    while tokens.accept(","):
        if tokens.accept("partial"):
            if tokens.token.text not in ("sum", "max", "min", "prod"):
                tokens.fail("expected sum, max, min or prod")
            partial = tokens.key()
        else:
            axis = tokens.integer()
            tokens.expect("=")
            cuts[axis] = _read_cut(tokens)
    tokens.expect(">")
    return Sharding(mesh_axis, tuple((a, c) for a, c in sorted(cuts.items()) if c), partial)


def _read_cut(tokens: Tokens) -> Cut | None:
    token, outer = tokens.token, 1
    if token.text != "[":
        outer = tokens.dim()
        tokens.expect("x")
    tokens.expect("[")
    start = tokens.integer()
    order = next((order for order in Order if tokens.accept(order.value)), None)
    dealt = tokens.dim() if order is Order.TURNS and tokens.accept("from") else 0
    parts: list[list[tuple[int, int]]] = [[]]
    while order is None:
        tokens.expect(":")
        parts[-1].append((start, tokens.integer()))
        if tokens.accept("|"):
            parts.append([])
        elif not tokens.accept(","):
            break
        start = tokens.integer()
    tokens.expect("]")
    tokens.expect("of")
    extent = tokens.dim()
    inner = tokens.dim() if tokens.accept("x") else 1
    if order is not None and 1 < start <= 1 << 16:
        if order is Order.TURNS:
            return Cut(start, outer, extent, inner, None, order, dealt)
        return (Cut.even if order is Order.CHUNKS else Cut.zigzag)(start, extent, outer, inner)
    if order is not None or not isinstance(extent, int) or extent > 1 << 24:
        tokens.fail("expected several chunks, or ranges of a static extent", token)
    if not all(a < b <= extent for ranges in parts for a, b in ranges):
        tokens.fail(f"a range is empty or lies outside 0:{extent}", token)
    return Cut.from_ranges(parts, extent, outer, inner)
