"""What the check of a plan can find."""

from __future__ import annotations

from dataclasses import dataclass, field

from ...base.errors import Diagnostic, MeshwrightError, Place
from ...base.wording import counted


class Fault(Exception):
    """Something is wrong at the node in hand. The walk adds the node and the file.

    It is not `certain` where a program could mean what it does, though no layout of ours would.
    """

    def __init__(self, message: str, rank: int = 0, *, certain: bool = True) -> None:
        super().__init__(message)
        self.message, self.rank, self.certain = message, rank, certain
        """`rank` counts within the stage."""


class PlanFault(MeshwrightError):
    """A `Fault` with its place."""

    def __init__(self, message: str, place: Place, *, certain: bool = True) -> None:
        super().__init__(message, place)
        self.certain = certain


def undecided(message: str, place: Place) -> Diagnostic:
    return Diagnostic("warning", f"undecided: {message}", place)


@dataclass
class Outcome:
    """What became of a plan in which no fault was found. It has passed only without `doubts`."""

    ranks: int
    collectives: int = 0
    divided: int = 0
    """The number of weights of which ranks hold parts."""
    doubts: list[Diagnostic] = field(default_factory=list[Diagnostic])

    def add(self, other: Outcome) -> None:
        """Take in that of another stage or graph."""
        self.collectives += other.collectives
        self.divided += other.divided
        self.doubts += other.doubts

    def required(self) -> Outcome:
        """Refuse to take an undecided plan for a right one."""
        if self.doubts:
            open_points = counted(len(self.doubts), "point")
            raise MeshwrightError(
                f"undecided: no fault was found, but the check left {open_points} open"
            )
        return self

    def __str__(self) -> str:
        facts = counted(self.collectives, "collective"), counted(self.divided, "divided weight")
        return f"passed: {counted(self.ranks, 'rank')}, with {' and '.join(facts)}"
