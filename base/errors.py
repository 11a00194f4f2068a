"""Places, errors and remarks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Final, Literal

BAD_DATA: Final = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    TypeError,
    ValueError,
)
"""What Python raises on data of an unexpected form. Catch it only where outside data is read."""


@dataclass(frozen=True)
class Place:
    """Where something is: a position in a text file, a node of a model, or both.

    What is not known is None.
    """

    file: str | None = None
    line: int | None = None
    column: int | None = None
    node: str | None = None


@dataclass(frozen=True)
class Diagnostic:
    """A message for the user. Its severity is `error`, `warning` or `remark`."""

    severity: Literal["error", "warning", "remark"]
    message: str
    place: Place = Place()

    def __str__(self) -> str:
        place = self.place
        where = ":".join(str(p) for p in (place.file, place.line, place.column) if p is not None)
        node = f"{place.node}: " if place.node and place.line is None else ""
        node = "" if self.message.startswith(node) else node
        return f"{where + ': ' if where else ''}{self.severity}: {node}{self.message}"


class MeshwrightError(Exception):
    """Bad input or an impossible request. Commands print it without a traceback.

    It has a `message` and a `place`.
    """

    def __init__(self, message: str, place: Place | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.place = place or Place()

    @property
    def diagnostic(self) -> Diagnostic:
        return Diagnostic("error", self.message, self.place)

    def __str__(self) -> str:
        return str(self.diagnostic)


class UsageError(MeshwrightError):
    """A request that is wrong whatever the model: an unknown pass, option or flag."""
