"""Reads MLIR's locations, in all their forms, as origins."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cached_property, partial, reduce
from typing import Final

from xdsl.utils.mlir_lexer import MLIRTokenKind

from ..locations import Origin, named
from ..tokens import Tokens

_ALIAS: Final = re.compile(r"^[ \t]*(#[\w$.-]+)\s*=\s*loc\s*\(", re.MULTILINE)


class OriginReader:
    """`move_to` sets the parser's position, since MLIR defines aliases after their uses."""

    def __init__(self, text: str, move_to: Callable[[int], None]) -> None:
        self._text, self._move_to = text, move_to
        self._aliases: dict[str, Origin] = {}

    @cached_property
    def _definitions(self) -> dict[str, int]:
        return {match[1]: match.end() for match in _ALIAS.finditer(self._text)}

    def enclosed(self, tokens: Tokens) -> Origin:
        """Read `(LOCATION)`."""
        tokens.expect("(")
        origin = self._read(tokens)
        tokens.expect(")")
        return origin

    def _read(self, tokens: Tokens) -> Origin:
        with tokens.nested():
            if tokens.token.kind is MLIRTokenKind.HASH_IDENT:
                return self._alias(tokens)
            if tokens.accept("unknown"):
                return Origin()
            if tokens.accept("callsite"):
                tokens.expect("(")
                callee = self._read(tokens)
                tokens.expect("at")
                caller = self._read(tokens)
                tokens.expect(")")
                return callee.completed(caller)
            if tokens.accept("fused"):
                if tokens.token.text == "<":
                    tokens.sequence("<>", tokens.parser.parse_attribute)
                parts = tokens.sequence("[]", partial(self._read, tokens))
                return reduce(Origin.completed, parts, Origin())
            text = tokens.string()
            if tokens.accept(":"):
                return _line_in(text, tokens)
            return named(text, self.enclosed(tokens) if tokens.token.text == "(" else Origin())

    def _alias(self, tokens: Tokens) -> Origin:
        token = tokens.advance()
        if token.text not in self._aliases:
            if token.text not in self._definitions:
                tokens.fail(f"the location {token.text} is not defined", token)
            following = tokens.token.span.start
            self._move_to(self._definitions[token.text])
            self._aliases[token.text] = self._read(tokens)
            self._move_to(following)
        return self._aliases[token.text]


def _line_in(file: str, tokens: Tokens) -> Origin:
    """Read `LINE`, `LINE:COLUMN`, or a range, of which the start is kept."""
    line, column = tokens.integer(), tokens.integer() if tokens.accept(":") else 0
    if tokens.accept("to"):
        if tokens.token.text != ":":
            tokens.integer()
        tokens.expect(":")
        tokens.integer()
    return Origin(file=file, line=line, column=column)
