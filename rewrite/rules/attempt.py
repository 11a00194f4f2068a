"""One attempt to match a rule at an op: why it fails, and the checks that must wait."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Final, TypeAlias, cast

from xdsl.ir import SSAValue

from ...base.errors import Place
from ...ir.names import name_of
from ...ir.op import Op
from ...ir.query import producer
from .evaluate import Bindings
from .syntax import Node

PENDING: Final = "#pending"


@dataclass(slots=True)
class Attempt:
    """When `explains` is set, it keeps the mismatch that came after the most progress."""

    root: Op
    explains: bool = False
    depth: int = 0
    """How far patterns are nested, and below how many bindings."""
    base: int = 0
    progress: int = -1
    reason: str = ""
    place: Place | None = None

    def miss(self, node: Node, bindings: Bindings, text: str, *details: Any) -> tuple[()]:
        if self.explains and self.base + len(bindings) > self.progress:
            self.progress, self.place = self.base + len(bindings), node.place
            self.reason = text.format(*map(describe, details))
        return ()

    def refuse(self, node: Node, reason: str) -> None:
        """Record a reason that arose once the ops had matched, and so outranks any mismatch."""
        if self.progress < 1 << 20:
            self.progress, self.place, self.reason = 1 << 20, node.place, reason


Matcher: TypeAlias = Callable[[Any, Bindings, Attempt], Iterable[Bindings]]
"""Gives each way in which a subject matches, as new bindings. Those it is given never change."""


@dataclass(frozen=True, slots=True)
class Pending:
    """A check that names variables which are not bound yet.

    `run` is told whether this is its last chance, and returns None to wait longer.
    """

    node: Node
    run: Callable[[Bindings, Attempt, bool], Iterable[Bindings] | None]

    def start(self, bindings: Bindings, attempt: Attempt) -> Iterable[Bindings]:
        ways = self.run(bindings, attempt, False)
        if ways is None:
            return ({**bindings, PENDING: (*bindings.get(PENDING, ()), self)},)
        return ways


def settle(bindings: Bindings, attempt: Attempt, final: bool = True) -> Iterable[Bindings]:
    """Run the pending checks, in whichever order lets each one bind what the next needs."""
    waiting: tuple[Pending, ...] = bindings.get(PENDING, ())
    for last_chance in (False, True)[: 1 + final]:
        for index, check in enumerate(waiting):
            rest = {**bindings, PENDING: waiting[:index] + waiting[index + 1 :]}
            if (ways := check.run(rest, attempt, last_chance)) is not None:
                return [done for each in ways for done in settle(each, attempt, final)]
    return (bindings,)


def describe(item: Any) -> str:
    if isinstance(item, SSAValue):
        value = cast("SSAValue", item)
        op, name = producer(value), name_of(value)
        return f"%{name}" if name else f"the result of {op.kind}" if op else "an input"
    if isinstance(item, tuple | list):
        return f"[{', '.join(map(describe, cast('Iterable[Any]', item)))}]"
    return "none" if item is None else str(item)
