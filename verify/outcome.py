"""What a verification finds."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ..base.errors import MeshwrightError
from ..base.wording import counted
from ..runtime.plan import Plan
from ..runtime.steps import Values


@dataclass(frozen=True)
class Verification:
    """A check that passed."""

    errors: Mapping[str, float]
    """Each output's relative error, on the rank and the feeds where it is largest."""
    tolerance: float
    """The bound on `errors`. Where values were `compared`, rounding may be shown to exceed it."""
    ranks: int
    feeds: tuple[str, ...]
    """What the check ran on, in words."""
    notes: tuple[str, ...] = ()
    compared: int | None = None
    """How many values were judged where they are computed, over all ranks and feeds."""
    lossy: bool = False

    @property
    def error(self) -> float:
        """The largest of `errors`."""
        return max(self.errors.values())

    @property
    def loss(self) -> float | None:
        """What the lossy passes cost, if there are any."""
        return self.error if self.lossy else None

    @property
    def findings(self) -> str:
        name = max(self.errors, key=self.errors.__getitem__)
        error = f"{'loss' if self.lossy else 'largest error'} {self.error:.1e} ({name})"
        if self.compared is None:
            return f"{error}, tolerance {self.tolerance:g}"
        piled = ", which piles up in this model" if self.error > self.tolerance else ""
        return f"{error}; {counted(self.compared, 'value')} within rounding{piled}"

    def __str__(self) -> str:
        checked = f"{counted(len(self.errors), 'output')} on {counted(self.ranks, 'rank')}"
        feeds = (f"on {feeds}" for feeds in self.feeds)
        return "\n  ".join([f"verified {checked}: {self.findings}", *feeds, *self.notes])


class Failure(NamedTuple):
    """A comparison that failed, which can be made again on other files."""

    feeds: Values
    tolerance: float | None
    passes: Callable[[Plan], bool]


class VerificationError(MeshwrightError):
    """The written files do not compute what the source does."""

    failure: Failure | None = None
    """The comparison that failed, if it came to one."""
