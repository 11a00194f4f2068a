"""Guesses sizes for the symbols in a model's inputs."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Final

from ..base.dims import read_formula, substitute
from ..base.plan import Role, StatePair
from ..runtime.interface import Port

_SHORT: Final = (7, 5, 4, 9, 6, 8, 10, 11)
_LONG: Final = (37, 14, 19, 23, 11, 29, 17, 13)
_ROUND: Final = (8, 16, 32, 64, 128, 224)
"""For models that need all lengths equal, or a multiple of a patch or block size."""
_MAX_RELATIONS: Final = 12
SIZES: Final = frozenset({*_SHORT, *_LONG, *_ROUND})


def dim_names(port: Port) -> list[int | str]:
    """A port's dims, where unnamed dims on the same axis count as one symbol."""
    return [f"?{axis}" if d is None else d for axis, d in enumerate(port.shape or ())]


class Symbols:
    """Those that only ever lead a shape are batch sizes. A plan may say what the others are."""

    def __init__(
        self, ports: Sequence[Port], roles: Mapping[str, Role], states: Sequence[StatePair]
    ) -> None:
        shapes = [dim_names(port) for port in ports]
        self._mentions = Counter(d for shape in shapes for d in shape if isinstance(d, str))
        inner = {dim for shape in shapes for dim in shape[1:]}
        self.lengths = [name for name in self._mentions if name in inner]
        self.batches = [name for name in self._mentions if name not in inner]
        exact = (port for port in ports if not (port.dtype and port.dtype.is_float))
        of_tokens = {dim for port in exact for dim in dim_names(port)}
        own = [name for name in self.lengths if name not in of_tokens]
        likeliest = max(own, key=self._mentions.__getitem__, default=None)
        self.past = likeliest if len(self.lengths) > 1 else None
        """What may be the length of a cache: the commonest that only float inputs have."""
        by_name = {port.name: shape for port, shape in zip(ports, shapes, strict=True)}
        last = {role: by_name[name][-1] for name, role in roles.items() if by_name.get(name)}
        growing = ((by_name.get(s.input, []), s.grows) for s in states)
        pasts = (shape[axis] for shape, axis in growing if axis and axis < len(shape))
        if states:
            self.past = next((dim for dim in pasts if isinstance(dim, str)), None)
        self._new, self._total = last.get("tokens"), last.get("mask")
        self._is_merged = "cached" in roles.values()

    def filling(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """The sizes of the run that fills the past of `sizes`, from an empty one."""
        if self.past is None:
            return dict(sizes)
        stated = [dim for dim in (self._new, self._total) if isinstance(dim, str)]
        lengths = dict.fromkeys(stated or self.lengths, sizes[self.past])
        return {**sizes, **lengths, self.past: 0}

    def guesses(self, long: bool) -> Iterator[dict[str, int]]:
        """Distinct sizes above 1 come first, since equal ones would hide a mixed-up axis."""
        batch = dict(zip(self.batches, itertools.count(3 if long else 2)))
        free = dict(zip(self.lengths, itertools.cycle(_LONG if long else _SHORT)))
        if self._is_merged and self.past:  # One branch reads a prompt, and the other one token.
            free |= {self._new: 1} if long and isinstance(self._new, str) else {self.past: 0}
        related = list(self._relations(free))
        guesses = [
            sizes | lengths for sizes in (batch, dict.fromkeys(batch, 1)) for lengths in related
        ]
        guesses += [batch | dict.fromkeys(free, n) for n in (_ROUND[1:] if long else _ROUND)]
        if not long:
            guesses += [dict.fromkeys(self._mentions, n) for n in (2, 3, 4, *_ROUND)]
            for name in self.lengths:  # A decoder that takes one token at a time.
                guesses += [batch | lengths for lengths in self._relations(free | {name: 1})]
            guesses.append(dict.fromkeys(self._mentions, 1))
        return (dict(items) for items in dict.fromkeys(tuple(s.items()) for s in guesses))

    def _relations(self, free: dict[str, int]) -> Iterator[dict[str, int]]:
        """Sizes as the names' formulas say; with one as the sum of two; free; with two equal."""
        stated = {name: _evaluate(name, free) or size for name, size in free.items()}
        # A mask that is too long often goes unnoticed, so sums come before free sizes. The total
        # is the symbol that the fewest inputs have, and comes after the new tokens' length.
        totals = sorted(self.lengths, key=lambda n: (self._mentions[n], -self.lengths.index(n)))
        sums = (
            free | {total: free[a] + free[b]}
            for total in totals
            for a, b in itertools.combinations(self.lengths, 2)
            if total not in (a, b)
        )
        if self.past in stated and self._new:
            new = self._new if isinstance(self._new, int) else stated.get(self._new, 1)
            total = self._total if self._total != self._new else None
            yield stated | ({total: stated[self.past] + new} if isinstance(total, str) else {})
        if stated != free:
            yield stated
        yield from itertools.islice(sums, _MAX_RELATIONS)
        yield free
        equal = (free | {b: free[a]} for a, b in itertools.combinations(self.lengths, 2))
        yield from itertools.islice(equal, _MAX_RELATIONS)


def _evaluate(formula: str, sizes: Mapping[str, int]) -> int | None:
    """The value of a name such as `past + length` or `2*s0`, if it is a positive size."""
    try:
        size = substitute(read_formula(formula, sizes.keys() - {formula}) or 0, sizes)
    except ZeroDivisionError:
        return None
    return size if isinstance(size, int) and size > 0 else None
