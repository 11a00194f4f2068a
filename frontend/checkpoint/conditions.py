"""The sizes for which a trace is right, judged by the branches that the traced code took."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import partial
from typing import Any, Final, Self

from ...base.errors import MeshwrightError

BATCH: Final = "batch_size"
LENGTH: Final = "sequence_length"
PAST: Final = "past_sequence_length"
SOURCE: Final = "encoder_sequence_length"
ROWS: Final = "feature_rows"
SAMPLES: Final = "samples"

FEWEST_SAMPLES: Final = 4000
"""Raw sound of this length is still several frames after the usual convolutions."""

_SMALLEST: Final = 2
"""torch assumes that no size is 0 or 1. The general form that it then traces suits those too."""
_PROBES: Final = sorted(
    {*range(_SMALLEST, 20), *(2**power + step for power in range(4, 25) for step in (-1, 0, 1))}
)


@dataclass(frozen=True)
class Conditions:
    """torch's guards, which are tried on a spread of sizes."""

    symbols: Mapping[str, Any]
    """sympy's symbol for each size."""
    guards: Sequence[Any]
    fixed: Set[str]
    """The sizes that the code took to be a number, or a function of the others."""
    constants: Set[str]
    """Those of them that it took to be a number."""

    @classmethod
    def of(cls, symbols: Mapping[str, Any], facts: Any) -> Self:
        """`facts` is torch's `ShapeEnv`, once the code has run."""
        asserted = [each for listed in facts.deferred_runtime_asserts.values() for each in listed]
        guards = {each.expr for each in (*facts.guards, *asserted)}
        ours = sorted((g for g in guards if g.free_symbols <= {*symbols.values()}), key=str)
        fixed = {name for name, symbol in symbols.items() if facts.replace(symbol) != symbol}
        constants = {name for name in fixed if facts.replace(symbols[name]).is_number}
        return cls(symbols, ours, fixed, constants)

    def largest(self, name: str) -> int | None:
        """The bound up to which a size may vary while the others are small; None if it has none.

        It is below 2 if the code needs some particular size.
        """
        if name in self.fixed:
            return 0
        return _last_true(partial(self._hold, name))

    def check(self) -> None:
        """Refuse a trace that needs some particular size. An upper bound is allowed."""
        for name in self.symbols:
            if (largest := self.largest(name)) is not None and largest < _SMALLEST:
                conditions = ", ".join(self._failing(name, _SMALLEST)) or "one value of it"
                raise MeshwrightError(
                    f"the model's code branches on {name}, so a trace holds only for {conditions}"
                )

    def longest_sequence(self) -> int | None:
        """The bound on a decoder's past and new tokens together."""
        past = self.largest(PAST)
        return None if past is None else past + (_SMALLEST if LENGTH in self.symbols else 1)

    def remarks(self, *names: str) -> list[str]:
        bounds = {name: self.largest(name) for name in names if name in self.symbols}
        return [
            f"the model was traced for {name} up to {bound}"
            for name, bound in bounds.items()
            if bound is not None
        ]

    def _failing(self, name: str, size: int) -> Iterator[str]:
        """The guards that fail at this size, in our names."""
        for guard in self.guards:
            if not guard.xreplace(self._point(name, size)):
                text = str(guard)
                for ours, symbol in self.symbols.items():
                    text = text.replace(str(symbol), ours) if symbol in guard.free_symbols else text
                yield text

    def _hold(self, name: str, size: int) -> bool:
        return next(self._failing(name, size), None) is None

    def _point(self, name: str, size: int) -> dict[Any, int]:
        sizes = dict.fromkeys(self.symbols, _SMALLEST) | {name: size}
        return {
            symbol: max(sizes[each], FEWEST_SAMPLES if each == SAMPLES else 0)
            for each, symbol in self.symbols.items()
        }


def _last_true(holds: Callable[[int], bool]) -> int | None:
    good = _SMALLEST - 1
    for size in _PROBES:
        if not holds(size):
            return good + bisect.bisect(range(good + 1, size), False, key=lambda n: not holds(n))
        good = size
    return None
