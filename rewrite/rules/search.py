"""Compiles the statements before `=>` into a search that starts at one op."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Final, cast

from xdsl.ir import SSAValue

from ...ir.declined import Declined
from ...ir.op import Op
from ...ir.query import producer, users
from ...ir.types import NONE
from . import syntax as s
from .attempt import Attempt, Matcher, both, guard, match_all, sequence, settle, variable
from .evaluate import Bindings, Expressions
from .patterns import Patterns
from .scope import Scope

_STRUCTURES: Final = (s.Typed, s.Bind, s.Choice, s.Guarded)


def operand_names(scope: Scope, node: s.Node, depth: int = 0) -> Iterator[tuple[s.Name, int]]:
    """The variables that stand for operands in `node`, and how many ops lie above each."""
    if isinstance(node, s.Bind | s.Name):
        yield node if isinstance(node, s.Name) else node.name, depth
    if isinstance(node, s.Typed | s.Bind | s.Guarded):
        yield from operand_names(scope, node.inner, depth)
    elif isinstance(node, s.Call) and scope.is_op(node):
        for argument in node.arguments:
            yield from operand_names(scope, argument, depth + 1)


def value_packs(rule: s.RuleText) -> set[str]:
    """The names that are written `xs...` as results or arguments."""
    places: list[s.Node] = []
    for node in rule.walk():
        if isinstance(node, s.Statement):
            places += node.targets
        elif isinstance(node, s.Call):
            places += node.arguments
    return {name for node in places if s.is_pack(node) for name in s.untyped(node).variables}


def mapped_packs(scope: Scope, statement: s.Statement, packs: set[str]) -> list[str]:
    """The packs that a statement takes one item at a time: `xs` in `ys... = Relu(xs)`."""
    if not statement.targets or not all(map(s.is_pack, statement.targets)):
        return []
    names = operand_names(scope, statement.value)
    return [name.name for name, depth in names if depth and name.name in packs and not name.pack]


def one_item(statement: s.Statement) -> s.Statement:
    """A mapped statement as it applies to each item."""

    def single(node: s.Node) -> s.Node:
        if isinstance(node, s.Typed):
            return s.Typed(node.place, single(node.inner), node.dtype, node.shape)
        return s.Name(node.place, cast("s.Name", node).name)

    return s.Statement(statement.place, tuple(map(single, statement.targets)), statement.value)


def target_names(statement: s.Statement) -> list[str]:
    names = map(s.untyped, statement.targets)
    return [name.name for name in names if isinstance(name, s.Name) and name.name != "_"]


class Search:
    """Starts at the last statement that matches an op, and follows shared values to the rest."""

    def __init__(self, patterns: Patterns, rule: s.RuleText) -> None:
        self.patterns, self.scope = patterns, patterns.scope
        self.packs = value_packs(rule)
        waiting = list(rule.match)
        roots = [item for item in waiting if self._matches_ops(item) and not self._mapped(item)]
        if not roots:
            raise rule.error(f"{rule.name} matches no op; write one before =>, as in y = Relu(x);")
        self.kinds = patterns.root_kinds(roots[-1].value)
        self.bound: set[str] = set()
        self.steps = [self._at_op(roots[-1])]
        self._done(roots[-1], waiting)
        while waiting:
            self.steps.append(self._next_step(waiting))

    def __call__(self, attempt: Attempt) -> Iterator[Bindings]:
        for way in match_all(self.steps, [attempt.root] * len(self.steps), {}, attempt):
            yield from settle(way, attempt)

    def _matches_ops(self, statement: s.Statement) -> bool:
        value = statement.value
        if isinstance(value, s.Call):
            return bool(statement.targets) and value.callee not in self.scope.functions
        return bool(statement.targets) and isinstance(value, _STRUCTURES)

    def _mapped(self, statement: s.Statement) -> list[str]:
        return mapped_packs(self.scope, statement, self.packs)

    def _done(self, statement: s.Statement, waiting: list[s.Statement]) -> None:
        waiting.remove(statement)
        self.bound |= statement.variables
        self.bound |= {node.callee for node in statement.walk() if isinstance(node, s.Call)}

    def _next_step(self, waiting: list[s.Statement]) -> Matcher:
        for statement in waiting:
            if self._matches_ops(statement) and (step := self._linked(statement)):
                self._done(statement, waiting)
                return step
        for statement in waiting:
            if not self._matches_ops(statement) and statement.value.variables <= self.bound:
                self._done(statement, waiting)
                return self._computed(statement)
        statement = waiting[0]
        if self._matches_ops(statement):
            raise statement.error("this shares no value with the other ops that the rule matches")
        raise s.unbound(statement.value, self.bound)

    def _targets(self, statement: s.Statement, padded: bool) -> Matcher:
        matchers = [self.patterns.value(target) for target in statement.targets]
        return sequence(statement, statement.targets, matchers, padded)

    def _at_op(self, statement: s.Statement) -> Matcher:
        """Matches a statement at a given op."""
        value, targets = statement.value, statement.targets
        if len(targets) == 1 and not s.is_pack(targets[0]):
            single = both(self.patterns.value(targets[0]), self.patterns.value(value))
            return lambda op, bindings, attempt: (
                single(op.results[0], bindings, attempt) if op.results else ()
            )
        if not (isinstance(value, s.Call) and self.scope.is_op(value)):
            raise value.error("only an op can have several results")
        results, whole = self._targets(statement, padded=True), self.patterns.op(value)
        limit = None if any(map(s.is_pack, targets)) else len(targets)

        def match(op: Op, bindings: Bindings, attempt: Attempt) -> Iterator[Bindings]:
            present = [None if result.type == NONE else result for result in op.results[:limit]]
            for way in results(present, bindings, attempt):
                yield from whole(op, way, attempt)

        return match

    def _linked(self, statement: s.Statement) -> Matcher | None:
        """Finds the statement's op from a bound result or, among its users, a bound operand."""
        if self._mapped(statement):
            step = self._linked(one_item(statement))
            return step and self._each(statement, step)
        known = [(name, 0) for name in target_names(statement) if name in self.bound]
        if known and len(statement.targets) == 1 and not s.is_pack(statement.targets[0]):
            # The value need not come from an op: a pattern may let it match as it is.
            target, name = self.patterns.value(statement.targets[0]), known[0][0]
            single = both(target, self.patterns.value(statement.value))
            return lambda _, bindings, attempt: single(bindings.get(name), bindings, attempt)
        operands = operand_names(self.scope, statement.value)
        known += [(n.name, depth) for n, depth in operands if depth and n.name in self.bound]
        if not known:
            return None
        at_op = self._at_op(statement)
        name, depth = min(known, key=lambda link: (link[1] > 0, link[0] not in self.packs))

        def match(_: Any, bindings: Bindings, attempt: Attempt) -> Iterator[Bindings]:
            candidates = _reach(bindings.get(name), depth, attempt.root)
            if not candidates:
                attempt.miss(statement, bindings, "no such op is joined to {}", name)
            for op in candidates:
                yield from at_op(op, bindings, attempt)

        return match

    def _each(self, statement: s.Statement, step: Matcher) -> Matcher:
        """Matches once for each item of the packs. All items must agree on the other names."""
        names = (node for node in statement.value.walk() if isinstance(node, s.Name))
        packs = {node.name for node in names if not node.pack} & self.packs
        packs.update(target_names(statement))

        def match(_: Any, bindings: Bindings, attempt: Attempt) -> Iterator[Bindings]:
            given = {name: bindings[name] for name in packs if name in bindings}
            lengths = {len(cast("Any", v)) if isinstance(v, tuple) else 0 for v in given.values()}
            if len(lengths) != 1 or 0 in lengths:
                attempt.miss(statement, bindings, "the packs are empty or differ in length")
                return

            def item(index: int, shared: Bindings) -> Iterable[Bindings]:
                own = {key: value for key, value in shared.items() if key not in packs}
                own.update({name: items[index] for name, items in given.items()})
                ways = step(None, own, attempt)
                return (done for way in ways for done in settle(way, attempt, final=False))

            for first in item(0, bindings):
                chain = [first]
                for index in range(1, max(lengths)):
                    if (following := next(iter(item(index, chain[-1])), None)) is None:
                        break
                    chain.append(following)
                else:
                    yield {**chain[-1], **{n: tuple(f.get(n) for f in chain) for n in packs}}

        return match

    def _computed(self, statement: s.Statement) -> Matcher:
        """A guard, or names given to a computed value."""
        is_guard = not statement.targets
        inner = guard(self.scope, statement.value) if is_guard else self._assignment(statement)

        def match(_: Any, bindings: Bindings, attempt: Attempt) -> Iterator[Bindings]:
            for settled in settle(bindings, attempt, final=False):
                yield from inner(None, settled, attempt)

        return match

    def _assignment(self, statement: s.Statement) -> Matcher:
        evaluate, first = Expressions(self.scope).compile(statement.value), statement.targets[0]
        if len(statement.targets) > 1 or s.is_pack(first):
            targets = self._targets(statement, padded=False)
        else:
            targets = variable(first) if isinstance(first, s.Name) else self.patterns.value(first)
        name = s.untyped(first)
        optional = isinstance(name, s.Name) and name.optional

        def match(_: Any, bindings: Bindings, attempt: Attempt) -> Iterable[Bindings]:
            try:
                value = evaluate(bindings)
                options = list(cast("Any", value)) if isinstance(value, Iterator) else [value]
            except Declined as reason:
                return attempt.miss(statement, {**bindings, "#": 0}, "{}", reason)
            if not options or (value is None and not optional):
                return attempt.miss(statement, {**bindings, "#": 0}, "this has no value here")
            return (way for option in options for way in targets(option, bindings, attempt))

        return match


def _reach(start: Any, depth: int, root: Op) -> Sequence[Op]:
    """The op that defines `start`, or the ops of the root's block that are `depth` uses away."""
    first: Any = next(iter(cast("Any", start)), None) if isinstance(start, tuple) else start
    if not isinstance(first, SSAValue):
        return ()
    values = [cast("SSAValue", first)]
    ops = list(filter(None, [producer(values[0])]))
    for _ in range(depth):
        ops = list(dict.fromkeys(u for v in values for u in users(v) if u.parent is root.parent))
        values = [op.results[0] for op in ops if op.results]
    return ops
