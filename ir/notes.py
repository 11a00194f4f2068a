"""The attribute in which the generic form carries what other tools would drop.

MLIR renumbers values, and prints locations only when asked. Both become names in the written
model, so each op states them in an attribute too, which our parser takes off again.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Final

from msgspec import Struct, ValidationError, convert
from xdsl.ir import Data, Operation
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from .attributes import freeze
from .literals import format_literal, read_literal
from .locations import Origin
from .names import name_of, set_name
from .tokens import Tokens

NOTES: Final = "mw.notes"


class Notes(Struct, frozen=True, omit_defaults=True):
    """The names of an op's results and of its regions' arguments, with "" for none."""

    results: tuple[str, ...] = ()
    arguments: tuple[str, ...] = ()
    origin: Origin | None = None

    @classmethod
    def of(cls, op: Operation, origin: Origin) -> Notes:
        arguments = (value for region in op.regions for value in region.block.args)
        return cls(
            tuple(name_of(value) or "" for value in op.results),
            tuple(name_of(value) or "" for value in arguments),
            origin if str(origin) else None,
        )

    def name_values(self, op: Operation) -> None:
        blocks = (block for region in op.regions for block in region.blocks)
        arguments = [value for block in blocks for value in block.args]
        for values, names in ((op.results, self.results), (arguments, self.arguments)):
            if len(values) != len(names):
                raise ValueError(f"{NOTES} has {len(names)} names for {len(values)} values")
            for value, name in zip(values, names, strict=True):
                set_name(value, name)


@dataclass(frozen=True, eq=False)
class NotesAttr(Data[Notes]):
    """All are equal, so that xDSL's CSE merges ops that differ in their names only."""

    name = "onnx.notes"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NotesAttr)

    def __hash__(self) -> int:
        return 0

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Notes:
        with parser.in_angle_brackets():
            tokens = Tokens(parser)
            start = tokens.token
            try:
                return convert(read_literal(tokens), Notes)
            except ValidationError as error:
                tokens.fail(f"invalid notes: {error}", start)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{format_literal(freeze(self.data))}>")
