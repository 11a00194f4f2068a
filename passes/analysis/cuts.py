"""Arithmetic on cuts: moving them between a dim and its factors, and comparing them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache, reduce
from itertools import accumulate, pairwise
from typing import TypeAlias

import numpy as np

from ...base import dims
from ...base.dims import Dim, Polynomial
from ...base.dtypes import Array
from ...base.shares import Shares, apportion
from ...ir.sharding import Cut, Order

Cuts: TypeAlias = tuple[tuple[int, Cut], ...]
"""The divided axes of a value, in order. Empty means whole."""

Sizes: TypeAlias = tuple[Dim | None, ...]


def _quotient(a: Dim, sizes: Sizes) -> Dim | None:
    total = dims.product(sizes)
    return None if total is None else dims.exact_div(a, total)


def widen(cut: Cut, outer: int, inner: int) -> Array:
    """The cut's mask with `outer` repeats and `inner` elements per position written out."""
    return np.tile(np.repeat(cut.mask, inner, axis=1), (1, outer))


@lru_cache(maxsize=1 << 12)
def factorise(cut: Cut, sizes: Sizes) -> tuple[Cut | None, ...] | None:
    """The cut of each factor of a product, if each rank's part is a box of them."""
    if dims.product(sizes) != cut.size:
        return None
    count = len(sizes)
    outers = [_quotient(cut.outer, sizes[:i]) for i in range(count)]
    inners = [_quotient(cut.inner, sizes[i + 1 :]) for i in range(count)]
    first = max(i for i, outer in enumerate(outers) if outer is not None)
    last = min(i for i, inner in enumerate(inners) if inner is not None)
    if cut.extent == 1:  # Each rank has all or nothing, which a factor of size 1 can say.
        first = min(first, last)
    outer, inner = outers[first], inners[last]
    assert outer is not None and inner is not None
    parts: list[Cut | None] = [None] * count
    if first == last:
        parts[first] = replace(cut, outer=outer, inner=inner)
        return tuple(parts)
    spanned = [size for size in sizes[first : last + 1] if isinstance(size, int)]
    if cut.parts is None or first > last or len(spanned) != last + 1 - first:
        return None
    if not (isinstance(outer, int) and isinstance(inner, int)):
        return None
    mask = widen(cut, outer, inner).reshape(cut.ranks, *spanned)
    axes = range(1, mask.ndim)
    shadows = [np.asarray(mask.any(axis=tuple(a for a in axes if a != axis))) for axis in axes]
    if not (np.prod([s.sum(axis=1) for s in shadows], axis=0) == mask.sum(axis=tuple(axes))).all():
        return None
    parts[first : last + 1] = map(Cut.from_mask, shadows)
    return tuple(parts)


@lru_cache(maxsize=1 << 12)
def multiply(parts: tuple[Cut | None, ...], sizes: Sizes) -> Cut | None:
    """The cut of a product from those of its factors, of which at least one is cut."""
    cut_at = [i for i, part in enumerate(parts) if part is not None]
    outer, inner = dims.product(sizes[: cut_at[0]]), dims.product(sizes[cut_at[-1] + 1 :])
    only = parts[cut_at[0]]
    if outer is None or inner is None or only is None:
        return None
    if len(cut_at) == 1:
        return replace(only, outer=outer * only.outer, inner=only.inner * inner)
    span = slice(cut_at[0], cut_at[-1] + 1)
    masks = _masks(parts[span], sizes[span], only.ranks)
    return None if masks is None else Cut.from_mask(_boxes(masks), outer, inner)


def _boxes(masks: Sequence[Array]) -> Array:
    return reduce(lambda a, b: (a[:, :, None] & b[:, None, :]).reshape(len(a), -1), masks)


def element_mask(cut: Cut) -> Array | None:
    """Which elements of the whole dim each rank holds, if that is static."""
    if cut.parts is None or not (isinstance(cut.outer, int) and isinstance(cut.inner, int)):
        return None
    return widen(cut, cut.outer, cut.inner)


def _masks(parts: Sequence[Cut | None], sizes: Sizes, ranks: int) -> list[Array] | None:
    masks: list[Array] = []
    for part, size in zip(parts, sizes, strict=True):
        if not isinstance(size, int):
            return None
        mask = np.ones((ranks, size), bool) if part is None else element_mask(part)
        if mask is None:
            return None
        masks.append(mask)
    return masks


@lru_cache(maxsize=1 << 12)
def segment(
    cut: Cut, sizes: Sizes, used: tuple[bool, ...], sparse: bool = False
) -> tuple[Cut | None, ...] | None:
    """The cut of each segment of a sum, if every rank holds some of each segment that is used."""
    if cut.in_turns:
        return _segment_turns(cut, sizes, used)
    mask, static = element_mask(cut), [size for size in sizes if isinstance(size, int)]
    if mask is None or len(static) != len(sizes) or sum(static) != mask.shape[1]:
        return None
    pieces = np.split(mask, np.cumsum(static)[:-1], axis=1)
    wanted = [is_used and piece.size for piece, is_used in zip(pieces, used, strict=True)]
    lacking = (w and not piece.any(axis=1).all() for piece, w in zip(pieces, wanted, strict=True))
    if not sparse and any(lacking):
        return None
    return tuple(Cut.from_mask(p) if w else None for p, w in zip(pieces, wanted, strict=True))


