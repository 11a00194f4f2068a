"""Uses of xDSL's private members. Check them, and `generic_parser._Lexer`, on an upgrade."""

from __future__ import annotations

from typing import Any

from xdsl.ir import Attribute, Block, SSAValue
from xdsl.parser import AttrParser
from xdsl.utils.mlir_lexer import MLIRToken

# pyright: reportPrivateUsage=false


def set_type(value: SSAValue, new: Attribute) -> None:
    """Retype in place. xDSL's own way replaces the value, which would orphan maps keyed by it."""
    value._type = new


def set_hint(value: SSAValue, hint: str | None) -> None:
    """Set a name hint that is known to be valid."""
    value._name = hint


def list_ops(block: Block) -> list[Any]:
    # Passes list a graph dozens of times, and xDSL's iterator makes two Python calls for each op.
    ops: list[Any] = []
    op = block.first_op
    while op is not None:
        ops.append(op)
        op = op._next_op
    return ops


class TokenStream:
    """The tokens at a parser's position."""

    def __init__(self, parser: AttrParser) -> None:
        self.parser = parser

    @property
    def token(self) -> MLIRToken:
        return self.parser._current_token

    def advance(self) -> MLIRToken:
        return self.parser._consume_token()
