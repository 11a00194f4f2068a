"""What the check knows about one value of a graph, on all the ranks of a stage at once."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from enum import Enum, auto
from functools import lru_cache
from itertools import combinations
from typing import Final, NamedTuple, TypeAlias

from ...base.dtypes import DType
from ...base.parts import Classes, Parts, Ranges, classes_of, is_whole
from ...base.reshaping import Axes, Sizes, is_unit
from .findings import Fault

UNKNOWN: Final = 100_003
"""Stands for a size that only the data decides. It is a prime, so products still tell."""
FAR: Final = 1 << 62
"""The end of a range that has none."""
REPEATED: Final = Parts(0, ())
"""In place of an axis's parts: the value repeats along it, so it fits any rank's part."""

Numbers: TypeAlias = tuple[int | float, ...]


class Zeros(Enum):
    """Where a value is known to be 0."""

    NOWHERE = auto()
    FIRST_ROW = auto()
    OTHERS_ROWS = auto()
    """In the rows that another rank answers for."""
    EVERYWHERE = auto()


class Value(NamedTuple):
    """With the defaults, it is the same on every rank."""

    dtype: DType
    sizes: Sizes | None
    axes: Axes = ()
    own: tuple[Parts, ...] = ()
    """How else the ranks' values differ: by a head or an expert each, or a scale of their own."""
    partial: Classes | None = None
    """Which term of a sum each rank holds."""
    of_weights: bool = False
    """Whether that sum runs over parts of a weight, which leaves no other reading of it."""
    looked_up: bool = False
    """Whether it comes from a divided table or stack, and means nothing in others' rows."""
    zeros: Zeros = Zeros.NOWHERE
    stored: bool = False
    """Whether it depends on no input."""
    numbers: tuple[Numbers, ...] | None = None
    """Each rank's elements, for sizes and small constants."""
    within: tuple[tuple[int, int], ...] | None = None
    """For a test of integers, the range in which it holds on each rank."""
    pieces: tuple[Value, ...] = ()
    """After an all-to-all, what came from each rank."""

    @staticmethod
    def whole(dtype: DType, sizes: Sizes | None) -> Value:
        return Value(dtype, sizes, (None,) * len(sizes or ()))

    @property
    def ndim(self) -> int:
        return len(self.axes)

    @property
    def known_sizes(self) -> Sizes:
        assert self.sizes is not None
        return self.sizes

    def shape(self, rank: int) -> tuple[int, ...]:
        return tuple(lengths[rank] for lengths in self.known_sizes)

    def parts(self, axis: int) -> Parts | None:
        parts = self.axes[axis]
        return None if parts is REPEATED else parts

    @property
    def placed(self) -> list[Parts]:
        """The parts of those axes that are not whole."""
        return [parts for parts in self.axes if parts and parts is not REPEATED]

    @property
    def route(self) -> Parts | None:
        return next((parts for parts in self.own if parts.kind == "route"), None)

    @property
    def is_whole(self) -> bool:
        return not (self.own or self.partial or self.looked_up or self.placed)


def is_unknown(size: int) -> bool:
    return size > 0 and size % UNKNOWN == 0


def own_values(classes: Iterable[int]) -> Parts:
    numbers = tuple(classes)
    return Parts(max(numbers) + 1, tuple(((n, n + 1),) for n in numbers), "own")


def product(*divisions: Classes | None) -> Classes | None:
    """The classes of ranks that are alike in all of `divisions`; None if that is all ranks."""
    classes = classes_of(zip(*filter(None, divisions), strict=True))
    return classes if any(classes) else None


@lru_cache(maxsize=1 << 12)
def implies(fine: Classes, coarse: Classes) -> bool:
    """Whether ranks that are alike in `fine` are alike in `coarse`."""
    return len(set(zip(fine, coarse, strict=True))) == len(set(fine))


def related(a: Parts, b: Parts) -> bool:
    """Whether both divide over the same ranks, and not over two axes of a mesh."""
    x, y = a.classes, b.classes
    return any(x) and any(y) and (implies(x, y) or implies(y, x))


def describe(ranges: Ranges) -> str:
    spans = ["padding" if a < 0 else f"{a}:{b if b < FAR else ''}" for a, b in ranges]
    return f"[{', '.join(spans[:4])}{', ...' * (len(spans) > 4)}]"


@lru_cache(maxsize=1 << 12)
def _crossing(a: Parts, b: Parts) -> int | None:
    """A rank that comes before another in one division, and after it in the other."""
    if "own" in (a.kind, b.kind) or not related(a, b):
        return None
    ranks = [
        (rank, a.order[rank], b.order[rank])
        for rank, (x, y) in enumerate(zip(a.held, b.held, strict=True))
        if x and y and x[0][0] >= 0 and y[0][0] >= 0
    ]
    for (_, x, y), (rank, u, v) in combinations(ranks, 2):
        if x != u and y != v and (x < u) != (y < v):
            return rank
    return None


def check_order(a: Parts, b: Parts, *, certain: bool) -> None:
    if (rank := _crossing(a, b)) is not None:
        mine, theirs = (
            describe(p.held[rank]) + ("" if p.kind == "route" else f" of {p.size}") for p in (a, b)
        )
        message = f"its part {mine} meets the part {theirs}, which belongs with another rank's"
        is_plain = a.classes == b.classes and {*map(len, a.held + b.held)} == {1}
        raise Fault(message, rank, certain=certain and is_plain)


def check_orders(own: Sequence[Parts], other: Parts, *, certain: bool) -> None:
    """Several divisions that make up `other` together, as heads and their elements do, have no
    one order.
    """
    coarser = [p for p in own if p.classes != other.classes and implies(other.classes, p.classes)]
    are_factors = product(*(parts.classes for parts in coarser)) == other.classes
    for parts in own:
        if not (are_factors and parts in coarser):
            check_order(parts, other, certain=certain)


def settled(value: Value, *, certain: bool = False) -> Value:
    """The value in its plainest form. An axis of length 1 may come and go, so it has no parts."""
    axes, own = list(value.axes), list(value.own)
    for axis, parts in enumerate(axes):
        if parts is None:
            continue
        if is_unit(value.known_sizes[axis]):
            own += [parts] * (parts is not REPEATED)
            axes[axis] = None
        elif parts is not REPEATED and is_whole(parts):
            is_piece = parts.kind == "gathered" and parts.lengths[0] < parts.size
            axes[axis] = parts if is_piece else None
    kept: list[Parts] = []
    placed: Sequence[Parts] = [parts for parts in axes if parts and parts is not REPEATED]
    own = sorted((parts for parts in dict.fromkeys(own) if any(parts.classes)), key=_precedence)
    for index, other in enumerate((*own, *placed)):
        check_orders(own if index >= len(own) else own[index + 1 :], other, certain=certain)
    for parts in own:
        if not any(implies(other.classes, parts.classes) for other in (*placed, *kept)):
            kept.append(parts)
    return value._replace(axes=tuple(axes), own=tuple(kept))


def _precedence(parts: Parts) -> tuple[bool, int, bool]:
    return parts.kind != "route", -max(parts.classes), parts.kind == "own"
