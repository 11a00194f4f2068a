"""Parses rule files by recursive descent. Each method's docstring gives its part of the grammar.

Every run reads several rule files, and a parser generator needs longer to start than this to end.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, Final, NamedTuple, TypeVar

from ...base.dtypes import DTYPE_NAMES
from ...base.errors import MeshwrightError, Place
from . import syntax as s

_T = TypeVar("_T")

_TOKEN: Final = re.compile(
    r"""(?P<comment>//.*)
    | (?P<name>[A-Za-z_](?a:\w*(\.[A-Za-z_]\w*)*(::\w+)?) | ::(?a:\w+))
    | (?P<number>[0-9]{1,40}(\.[0-9]+)?([eE][-+]?[0-9]+)?)
    | (?P<string>"[^"]*")
    | (?P<mark>=> | [=!<>]= | \*\* | \.\.\. | [-+*/%<>=?@|:;,(){}[\]])
    | (?P<stray>\S)""",
    re.VERBOSE,
)
_NAME, _NUMBER, _STRING, _END = "a name", "a number", "a string", "the end of the file"
_KINDS: Final = (_NAME, _NUMBER, _STRING, _END)
"""The kinds of token, as messages call them. Marks and keywords are asked for by their text."""

_OR, _AND, _NOT, _COMPARISON, _SUM, _PRODUCT, _SIGN = range(7)
_PRECEDENCE: Final = {
    "or": _OR,
    "and": _AND,
    **dict.fromkeys(("==", "!=", "<", "<=", ">", ">=", "in"), _COMPARISON),
    **dict.fromkeys("+-", _SUM),
    **dict.fromkeys("*/%", _PRODUCT),
}
_UNSUGGESTED: Final = frozenset({"not", "-", "?", "..."})
"""What may stand almost anywhere, and would only lengthen a list of what was expected."""
_CLOSERS: Final = frozenset(";,)]")
_CONTINUATIONS: Final = frozenset({"(", "[", ":", "@", "|", "where"})
"""Not suggested in front of a closer if the expression is complete: another closer is missing."""

_CONSTANTS: Final = {"none": None, "true": True, "false": False, "inf": math.inf, **DTYPE_NAMES}
_FOREIGN_TYPE: Final = re.compile(
    r"(b?float|fp|u?int)\d+(e\d+m\d+\w*)?|float|double", re.IGNORECASE
)
_MAX_NESTING: Final = 40
_TOO_DEEP: Final = "this is nested too deeply; name a part of it in a statement of its own"


def parse_rules(text: str, file: str) -> list[s.Definition]:
    parser = _RuleParser(list(_tokens(text, file)))
    try:
        definitions = parser.until(_END, parser.definition)
    except RecursionError:
        raise MeshwrightError(_TOO_DEEP, parser.place) from None
    for definition in definitions:
        _check_nesting(definition, 0)
    return definitions


def _check_nesting(node: s.Node, depth: int) -> None:
    if depth > _MAX_NESTING:
        raise node.error(_TOO_DEEP)
    for child in node.children:
        _check_nesting(child, depth + 1)


class _Token(NamedTuple):
    kind: str
    text: str
    place: Place


def _tokens(text: str, file: str) -> Iterator[_Token]:
    place = Place(file, 1, 1)
    for number, line in enumerate(text.split("\n"), 1):
        for match in _TOKEN.finditer(line):
            if match.lastgroup != "comment":
                place = Place(file, number, match.start() + 1)
                if match.lastgroup == "stray":
                    raise MeshwrightError(f"unexpected character {match[0]!r}", place)
                yield _Token(f"a {match.lastgroup}", match[0], place)
    yield _Token(_END, "", place)


class _RuleParser:
    def __init__(self, tokens: list[_Token]) -> None:
        self.tokens, self.position = tokens, 0
        self.expected: defaultdict[int, set[str]] = defaultdict(set)
        """What was looked for in vain at each position."""

    @property
    def place(self) -> Place:
        return self.tokens[self.position].place

    def accept(self, *wanted: str) -> str:
        """If these tokens come next, pass them and return the text of the first."""
        for position, item in enumerate(wanted, self.position):
            token = self.tokens[position]
            if item != token.kind and item != token.text:
                self.expected[position].add(item)
                return ""
        first = self.tokens[self.position]
        self.position += len(wanted)
        return first.text or first.kind

    def expect(self, wanted: str) -> str:
        if text := self.accept(wanted):
            return text
        token, options = self.tokens[self.position], self.expected[self.position] - _UNSUGGESTED
        if token.text in _CLOSERS and _NAME not in options:
            options = options - _CONTINUATIONS or options
        listed = " or ".join(sorted(item if item in _KINDS else f"'{item}'" for item in options))
        shown = f"'{token.text}'" if token.text else token.kind
        raise MeshwrightError(f"expected {listed}, found {shown}", token.place)

    def until(self, end: str, parse: Callable[[], _T], separator: str | None = None) -> list[_T]:
        """Any number of items, and then `end`. The last item may have a separator too."""
        items: list[_T] = []
        while not self.accept(end):
            items.append(parse())
            if separator and not self.accept(separator):
                self.expect(end)
                break
        return items

    def separated(self, separator: str, parse: Callable[[], _T]) -> tuple[_T, ...]:
        """One item or more."""
        items = [parse()]
        while self.accept(separator):
            items.append(parse())
        return tuple(items)

    def definition(self) -> s.Definition:
        """`rule NAME { statement* => statement* }`, `pattern NAME(NAME, ...) = choice;`, or
        `ops NAME = NAME | ...;`.
        """
        place = self.place
        keyword = self.accept("rule") or self.accept("pattern") or self.expect("ops")
        name = self.expect(_NAME)
        if keyword == "rule":
            self.expect("{")
            match, replacement = (tuple(self.until(end, self.statement)) for end in ("=>", "}"))
            return s.RuleText(place, name, match, replacement)
        if keyword == "pattern":
            self.expect("(")
            parameters = tuple(self.until(")", lambda: self.expect(_NAME), ","))
            self.expect("=")
            definition = s.PatternText(place, name, parameters, self.choice())
        else:
            self.expect("=")
            members = self.separated("|", lambda: s.Name(self.place, self.expect(_NAME)))
            definition = s.OpClassText(place, name, members)
        self.expect(";")
        return definition

    def statement(self) -> s.Statement:
        """`where operation;`, `name: type;`, or `name[: type], ... = choice;`."""
        place = self.place
        if self.accept("where"):
            targets, value = (), self.operation()
        else:
            targets = self.separated(",", lambda: self.typed(self.place, self.name()))
            if len(targets) == 1 and isinstance(only := targets[0], s.Typed) and self.accept(";"):
                return s.Statement(place, targets, only.inner)
            self.expect("=")
            value = self.choice()
        self.expect(";")
        return s.Statement(place, targets, value)

    def choice(self) -> s.Node:
        """`guarded | ...`."""
        place, options = self.place, self.separated("|", self.guarded)
        return options[0] if len(options) == 1 else s.Choice(place, options)

    def guarded(self) -> s.Node:
        """`operation [where operation]`."""
        place, inner = self.place, self.operation()
        return s.Guarded(place, inner, self.operation()) if self.accept("where") else inner

    def operation(self, lowest: int = _OR) -> s.Node:
        """Operands of the form `[NAME @] atom[: type]`, with operators of at least `lowest`."""
        place, highest = self.place, _SIGN
        if lowest <= _NOT and self.accept("not"):
            left, highest = s.Operator(place, "not", (self.operation(_NOT),)), _NOT
        elif self.accept("-"):
            left = _negated(place, self.operation(_SIGN))
        elif name := self.accept(_NAME, "@"):
            left = s.Bind(place, s.Name(place, name), self.typed(self.place, self.atom()))
        else:
            left = self.typed(place, self.atom())
        while lowest <= (level := _PRECEDENCE.get(self.tokens[self.position].text, -1)) <= highest:
            symbol = self.expect(self.tokens[self.position].text)
            left = s.Operator(place, symbol, (left, self.operation(level + 1)))
            highest = _NOT if level == _COMPARISON else level  # Comparisons do not chain.
        return left

    def typed(self, place: Place, inner: s.Node) -> s.Node:
        """`inner`, with the `: NAME`, `: NAME list` or `: list` that may follow it."""
        if not self.accept(":"):
            return inner
        if shape := self.list_of():
            return s.Typed(place, inner, None, shape)
        return s.Typed(place, inner, _word(self.place, self.expect(_NAME)), self.list_of())

    def atom(self) -> s.Node:
        """`NUMBER`, `STRING`, `(choice)`, `NAME(argument, ...)`, a list or a name."""
        place = self.place
        if number := self.accept(_NUMBER):
            return s.Constant(place, int(number) if number.isdigit() else float(number))
        if string := self.accept(_STRING):
            return s.Constant(place, string[1:-1])
        if self.accept("("):
            inner = self.choice()
            self.expect(")")
            return inner
        if callee := self.accept(_NAME, "("):
            return _call(place, callee, self.until(")", self.argument, ","))
        return self.list_of() or self.name()

    def argument(self) -> tuple[str, s.Node]:
        """`**NAME`, `NAME=choice` or `choice`, each with what stands before its value."""
        place = self.place
        if self.accept("**"):
            return "**", s.Name(place, self.expect(_NAME))
        return self.accept(_NAME, "="), self.choice()

    def list_of(self) -> s.ListOf | None:
        """`[choice, ...]` if that comes next. An item may also be a bare `...`."""

        def item() -> s.Node:
            place = self.place
            return s.Name(place, "_", pack=True) if self.accept("...") else self.choice()

        place = self.place
        return s.ListOf(place, tuple(self.until("]", item, ","))) if self.accept("[") else None

    def name(self) -> s.Node:
        """`NAME`, `NAME?` or `NAME...`."""
        place, word = self.place, self.expect(_NAME)
        if suffix := self.accept("?") or self.accept("..."):
            return s.Name(place, word, optional=suffix == "?", pack=suffix == "...")
        return _word(place, word)


def _word(place: Place, word: str) -> s.Node:
    """A constant or a variable."""
    if word in _CONSTANTS:
        return s.Constant(place, _CONSTANTS[word])
    # As variables these would match anything, and the rule would fire where it must not.
    name = s.Name(place, word)
    if word.lower() in _CONSTANTS:
        raise name.error(f"write {word.lower()}, or choose another name for a variable")
    if _FOREIGN_TYPE.fullmatch(word):
        raise name.error(f"{word} is not an element type; write f32, f16, bf16, i64, u8, ...")
    if word.lower() == "nan":
        raise name.error("NaN equals nothing, so it cannot be matched; use the op IsNaN")
    return name


def _negated(place: Place, operand: s.Node) -> s.Node:
    if isinstance(operand, s.Constant) and type(operand.value) in (int, float):
        return s.Constant(place, -operand.value)
    return s.Operator(place, "-", (s.Constant(place, 0), operand))


def _call(place: Place, callee: str, arguments: list[tuple[str, s.Node]]) -> s.Node:
    operands: list[s.Node] = []
    keywords: dict[str, Any] = {}
    for keyword, value in arguments:
        if keyword in keywords:
            raise value.error(f"{keyword} is given twice")
        if keyword:
            keywords[keyword] = value
        elif keywords:
            raise value.error("operands must come before attributes")
        else:
            operands.append(value)
    rest = keywords.pop("**", None)
    return s.Call(place, callee, tuple(operands), keywords, rest)
