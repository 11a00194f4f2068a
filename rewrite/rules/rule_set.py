"""A file of rules, with the Python functions that it calls."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Set
from functools import cached_property, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ...base.files import decode, read_bytes
from ...base.registry import registry
from ...ir.graph import GraphOp
from .log import RuleLog
from .scope import RuleFunction, Scope
from .syntax import Definition, RuleText

if TYPE_CHECKING:
    from .driver import CompiledRule

_F = TypeVar("_F", bound=Callable[..., Any])


class RuleSet:
    """The rules in the file at `path`, or in `text`. They are read and checked on first use."""

    def __init__(self, path: Path | str, text: str | None = None) -> None:
        self.path, self._text = Path(path), text
        self._functions: dict[str, RuleFunction] = {}

    def function(self, function: _F) -> _F:
        """Decorator: let the rules call a function that tests or computes."""
        self._functions[function.__name__] = RuleFunction(function)
        return function

    def builder(self, function: _F) -> _F:
        """Decorator: let replacements call a function that is given a `Builder` first."""
        self._functions[function.__name__] = RuleFunction(function, builds=True)
        return function

    @cached_property
    def _definitions(self) -> list[Definition]:
        from .parser import parse_rules

        if (text := self._text) is None:
            # The language is ASCII, so a comment in some other encoding does no harm.
            text = decode(read_bytes(self.path, "rules"), errors="replace")
        return parse_rules(text, str(self.path))

    @property
    def names(self) -> list[str]:
        return [item.name for item in self._definitions if isinstance(item, RuleText)]

    @cached_property
    def rules(self) -> list[CompiledRule]:
        from .builtins import BUILTINS
        from .driver import CompiledRule
        from .patterns import Patterns

        added = registry().functions
        for name in added.keys() & BUILTINS.keys():
            raise added.error(name, "has the name of one that is built in")
        # A file's own names come first, so that a plugin cannot break a file that does not use it.
        names = added.keys() - {item.name for item in self._definitions}
        functions = {name: _plugin_function(name) for name in names}
        scope = Scope(self._definitions, {**functions, **BUILTINS, **self._functions})
        patterns = Patterns(scope)
        return [CompiledRule(patterns, text) for text in scope.rules.values()]

    def apply(self, graph: GraphOp, log: RuleLog, without: Set[str] = frozenset()) -> int:
        """Rewrite until no rule fires, and return how many did."""
        return apply_rules([self], graph, log, without)


def _plugin_function(name: str) -> RuleFunction:
    """One whose first parameter is called `builder` builds ops."""
    table = registry().functions
    builds = [*inspect.signature(table[name]).parameters][:1] == ["builder"]
    return RuleFunction(wraps(table[name])(table.guarded(name, table[name])), builds)


def apply_rules(
    sets: list[RuleSet], graph: GraphOp, log: RuleLog, without: Set[str] = frozenset()
) -> int:
    """Apply several files together, to one fixed point."""
    from .driver import Driver

    rules = [rule for each in sets for rule in each.rules if rule.name not in without]
    return Driver(rules, graph, log).run()


def shipped_rule_sets() -> list[RuleSet]:
    """The files of the registered rule packages, for their names: their functions are not set."""
    folders = (Path(each) for package in registry().rules.values() for each in package.__path__)
    return [RuleSet(path) for folder in folders for path in sorted(folder.rglob("*.rules"))]
