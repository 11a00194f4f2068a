"""The smallest parts of the IR's text."""

from __future__ import annotations

import re
from collections.abc import Callable, Generator
from contextlib import contextmanager
from typing import Final, NoReturn, TypeVar

from xdsl.utils.mlir_lexer import MLIRToken, MLIRTokenKind, StringLiteral

from ..base import dims
from ..base.dims import Dim
from ..base.strings import quote
from .xdsl_internals import TokenStream

T = TypeVar("T")

MAX_NESTING: Final = 48
IDENTIFIER: Final = re.compile(r"[A-Za-z_][A-Za-z0-9_.]*")
STRINGS: Final = (MLIRTokenKind.STRING_LIT, MLIRTokenKind.BYTES_LIT)


class Tokens(TokenStream):
    """Reads punctuation, lists, strings, integers and dims at the parser's position."""

    _depth = 0

    def fail(self, message: str, token: MLIRToken | None = None) -> NoReturn:
        self.parser.raise_error(message, (token or self.token).span)

    def accept(self, text: str) -> bool:
        if self.token.text != text:
            return False
        self.advance()
        return True

    def expect(self, text: str) -> None:
        if not self.accept(text):
            self.fail(f"expected '{text}'")

    def following(self) -> str:
        """The character directly after the current token."""
        span = self.token.span
        return span.input.content[span.end : span.end + 1]

    @contextmanager
    def nested(self) -> Generator[None]:
        self._depth += 1
        if self._depth > MAX_NESTING:
            self.fail(f"nested more than {MAX_NESTING} deep")
        yield
        self._depth -= 1

    def sequence(self, brackets: str, item: Callable[[], T]) -> list[T]:
        self.expect(brackets[0])
        items: list[T] = []
        with self.nested():
            while not self.accept(brackets[1]):
                if items and not self.accept(","):
                    self.fail(f"expected ',' or '{brackets[1]}'")
                items.append(item())
        return items

    def string(self) -> str:
        if self.token.kind not in STRINGS:
            self.fail("expected a string")
        return unquote(self.advance())

    def key(self) -> str:
        return self.advance().text if self.token.kind is MLIRTokenKind.BARE_IDENT else self.string()

    def integer(self) -> int:
        if self.token.kind is not MLIRTokenKind.INTEGER_LIT or len(self.token.text) > 40:
            self.fail("expected an integer")
        return MLIRTokenKind.INTEGER_LIT.get_int_value(self.advance().span)

    def dim(self, sign: int = 1) -> Dim:
        total = sign * self._term()
        while self.token.text in ("+", "-"):
            total = total + self._term() if self.advance().text == "+" else total - self._term()
        return total

    def _term(self) -> Dim:
        total = self._factor()
        while self.accept("*"):
            total = total * self._factor()
            if len(str(total)) > 1 << 16:
                self.fail("this size is too complicated")
        return total

    def _factor(self) -> Dim:
        token = self.token
        if token.kind is MLIRTokenKind.INTEGER_LIT:
            return self.integer()
        if token.kind in STRINGS:
            return dims.symbol(unquote(self.advance()))
        if self.accept("?"):
            return dims.symbol(f"?{self.integer()}")
        if self.accept("-"):
            with self.nested():
                return -self._factor()
        if token.text == "(":
            return self._arguments(token, 1)[0]
        if token.kind is not MLIRTokenKind.BARE_IDENT:
            self.fail("expected a size, such as 128, B or S + 1")
        following = self.following()
        name = self.advance().text
        if following == "[":
            values = self.sequence("[]", self.dim)
            if not values:
                self.fail("expected sizes", token)
            try:
                return dims.per_rank(name, values)
            except IndexError:
                self.fail(f'the lists of sizes over "{name}" differ in length', token)
        if following != "(":
            return dims.symbol(name)
        if name not in dims.FUNCTIONS:
            self.fail(f"unknown function '{name}'", token)
        a, b = self._arguments(token, 2)
        if b == 0 and name.endswith("div"):
            self.fail("division by zero", token)
        return dims.FUNCTIONS[name](a, b)

    def _arguments(self, token: MLIRToken, count: int) -> list[Dim]:
        sizes = self.sequence("()", self.dim)
        return sizes if len(sizes) == count else self.fail(f"expected {count} sizes", token)


def unquote(token: MLIRToken, skip: int = 0) -> str:
    """The contents of a string token, which starts after `skip` characters."""
    span = token.span
    if "\\" not in token.text:
        return token.text[skip + 1 : -1]
    literal = StringLiteral(span.start + skip, span.end, span.input)
    return literal.bytes_contents.decode(errors="surrogateescape")


def format_key(name: str) -> str:
    return name if IDENTIFIER.fullmatch(name) else quote(name)
