"""The worklist that carries divisions from op to op through their factor maps."""

from __future__ import annotations

from collections.abc import Hashable
from heapq import heappop, heappush
from typing import Generic, TypeVar

from xdsl.ir import SSAValue

from ...ir.op import Op
from .cuts import Cuts
from .division import Division

T = TypeVar("T", bound=Hashable)


class VisitQueue(Generic[T]):
    """Gives out each item once: the lowest priority first, and equal ones as they came."""

    def __init__(self) -> None:
        self.waiting: list[tuple[int, int, T]] = []
        self.seen: dict[T, tuple[int, int, T]] = {}

    def put(self, item: T, priority: int = 0) -> None:
        entry = (priority, len(self.seen), item)
        if self.seen.setdefault(item, entry) is entry:
            heappush(self.waiting, entry)

    def pop(self) -> T:
        return heappop(self.waiting)[2]

    def rewind(self) -> None:
        """Give out again all that was ever put in."""
        self.waiting = sorted(self.seen.values())


class Worklist(Generic[T]):
    """The divisions so far, and the places behind and ahead of them that are still to be visited.

    A subclass queues a visit when a value is `needed` or `held` in parts. On the visit it may
    `add` another division, which in turn needs its operands and holds its results in parts.
    """

    def __init__(self, divisions: dict[Op, Division]) -> None:
        self.divisions = divisions
        self.behind, self.ahead = VisitQueue[T](), VisitQueue[T]()

    def add(self, division: Division) -> None:
        op = division.op
        self.divisions[op] = division
        for value, cuts in zip(op.inputs, division.needs, strict=True):
            if value is not None and cuts:
                self.needed(value, cuts, op)
        for value, cuts in zip(op.results, division.gives, strict=True):
            if cuts:
                self.held(value, cuts)

    def run(self, *, backward: bool = True, forward: bool = True) -> None:
        """Visit until nothing is left in these directions. Backward visits go first."""
        while True:
            if backward and self.behind.waiting:
                self.visit_behind(self.behind.pop())
            elif forward and self.ahead.waiting:
                self.visit_ahead(self.ahead.pop())
            else:
                return

    def needed(self, value: SSAValue, cuts: Cuts, reader: Op) -> None:
        """`reader` needs `value` in these parts."""

    def held(self, value: SSAValue, cuts: Cuts) -> None:
        """`value` is held in these parts."""

    def visit_behind(self, item: T, /) -> None:
        """Try to divide an op so that it gives what is needed."""

    def visit_ahead(self, item: T, /) -> None:
        """Try to divide an op so that it uses what is held."""
