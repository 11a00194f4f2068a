"""One node on all ranks, as a rule sees it, and the table of rules."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from .values import Value


@dataclass
class Step:
    kind: str
    attributes: Sequence[Mapping[str, Any]]
    """Each rank's."""
    inputs: Sequence[Value | None]
    results: Sequence[Value]
    """Their types, with nothing known about them yet."""
    doubts: list[str] = field(default_factory=list[str])

    @property
    def ranks(self) -> int:
        return len(self.attributes)

    @property
    def operands(self) -> dict[int, Value]:
        return {index: value for index, value in enumerate(self.inputs) if value is not None}

    def __getitem__(self, index: int) -> Value:
        return self.operands[index]

    def get(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def attr(self, name: str, default: Any = None) -> Any:
        return self.attributes[0].get(name, default)

    def axis(self, default: int, name: str = "axis") -> int:
        """An axis of the first operand, counted from the front."""
        return self.attr(name, default) % self[0].ndim

    def ints(self, index: int, rank: int = 0) -> list[int] | None:
        """An operand's elements on one rank, if they are known."""
        value = self.get(index)
        return [*map(int, value.numbers[rank])] if value and value.numbers else None

    def doubt(self, message: str) -> None:
        self.doubts.append(message)


Rule: TypeAlias = Callable[[Step], Sequence[Value]]
RULES: dict[str, Rule] = {}
"""By the op's type, after its domain if it has one."""


def rule(kinds: str, domain: str = "") -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update({f"{domain}::" * bool(domain) + kind: function for kind in kinds.split()})
        return function

    return register
