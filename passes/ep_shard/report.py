"""What `ep-shard` did, for its summary and for the report."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate, pairwise

from ...base.wording import counted


@dataclass(frozen=True)
class ExpertsNote:
    name: str
    matmuls: list[str]
    counts: list[int]
    """How many experts each position along the mesh axis has."""
    form: str

    @property
    def description(self) -> str:
        shares = " or ".join(map(str, sorted(set(self.counts))))
        return f"of {sum(self.counts)} experts, {shares} on each rank, with {self.form}"

    @property
    def spans(self) -> str:
        """The numbers of the experts at each position."""
        edges = pairwise(accumulate(self.counts, initial=0))
        return ", ".join(f"{a}" if b == a + 1 else f"{a} to {b - 1}" for a, b in edges)


@dataclass(frozen=True)
class ExpertsReport:
    mesh_axis: str
    blocks: list[ExpertsNote]
    matmuls: list[str]
    """All the model's weight matmuls, in order, with its experts in their one form."""

    def summary(self) -> list[str]:
        alike: dict[str, list[str]] = {}
        for block in self.blocks:
            alike.setdefault(block.description, []).append(block.name)
        return [
            f"{counted(len(names), 'block')} {text}: {' ... '.join([names[0], *names[1:][-1:]])}"
            for text, names in alike.items()
        ]
