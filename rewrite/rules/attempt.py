"""One attempt to match a rule at an op: why it fails, the checks that wait, and basic matchers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Final, TypeAlias, cast

from xdsl.ir import SSAValue

from ...base.errors import Place
from ...ir.declined import Declined
from ...ir.names import name_of
from ...ir.op import Op
from ...ir.query import producer
from . import syntax as s
from .evaluate import Bindings, Expressions
from .operators import equal
from .scope import Scope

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

    def miss(self, node: s.Node, bindings: Bindings, text: str, *details: Any) -> tuple[()]:
        if self.explains and self.base + len(bindings) > self.progress:
            self.progress, self.place = self.base + len(bindings), node.place
            self.reason = text.format(*map(describe, details))
        return ()

    def refuse(self, node: s.Node, reason: str) -> None:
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

    node: s.Node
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


def variable(node: s.Name, unknown_differs: bool = False) -> Matcher:
    """Binds a name, or compares with what it is bound to."""
    name = node.name

    def match(subject: Any, bindings: Bindings, attempt: Attempt) -> Iterable[Bindings]:
        if name == "_":
            return (bindings,)
        if name not in bindings:
            return ({**bindings, name: subject},)
        if equal(bindings[name], subject) and not (unknown_differs and subject is None):
            return (bindings,)
        text = "{} is {} here, which is not known to equal {}"
        return attempt.miss(node, bindings, text, name, subject, bindings[name])

    return match


def both(first: Matcher, second: Matcher) -> Matcher:
    def match(subject: Any, bindings: Bindings, attempt: Attempt) -> Iterable[Bindings]:
        for way in first(subject, bindings, attempt):
            yield from second(subject, way, attempt)

    return match


def either(options: Sequence[Matcher]) -> Matcher:
    def match(subject: Any, bindings: Bindings, attempt: Attempt) -> Iterable[Bindings]:
        for option in options:
            yield from option(subject, bindings, attempt)

    return match


def match_all(
    matchers: Sequence[Matcher], subjects: Sequence[Any], bindings: Bindings, attempt: Attempt
) -> Iterable[Bindings]:
    if not matchers:
        return (bindings,)
    first = matchers[0](subjects[0], bindings, attempt)
    if len(matchers) == 1 or not first:
        return first
    return (done for b in first for done in match_all(matchers[1:], subjects[1:], b, attempt))


def sequence(
    owner: s.Node, nodes: Sequence[s.Node], matchers: Sequence[Matcher], padded: bool = False
) -> Matcher:
    """Matches item by item; one pack takes what the rest leave. `padded` fills up with None."""
    packs = [index for index, node in enumerate(nodes) if s.is_pack(node)]
    if len(packs) > 1:
        raise nodes[packs[1]].error("a list can have only one pack")
    fixed = len(nodes) - len(packs)

    def match(subject: Any, bindings: Bindings, attempt: Attempt) -> Iterable[Bindings]:
        if not isinstance(subject, tuple | list):
            return attempt.miss(owner, bindings, "{} is not a list", subject)
        items = tuple(cast("Sequence[Any]", subject))
        if padded:
            items += (None,) * (fixed - len(items))
        if len(items) < fixed or (len(items) > fixed and not packs):
            text = "found {} where the rule has {} " + ("operands" if padded else "items")
            return attempt.miss(owner, bindings, text, items, fixed)
        if packs:
            start, stop = packs[0], packs[0] + len(items) - fixed
            items = (*items[:start], items[start:stop], *items[stop:])
        return match_all(matchers, items, bindings, attempt)

    return match


def guard(scope: Scope, condition: s.Node) -> Matcher:
    """Passes where `condition` holds, once its variables are bound."""
    evaluate, needs = Expressions(scope).compile(condition), condition.variables
    what = f"{condition.callee}(...)" if isinstance(condition, s.Call) else "the condition"

    def run(bindings: Bindings, attempt: Attempt, final: bool) -> Iterable[Bindings] | None:
        if not final and not needs <= bindings.keys():
            return None
        try:
            if evaluate(bindings):
                return (bindings,)
        except Declined as reason:
            return attempt.miss(condition, {**bindings, "#": 0}, "{}", reason)
        if not attempt.explains:
            return ()
        shown = [(name, bindings.get(name)) for name in sorted(needs)]
        text = f"{what} does not hold" + ", with " * bool(shown)
        text += ", ".join(f"{name} = {_with_type(item)}" for name, item in shown)
        return attempt.miss(condition, {**bindings, "#": 0}, "{}", text)

    check = Pending(condition, run)
    return lambda _, bindings, attempt: check.start(bindings, attempt)


def _with_type(item: Any) -> str:
    text = describe(item)
    return f"{text}: {cast('SSAValue', item).type}" if isinstance(item, SSAValue) else text
