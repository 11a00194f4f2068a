"""Parses rule files. This is the only module that imports lark."""

from __future__ import annotations

import math
import re
from functools import cache
from pathlib import Path
from typing import Any, Final, cast

from lark import Lark, Token, Transformer, v_args  # pyright: ignore[reportUnknownVariableType]
from lark.exceptions import UnexpectedCharacters, UnexpectedToken, VisitError
from lark.lexer import PatternStr
from lark.tree import Meta

from ...base.dtypes import DTYPE_NAMES
from ...base.errors import MeshwrightError, Place
from . import syntax as s

_CONSTANTS: Final = {"none": None, "true": True, "false": False, "inf": math.inf, **DTYPE_NAMES}
_FOREIGN_TYPE: Final = re.compile(
    r"(b?float|fp|u?int)\d+(e\d+m\d+\w*)?|float|double", re.IGNORECASE
)
_MAX_NESTING: Final = 40


@cache
def _lark() -> Lark:
    grammar = Path(__file__).with_name("grammar.lark").read_text(encoding="utf-8")
    return Lark(grammar, parser="lalr", propagate_positions=True)


def parse_rules(text: str, file: str) -> list[s.Definition]:
    try:
        tree: Any = _lark().parse(text)  # pyright: ignore[reportUnknownMemberType]
        definitions: list[s.Definition] = cast("Any", _ToSyntax(file)).transform(tree)
    except UnexpectedCharacters as error:
        place = Place(file, error.line, error.column)
        raise MeshwrightError(
            f"unexpected character {text[error.pos_in_stream or 0]!r}", place
        ) from None
    except UnexpectedToken as error:
        raise _unexpected(error, file) from None
    except (VisitError, RecursionError) as error:
        cause = error.orig_exc if isinstance(error, VisitError) else error
        if isinstance(cause, RecursionError):
            raise MeshwrightError("an expression is nested too deeply", Place(file)) from None
        raise cause from None
    for definition in definitions:
        _check_nesting(definition.body if isinstance(definition, s.PatternText) else definition, 0)
    return definitions


def _check_nesting(node: s.Node, depth: int) -> None:
    if depth > _MAX_NESTING:
        raise node.error("this is nested too deeply; name a part of it in a statement of its own")
    for child in node.children:
        _check_nesting(child, depth + 1)


def _unexpected(error: UnexpectedToken, file: str) -> MeshwrightError:
    def spelling(terminal: str) -> str:
        if terminal == "$END":
            return "the end of the file"
        pattern = _lark().get_terminal(terminal).pattern
        return f"'{pattern.value}'" if isinstance(pattern, PatternStr) else f"a {terminal.lower()}"

    operators = {"OR", "AND", "IN", "PLUS", "MINUS", "TIMES", "COMPARE", "NOT", "OPTIONAL", "PACK"}
    expected = sorted(map(spelling, set(error.accepts or error.expected) - operators))
    token: Token = cast("Any", error).token
    found = "the end of the file" if token.type == "$END" else f"'{token}'"
    place = Place(file, error.line, error.column)
    return MeshwrightError(f"expected {' or '.join(expected)}, found {found}", place)


