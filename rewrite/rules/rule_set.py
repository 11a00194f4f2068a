"""A file of rules, with the Python functions that it calls."""

from __future__ import annotations

from collections.abc import Callable, Set
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final, TypeVar

from ...base.files import decode, read_bytes
from ...ir.graph import GraphOp
from .cache import cached_parse
from .log import RuleLog
from .scope import Function, Scope
from .syntax import Definition, RuleText

if TYPE_CHECKING:
    from .driver import CompiledRule

_F = TypeVar("_F", bound=Callable[..., Any])
_SHIPPED_FOLDERS: Final = tuple(Path(__file__).parents[2] / name for name in ("lowering", "passes"))


class RuleSet:
    """The rules in the file at `path`, or in `text`. They are read and checked on first use."""

    def __init__(self, path: Path | str, text: str | None = None) -> None:
        self.path, self._text = Path(path), text
        self._functions: dict[str, Function] = {}

    def function(self, function: _F) -> _F:
        """Decorator: let the rules call a function that tests or computes."""
        self._functions[function.__name__] = Function(function)
        return function

    def builder(self, function: _F) -> _F:
        """Decorator: let replacements call a function that is given a `Builder` first."""
        self._functions[function.__name__] = Function(function, builds=True)
        return function

    @cached_property
    def _definitions(self) -> list[Definition]:
        text = _read(self.path) if self._text is None else self._text

        def parse() -> list[Definition]:
            from .parser import parse_rules

            return parse_rules(text, str(self.path))

        is_shipped = any(self.path.is_relative_to(folder) for folder in _SHIPPED_FOLDERS)
        return cached_parse(self.path, text, parse) if is_shipped else parse()

    @property
    def names(self) -> list[str]:
        return [item.name for item in self._definitions if isinstance(item, RuleText)]

    @cached_property
    def rules(self) -> list[CompiledRule]:
        from .builtins import BUILTINS
        from .driver import CompiledRule
        from .patterns import Patterns

        scope = Scope(self._definitions, {**BUILTINS, **self._functions})
        patterns = Patterns(scope)
        return [CompiledRule(patterns, text) for text in scope.rules.values()]

    def apply(self, graph: GraphOp, log: RuleLog, without: Set[str] = frozenset()) -> int:
        """Rewrite until no rule fires, and return how many did."""
        return apply_rules([self], graph, log, without)


def apply_rules(
    sets: list[RuleSet], graph: GraphOp, log: RuleLog, without: Set[str] = frozenset()
) -> int:
    """Apply several files together, to one fixed point."""
    from .driver import Driver

    rules = [rule for each in sets for rule in each.rules if rule.name not in without]
    return Driver(rules, graph, log).run()


def shipped_rule_sets() -> list[RuleSet]:
    """Every rule file of the package, for its names: their functions are not registered."""
    paths = (path for folder in _SHIPPED_FOLDERS for path in sorted(folder.rglob("*.rules")))
    return [RuleSet(path) for path in paths]


def _read(path: Path) -> str:
    # The language is ASCII, so a comment in some other encoding does no harm.
    return decode(read_bytes(path, "rules"), errors="replace")