def _segment_turns(cut: Cut, sizes: Sizes, used: Sequence[bool]) -> tuple[Cut | None, ...] | None:
    """Each segment goes on where the one before has stopped."""
    known = [size for size in sizes if size is not None]
    if len(known) != len(sizes) or sum(known) != cut.extent or (cut.outer, cut.inner) != (1, 1):
        return None
    pieces = zip(known, accumulate(known, initial=cut.start), used, strict=False)
    return tuple(replace(cut, extent=n, start=at) if wanted else None for n, at, wanted in pieces)


def _join_turns(parts: tuple[Cut | None, ...], sizes: Sizes, used: Sequence[bool]) -> Cut | None:
    """Turns leave no position out, so the ranks hold the segments that are not used too."""
    index, part = next((index, part) for index, part in enumerate(parts) if part is not None)
    known = [size for size in sizes if size is not None]
    whole = replace(part, extent=sum(known), start=part.start - sum(known[:index]))
    return whole if _segment_turns(whole, sizes, used) == parts else None


@lru_cache(maxsize=1 << 12)
def join(
    parts: tuple[Cut | None, ...], sizes: Sizes, used: tuple[bool, ...], ranks: int
) -> Cut | None:
    """The cut of a sum from those of its segments. No rank holds a segment that is not used."""
    if any(part and part.in_turns for part in parts):
        return _join_turns(parts, sizes, used)
    masks = _masks(parts, sizes, ranks)
    if masks is None:
        return None
    return Cut.from_mask(np.hstack([m & u for m, u in zip(masks, used, strict=True)]))


def is_partition(parts: Sequence[Cut]) -> bool:
    """Whether exactly one rank holds each element of the product of these cuts."""
    if len(parts) == 1:
        return parts[0].is_partition
    if any(part.parts is None for part in parts):
        return False
    return bool((_boxes([part.mask for part in parts]).sum(axis=0) == 1).all())


def _static_factor(dim: Dim) -> tuple[int, Dim]:
    if isinstance(dim, int):
        return dim, 1
    count = math.gcd(*dim.terms.values()) if isinstance(dim, Polynomial) else 1
    return count, dim // count


def align(a: Cut, b: Cut) -> tuple[Array, Array, Dim, Dim] | None:
    """The masks of two cuts of one dim over a common extent, with its outer and inner factors."""
    if a.parts is None or b.parts is None or a.size != b.size:
        return None
    (outer_a, outer), (outer_b, other_outer) = map(_static_factor, (a.outer, b.outer))
    (inner_a, inner), (inner_b, other_inner) = map(_static_factor, (a.inner, b.inner))
    if outer != other_outer or inner != other_inner:
        return None
    repeats, step = math.gcd(outer_a, outer_b), math.gcd(inner_a, inner_b)
    first = widen(a, outer_a // repeats, inner_a // step)
    second = widen(b, outer_b // repeats, inner_b // step)
    return first, second, outer * repeats, inner * step


def handed_over(have: Array, want: Array) -> Array:
    """Which positions each rank gives each rank, as booleans of shape [from, to, extent].

    A rank takes what it can from itself, and the rest from the first that has it.
    """
    ranks = np.arange(len(have))
    givers = np.where(have, ranks[:, None], have.argmax(axis=0))
    return (givers == ranks[:, None, None]) & want


@lru_cache(maxsize=1 << 12)
def _unite(a: Cut, b: Cut) -> Cut | None:
    if a == b:
        return a
    common = align(a, b)
    return None if common is None else Cut.from_mask(common[0] | common[1], *common[2:])


def union(needs: Iterable[Cuts]) -> Cuts:
    """The least that each rank must hold to meet every need without communication."""
    remaining = iter(needs)
    total = next(remaining, ())
    for need in remaining:
        if need != total:
            other = dict(need)
            united = ((axis, _unite(cut, other[axis])) for axis, cut in total if axis in other)
            total = tuple((axis, cut) for axis, cut in united if cut is not None)
    return total


def contains(held: Cuts, need: Cuts) -> bool:
    return union([held, need]) == held


def differs_by_rank(cuts: Cuts) -> bool:
    return any(cut.parts is None or len(set(cut.parts)) > 1 for _, cut in cuts)


def can_gather(cuts: Cuts) -> bool:
    """Whether one axis is cut, and each of its positions is on some rank."""
    return len(cuts) == 1 and (cuts[0][1].parts is None or bool(cuts[0][1].mask.any(axis=0).all()))


def is_even(cut: Cut) -> bool:
    """Whether rank r holds the r-th of equal consecutive pieces of the extent."""
    if cut.parts is None:
        return cut.order is Order.CHUNKS
    return cut.extent == cut.ranks and cut.parts == tuple(((r, r + 1),) for r in range(cut.ranks))


def balanced(size: int, ranks: int, unit: int = 1, shares: Shares = ()) -> list[tuple[int, int]]:
    """Consecutive ranges of whole units: by `shares`, or else even, with the larger ones first.

    The last unit may be short.
    """
    if shares:
        counts = accumulate(apportion(-(-size // unit), shares), initial=0)
        return list(pairwise(min(count * unit, size) for count in counts))
    each, extra = divmod(-(-size // unit), ranks)
    edges = [min((r * each + min(r, extra)) * unit, size) for r in range(ranks + 1)]
    return list(pairwise(edges))


@lru_cache(maxsize=1 << 12)
def largest_part(cut: Cut) -> float:
    """The fraction of the dim on the rank that holds most of it."""
    return (
        1 / cut.ranks if cut.parts is None else int(cut.mask.sum(axis=1).max()) / cut.mask.shape[1]
    )