@v_args(meta=True)
class _ToSyntax(Transformer[Token, Any]):
    """One method for each rule of the grammar."""

    def __init__(self, file: str) -> None:
        super().__init__()
        self.file = file

    def _at(self, where: Meta | Token) -> Place:
        return Place(self.file, where.line, where.column)

    def _word(self, token: Token) -> s.Node:
        if token in _CONSTANTS:
            return s.Constant(self._at(token), _CONSTANTS[token])
        # As variables these would match anything, and the rule would fire where it must not.
        name = s.Name(self._at(token), str(token))
        if token.lower() in _CONSTANTS:
            raise name.error(f"write {token.lower()}, or choose another name for a variable")
        if _FOREIGN_TYPE.fullmatch(token):
            raise name.error(f"{token} is not an element type; write f32, f16, bf16, i64, u8, ...")
        if token.lower() == "nan":
            raise name.error("NaN equals nothing, so it cannot be matched; use the op IsNaN")
        return name

    def start(self, _: Meta, items: list[Any]) -> list[Any]:
        return items

    def statements(self, _: Meta, items: list[Any]) -> tuple[Any, ...]:
        return tuple(items)

    def rule(self, meta: Meta, items: list[Any]) -> s.Node:
        return s.RuleText(self._at(meta), str(items[0]), items[1], items[2])

    def pattern(self, meta: Meta, items: list[Any]) -> s.Node:
        name, *parameters, body = items
        names = tuple(str(parameter) for parameter in parameters if parameter)
        return s.PatternText(self._at(meta), str(name), names, body)

    def op_class(self, meta: Meta, items: list[Any]) -> s.Node:
        members = tuple(s.Name(self._at(token), str(token)) for token in items[1:])
        return s.OpClassText(self._at(meta), str(items[0]), members)

    def assignment(self, meta: Meta, items: list[Any]) -> s.Node:
        return s.Statement(self._at(meta), tuple(items[:-1]), items[-1])

    def constraint(self, meta: Meta, items: list[Any]) -> s.Node:
        return s.Statement(self._at(meta), (self.typed(meta, items),), items[0])

    def condition(self, meta: Meta, items: list[Any]) -> s.Node:
        return s.Statement(self._at(meta), (), items[0])

    def choice(self, meta: Meta, items: list[Any]) -> s.Node:
        return s.Choice(self._at(meta), tuple(items))

    def guarded(self, meta: Meta, items: list[Any]) -> s.Node:
        return s.Guarded(self._at(meta), *items)

    def binary(self, meta: Meta, items: list[Any]) -> s.Node:
        return s.Operator(self._at(meta), str(items[1]), (items[0], items[2]))

    def unary(self, meta: Meta, items: list[Any]) -> s.Node:
        sign, operand = items
        if sign == "not":
            return s.Operator(self._at(meta), "not", (operand,))
        if isinstance(operand, s.Constant) and type(operand.value) in (int, float):
            return s.Constant(self._at(meta), -operand.value)
        return s.Operator(self._at(meta), "-", (s.Constant(self._at(meta), 0), operand))

    def bind(self, meta: Meta, items: list[Any]) -> s.Node:
        return s.Bind(self._at(meta), s.Name(self._at(meta), str(items[0])), items[1])

    def typed(self, meta: Meta, items: list[Any]) -> s.Node:
        return s.Typed(self._at(meta), items[0], *items[1])

    def element_type(self, _: Meta, items: list[Any]) -> tuple[Any, Any]:
        return self._word(items[0]), items[1]

    def shape_type(self, _: Meta, items: list[Any]) -> tuple[Any, Any]:
        return None, items[0]

    def name(self, meta: Meta, items: list[Any]) -> s.Node:
        word, suffix = items
        if suffix is None:
            return self._word(word)
        return s.Name(self._at(meta), str(word), suffix == "?", suffix == "...")

    def anything(self, meta: Meta, _: list[Any]) -> s.Node:
        return s.Name(self._at(meta), "_", pack=True)

    def number(self, meta: Meta, items: list[Any]) -> s.Node:
        return s.Constant(self._at(meta), (int if items[0].isdigit() else float)(items[0]))

    def string(self, meta: Meta, items: list[Any]) -> s.Node:
        return s.Constant(self._at(meta), str(items[0])[1:-1])

    def keyword(self, _: Meta, items: list[Any]) -> tuple[str, s.Node]:
        return str(items[0]), items[1]

    def rest(self, meta: Meta, items: list[Any]) -> tuple[str, s.Node]:
        return "**", s.Name(self._at(meta), str(items[0]))

    def call(self, meta: Meta, items: list[Any]) -> s.Node:
        arguments: list[s.Node] = []
        keywords: dict[str, Any] = {}
        for item in items[1:]:
            if isinstance(item, s.Node):
                if keywords:
                    raise item.error("operands must come before attributes")
                arguments.append(item)
            elif keywords.setdefault(*item) is not item[1]:
                raise item[1].error(f"{item[0]} is given twice")
        rest = keywords.pop("**", None)
        return s.Call(self._at(meta), str(items[0]), tuple(arguments), keywords, rest)

    def brackets(self, meta: Meta, items: list[Any]) -> s.Node:
        return s.ListOf(self._at(meta), tuple(items))
