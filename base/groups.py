"""Groups of positions within one mesh axis."""

from __future__ import annotations

import re
from dataclasses import dataclass

from .errors import MeshwrightError


@dataclass(frozen=True)
class Groups:
    """A division of `ranks` positions into groups of `size`, whose members are `stride` apart."""

    ranks: int
    size: int
    stride: int

    @staticmethod
    def parse(text: str, ranks: int) -> Groups:
        """From `all`, `none`, `consecutive:K` or `orthogonal:K`."""
        if text in ("all", "none"):
            return Groups(ranks, ranks if text == "all" else 1, 1)
        match = re.fullmatch(r"(consecutive|orthogonal):([1-9][0-9]{0,8})", text)
        if match is None:
            raise MeshwrightError(
                f'"{text}" is not a grouping; use all, none, consecutive:K or orthogonal:K'
            )
        size = int(match[2])
        if ranks % size:
            raise MeshwrightError(f"groups of {size} do not divide {ranks} ranks")
        return Groups(ranks, size, ranks // size if match[1] == "orthogonal" and size > 1 else 1)

    def __str__(self) -> str:
        if self.size in (self.ranks, 1):
            return "all" if self.size == self.ranks else "none"
        return f"{'consecutive' if self.stride == 1 else 'orthogonal'}:{self.size}"

    def index(self, position: int) -> int:
        """Where `position` comes in its group."""
        return position // self.stride % self.size

    def members(self, position: int) -> list[int]:
        first = position - self.index(position) * self.stride
        return [first + i * self.stride for i in range(self.size)]

    @property
    def complement(self) -> Groups:
        """The groups of positions that have the same index here."""
        kind = "orthogonal" if self.stride == 1 else "consecutive"
        return Groups.parse(f"{kind}:{self.ranks // self.size}", self.ranks)
