"""Works out from a weight's views which part of a whole tensor each rank holds."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

from ..base.dims import Dim, on_rank
from ..base.part_records import PartRecord, encode
from ..base.parts import Lengths, Parts, concatenate, joined, rescale, select
from ..base.reshaping import Axes, Sizes, reshape
from ..base.weights import Weight, static
from ..base.weights.views import Concat, Reshape, Take, Transpose
from ..ir.per_rank import depends_on_rank


class _Held(NamedTuple):
    axes: Axes
    loose: tuple[Parts, ...] = ()
    """Parts that belong to no axis of the weight."""
    is_piece: bool = False
    """Whether it is only a piece of each rank's part."""


class WeightParts:
    def __init__(self, positions: Sequence[Mapping[str, int]]) -> None:
        self._positions = positions
        self._held: dict[int, tuple[Weight, _Held]] = {}
        self._lengths: dict[Dim, Lengths] = {}
        self._sources: dict[object, int] = {}

    def records(self, weight: Weight) -> list[str]:
        """Each rank's record."""
        held = self._follow(weight)
        entries = [*enumerate(held.axes), *((None, parts) for parts in held.loose)]
        origin, sources = (next(weight.leaves()), weight.dtype), self._sources
        found = [
            (sources.setdefault((origin, parts.size), len(sources)), axis, parts)
            for axis, parts in entries
            if parts
        ]
        return [
            encode([PartRecord(n, axis, p.size, p.held[rank]) for n, axis, p in found]).decode()
            for rank in range(len(self._positions))
        ]

    def _each(self, dim: Dim) -> Lengths:
        if dim not in self._lengths:
            self._lengths[dim] = static(tuple(on_rank(dim, at) for at in self._positions))
        return self._lengths[dim]

    def _sizes(self, weight: Weight) -> Sizes:
        return tuple(map(self._each, weight.shape))

    def _follow(self, weight: Weight) -> _Held:
        """All experts are views of one stack, which is followed once."""
        if id(weight) not in self._held:
            whole = _Held((None,) * len(weight.shape))
            held = self._view(weight) if depends_on_rank(weight) else whole
            self._held[id(weight)] = weight, held
        return self._held[id(weight)][1]

    def _view(self, weight: Weight) -> _Held:
        if isinstance(weight, Take):
            return self._take(weight)
        if isinstance(weight, Concat):
            return self._concat(weight)
        sources = [*_weights_in(weight.arguments)]
        source = next(filter(depends_on_rank, sources), None)
        if source is None:
            return _Held((None,) * len(weight.shape))
        held, old, new = self._follow(source), self._sizes(source), self._sizes(weight)
        if isinstance(weight, Transpose):
            return held._replace(axes=tuple(held.axes[axis] for axis in weight.perm))
        if isinstance(weight, Reshape):
            axes, loose = reshape(held.axes, old, new)
            return held._replace(axes=axes, loose=held.loose + loose)
        # Any other view keeps its axes, though it may pack them or have one element for a block.
        kept = [*map(_resized, held.axes, new)] if len(old) == len(new) else [None] * len(new)
        lost = [p for i, p in enumerate(held.axes) if p and (len(old) != len(new) or not kept[i])]
        return held._replace(axes=tuple(kept), loose=(*held.loose, *lost))

    def _take(self, weight: Take) -> _Held:
        held, axis = self._follow(weight.source), weight.axis
        before = held.axes[axis]
        if before is None and not depends_on_rank(weight.ranges):
            return held
        spans = [zip(self._each(a), self._each(b), strict=True) for a, b in weight.ranges]
        picks = tuple(map(joined, zip(*spans, strict=True))) or ((),) * len(self._positions)
        parts = select(before or Parts.whole(self._each(weight.source.shape[axis])), picks)
        axes = (*held.axes[:axis], parts if any(parts.classes) else None, *held.axes[axis + 1 :])
        return _Held(axes, held.loose, held.is_piece or before is not None)

    def _concat(self, weight: Concat) -> _Held:
        every, axis = [*map(self._follow, weight.sources)], weight.axis
        axes = [_first(held.axes[i] for held in every) for i in range(len(weight.shape))]
        if axes[axis]:
            pieces = [
                (parts.compact if held.is_piece else parts)
                if (parts := held.axes[axis])
                else Parts.whole(self._each(source.shape[axis]))
                for held, source in zip(every, weight.sources, strict=True)
            ]
            axes[axis] = concatenate(pieces)
        return _Held(tuple(axes), next((held.loose for held in every if held.loose), ()))


def _first(parts: Iterable[Parts | None]) -> Parts | None:
    return next(filter(None, parts), None)


def _weights_in(arguments: tuple[Any, ...]) -> Iterable[Weight]:
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from _weights_in(cast("tuple[Any, ...]", argument))
        elif isinstance(argument, Weight):
            yield argument


def _resized(parts: Parts | None, lengths: Lengths) -> Parts | None:
    if parts is None or parts.lengths == lengths:
        return parts
    scaled = rescale(parts, max(lengths), max(*parts.lengths, 1))
    return scaled if scaled and scaled.lengths == lengths else None
