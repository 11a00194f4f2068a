"""Compiles the statements after `=>`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, cast

from xdsl.ir import SSAValue

from ...ir.builder import Builder
from ...ir.declined import Declined
from ...ir.types import NONE, ValueType, dtype_of, value_type
from . import syntax as s
from .evaluate import BUILDER, Bindings, Expressions, as_value
from .scope import Scope
from .search import Search, mapped_packs, one_item, target_names

Changes: TypeAlias = dict[SSAValue, SSAValue]
"""The new value for each matched one that is replaced."""
_Step: TypeAlias = Callable[[Bindings, Bindings], dict[str, Any]]
"""From the current bindings and the matched ones, the values of a statement's targets."""


class Replacement:
    """Builds the new ops. Assigning to a matched value replaces it; other names are local."""

    def __init__(self, scope: Scope, rule: s.RuleText, search: Search) -> None:
        self.scope, self.expressions = scope, Expressions(scope, builds=True)
        self.steps: list[_Step] = []
        bound = set(search.bound)
        self.replaced: list[str] = []
        for statement in rule.replacement:
            self._check(statement, bound)
            self.replaced += [name for name in target_names(statement) if name in search.bound]
            if packs := mapped_packs(scope, statement, search.packs):
                self.steps.append(self._each(statement, packs))
            else:
                self.steps.append(self._statement(statement))
            bound.update(target_names(statement))
        if not self.replaced:
            raise rule.error(f"{rule.name} replaces nothing; assign to a matched value after =>")

    def __call__(self, matched: Bindings, builder: Builder) -> Changes:
        bindings = {**matched, BUILDER: builder}
        for step in self.steps:
            bindings.update(step(bindings, matched))
        changes: Changes = {}
        for name in self.replaced:
            olds, news = matched.get(name), bindings[name]
            if not isinstance(olds, tuple):
                olds, news = (olds,), (news,)
            if not isinstance(news, tuple) or len(cast("Any", news)) != len(cast("Any", olds)):
                raise Declined(f"the new {name} does not have as many items as the old")
            for old, new in zip(cast("Any", olds), cast("Any", news), strict=True):
                if old is None or old is new:
                    continue
                if new is None or not isinstance(old, SSAValue):
                    raise Declined(f"{name} is not a value on both sides")
                old = cast("SSAValue", old)
                if not isinstance(new, SSAValue):
                    new = as_value(builder, new, dtype_of(old))
                changes[old] = new
        return changes

    def _check(self, statement: s.Statement, bound: set[str]) -> None:
        if not statement.targets:
            raise statement.error("a condition belongs before =>")
        types = [part for t in statement.targets for part in t.children[1:]]
        for node in (statement.value, *types):
            if not node.variables <= bound:
                raise s.unbound(node, bound)
        for node in statement.walk():
            is_class = isinstance(node, s.Call) and node.callee in self.scope.classes
            if is_class and cast("s.Call", node).callee not in bound:
                raise node.error("an op class can be built only if the rule has matched it")
        packs = sum(map(s.is_pack, statement.targets))
        if packs > 1 and not mapped_packs(self.scope, statement, bound):
            raise statement.error("a list can have only one pack")

    def _statement(self, statement: s.Statement) -> _Step:
        targets = [s.untyped(target) for target in statement.targets]
        if self.scope.is_op(s.untyped(statement.value)):
            make, types = self.expressions.op(statement.value), self._types(statement)

            def create(bindings: Bindings, matched: Bindings) -> dict[str, Any]:
                wanted, omitted = types(bindings, matched), 0
                while len(wanted) > 1 and wanted[-1] is NONE:  # These need no place in the op.
                    wanted, omitted = wanted[:-1], omitted + 1
                return _spread(targets, [*make(bindings, wanted), *[None] * omitted])

            return create
        optional = isinstance(targets[0], s.Name) and targets[0].optional
        compile_value = self.expressions.compile if optional else self.expressions.given
        evaluate = compile_value(statement.value)
        if len(targets) == 1 and not s.is_pack(targets[0]):
            return lambda bindings, _: _spread(targets, [evaluate(bindings)])
        return lambda bindings, _: _spread(targets, evaluate(bindings))

    def _types(
        self, statement: s.Statement
    ) -> Callable[[Bindings, Bindings], list[ValueType | None]]:
        """The result types of a statement's op: as written, else as replaced, else inferred."""
        written = [
            self.expressions.type(t) if isinstance(t, s.Typed) else None for t in statement.targets
        ]

        def types(bindings: Bindings, matched: Bindings) -> list[ValueType | None]:
            wanted: list[ValueType | None] = []
            for target, annotation in zip(statement.targets, written, strict=True):
                name = s.untyped(target)
                old: Any = matched.get(name.name) if isinstance(name, s.Name) else None
                if s.is_pack(target):
                    if not isinstance(old, tuple):
                        raise target.error("name each result here: how many there are is unknown")
                    wanted += [NONE if v is None else value_type(v) for v in cast("Any", old)]
                elif isinstance(old, SSAValue) and not annotation:
                    wanted.append(value_type(cast("SSAValue", old)))
                elif not isinstance(name, s.Name) or (name.optional and old is None):
                    wanted.append(NONE)
                else:
                    wanted.append(annotation(bindings) if annotation else None)
            return wanted

        return types

    def _each(self, statement: s.Statement, packs: Sequence[str]) -> _Step:
        step, names = self._statement(one_item(statement)), target_names(statement)

        def run(bindings: Bindings, matched: Bindings) -> dict[str, Any]:
            olds = [name for name in names if name in matched]
            lists = [*(bindings.get(name) for name in packs), *(matched[name] for name in olds)]
            lengths = {len(cast("Any", v)) if isinstance(v, tuple) else -1 for v in lists}
            if len(lengths) != 1 or -1 in lengths:
                raise Declined("the packs differ in length")
            items = [
                step(
                    {**bindings, **{name: bindings[name][index] for name in packs}},
                    {name: matched[name][index] for name in olds},
                )
                for index in range(max(lengths))
            ]
            return {name: tuple(item[name] for item in items) for name in names}

        return run


def _spread(targets: Sequence[s.Node], values: Any) -> dict[str, Any]:
    """Give each target its value, and a pack those that are left over."""
    fixed = sum(not s.is_pack(target) for target in targets)
    items: list[Any] = list(cast("Any", values)) if isinstance(values, Sequence) else []
    if len(items) < fixed or (len(items) > fixed == len(targets)) or values is None:
        raise targets[0].error(f"there are {len(targets)} names for {len(items)} values")
    named: dict[str, Any] = {}
    spare = len(items) - fixed
    for target in targets:
        count = spare if s.is_pack(target) else 1
        if isinstance(target, s.Name):
            named[target.name] = tuple(items[:count]) if target.pack else items[0]
        del items[:count]
    return named
