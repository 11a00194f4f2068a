"""Ways to divide a dim, best balanced first.

The pass does not know where heads or quantization blocks lie. It tries these in turn, and the op
table rejects those that cut through one.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from itertools import accumulate, islice, product
from typing import Final

from ...base.shares import Shares
from ...ir.sharding import Cut, divisors
from ..analysis.cuts import balanced

_BLOCK_SIZES: Final = (16, 32, 64, 128, 256)
_MOST_CANDIDATES: Final = 96

_Split = tuple[tuple[int, int], ...]


def _splits(size: int, ranks: int, shares: Shares) -> Iterator[_Split]:
    for unit in (*divisors(size), *_BLOCK_SIZES):
        yield tuple(balanced(size, ranks, unit, shares))
    # Fewer groups (KV heads) than ranks: share out the ranks, then divide each group among its own.
    for groups in (n for n in divisors(size) if 1 < n < ranks):
        width, teams = size // groups, balanced(ranks, groups)
        for unit in divisors(width):
            yield tuple(
                (group * width + start, group * width + stop)
                for group, (first, last) in enumerate(teams)
                for start, stop in balanced(width, last - first, unit, shares[first:last])
            )


@cache
def _ranked(size: int, ranks: int, shares: Shares) -> list[_Split]:
    def heaviest(split: _Split) -> float:
        return max((b - a) / (shares[rank] if shares else 1) for rank, (a, b) in enumerate(split))

    splits = dict.fromkeys(_splits(size, ranks, shares))
    return sorted((split for split in splits if all(a < b for a, b in split)), key=heaviest)


def candidates(segments: tuple[int, ...], ranks: int, shares: Shares = ()) -> Iterator[Cut]:
    """Cuts of a dim made of these segments, each of which is divided over all the ranks."""
    ranked = (_ranked(size, ranks, shares) for size in segments)
    for splits in islice(product(*ranked), _MOST_CANDIDATES):
        yield _cut(segments, splits)


@cache
def _cut(segments: tuple[int, ...], splits: tuple[_Split, ...]) -> Cut:
    starts = list(accumulate(segments, initial=0))
    parts = [
        [(start + a, start + b) for start, (a, b) in zip(starts, spans, strict=False)]
        for spans in zip(*splits, strict=True)
    ]
    cut = Cut.from_ranges(parts, starts[-1])
    assert cut is not None
    return cut
