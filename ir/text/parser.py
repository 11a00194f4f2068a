"""Parses a module, with every fault reported at its line and column."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Sequence
from pathlib import Path
from typing import Final, cast

from xdsl.context import Context
from xdsl.dialects.builtin import (
    Builtin,
    CallSiteLoc,
    FileLineColLoc,
    IntAttr,
    LocationAttr,
    ModuleOp,
    StringAttr,
)
from xdsl.ir import Attribute, AttributeInvT, Operation, Region, SSAValue
from xdsl.parser import Parser, ParserState, UnresolvedOperand
from xdsl.utils.exceptions import ParseError, VerifyException
from xdsl.utils.lexer import Input, Span
from xdsl.utils.mlir_lexer import MLIRLexer, MLIRToken, MLIRTokenKind

from ...base.errors import MeshwrightError, Place
from ...base.wording import did_you_mean
from ..attributes import ValueAttr
from ..core_ops import ConstantOp, CustomOp
from ..graph import GraphOp, ReturnOp
from ..literals import read_mapping, read_weight
from ..lookup import dialect_ops, find_op, op_class
from ..names import name_of, set_name
from ..notes import NOTES, NotesAttr
from ..op import OpParser, OpT
from ..tokens import MAX_NESTING, Tokens, unquote
from ..types import ContainerType, TensorType, ValueType, read_type, value_type
from ..weight_files import STAMPS
from .origins import OriginReader

_SIMPLE_TYPE: Final = re.compile(r'\w+\[[^\]\["/]*\](?!\s*shard\b)')


class _Lexer(MLIRLexer):
    # xDSL's own pattern takes exponential time on a string that is never closed.
    _unescaped_characters_regex = re.compile(r'"(?:[^"\\\n\v\f]++|\\(?:["nt\\]|[0-9A-Fa-f]{2}))*+"')

    def _lex_prefixed_ident(self, start_pos: int) -> MLIRToken:
        if self.input.content.startswith('%"', start_pos):
            self._lex_string_literal(start_pos + 1)
            return self._form_token(MLIRTokenKind.PERCENT_IDENT, start_pos)
        return super()._lex_prefixed_ident(start_pos)


class GenericParser(OpParser):
    """xDSL's parser, with quoted value names and a position on every op."""

    def __init__(self, text: str, file: str, folder: Path, first_line: int) -> None:
        context = Context()
        context.load_dialect(Builtin)
        attributes: tuple[type[Attribute], ...] = (TensorType, ContainerType, ValueAttr, NotesAttr)
        for attribute in attributes:
            context.load_attr_or_type(attribute)
        super().__init__(context, "", file)
        self.folder = folder
        self._text, self._file, self._first_line = text, StringAttr(file), first_line
        self._line_starts = [0, *(match.end() for match in re.finditer("\n", text))]
        self._types: dict[str, ValueType] = {}
        self._depth = 0
        self._origins = OriginReader(text, self._resume_from)

    def parse(self) -> ModuleOp:
        try:
            self._resume_from(ParserState(_Lexer(Input(self._text, self._file.data))))
            if self._current_token.kind is MLIRTokenKind.EOF:
                return ModuleOp([])
            module = self.parse_module()
            module.attributes.pop(STAMPS, None)  # They are checked from the text.
            return module
        except ParseError as error:
            # Some of xDSL's messages are only the end of a sentence.
            message = f"unexpected text{error.msg}" if error.msg.startswith(" ") else error.msg
            raise MeshwrightError(message, self._place(error.span.start)) from None
        except (VerifyException, ValueError) as error:
            raise MeshwrightError(str(error), self._place(self.pos)) from None
        except RecursionError:
            raise MeshwrightError("nested too deeply", self._place(self.pos)) from None

    def _place(self, offset: int) -> Place:
        line = bisect_right(self._line_starts, offset) - 1
        return Place(self._file.data, line + self._first_line, offset - self._line_starts[line] + 1)

    def parse_operation(self) -> Operation:
        place = self._place(self.pos)
        op = super().parse_operation()
        if isinstance(notes := op.attributes.get(NOTES), NotesAttr):
            del op.attributes[NOTES]
            try:
                notes.data.name_values(op)
            except ValueError as error:
                raise MeshwrightError(str(error), place) from None
            if notes.data.origin is not None:
                op.location = notes.data.origin.location()
        at = FileLineColLoc(self._file, IntAttr(place.line or 0), IntAttr(place.column or 0))
        op.location = CallSiteLoc(op.location, at)
        return op

    def parse_optional_location(self) -> LocationAttr | None:
        tokens = Tokens(self)
        return self._origins.enclosed(tokens).location() if tokens.accept("loc") else None

    def _get_op_by_name(self, name: str) -> type[Operation]:
        is_op = "." in name and "::" not in name
        cls = ModuleOp if name in ("module", ModuleOp.name) else is_op and find_op(name)
        if not cls:
            known = [cls.spelling() for cls in dialect_ops()]
            hint = did_you_mean(name if "." in name else f"onnx.{name}", known)
            start = max(self._text.rfind(name, 0, self.pos), 0)
            self.raise_error(f"unknown op {name}{hint}", start)
        return cls

    def _register_ssa_definition(self, name: str, values: Sequence[SSAValue], span: Span) -> None:
        if name in self.ssa_values:
            self.raise_error(f"%{name} is already defined", span)
        self.ssa_values[name] = tuple(values)
        if name[0] == '"':
            name = unquote(MLIRToken(MLIRTokenKind.PERCENT_IDENT, span), skip=1)
        elif name.isdigit():
            return
        for value in values:
            set_name(value, name)

    def resolve_operand(
        self, operand: UnresolvedOperand, type: AttributeInvT
    ) -> SSAValue[AttributeInvT]:
        self._defined(operand)
        return super().resolve_operand(operand, type)

    def _defined(self, operand: UnresolvedOperand) -> SSAValue:
        values = self.ssa_values.get(operand.operand_name, ())
        if operand.index >= len(values):
            self.raise_error(f"%{operand.operand_name} is not defined above", operand.span)
        return values[operand.index]

    def operand_follows(self) -> bool:
        """Whether a value follows on this line; one on the next line is another op's result."""
        if self._current_token.kind is not MLIRTokenKind.PERCENT_IDENT:
            return False
        line = self._text.rfind("\n", 0, self.pos) + 1
        return bool(self._text[line : self.pos].strip())

    def value(self) -> SSAValue:
        return self._defined(self.parse_unresolved_operand("expected a value, such as %x"))

    def value_type(self) -> ValueType:
        # Models repeat a few types thousands of times.
        match = _SIMPLE_TYPE.match(self._text, self.pos)
        if match and match[0] in self._types:
            self._resume_from(match.end())
            return self._types[match[0]]
        kind = read_type(Tokens(self))
        if match and isinstance(kind, TensorType) and kind.sharding is None:
            self._types[match[0]] = kind
        return kind

    def symbol_name(self) -> str:
        if self._current_token.kind is not MLIRTokenKind.AT_IDENT:
            self.raise_error("expected a name, such as @main")
        token = self._consume_token()
        return unquote(token, skip=1) if token.text[1] == '"' else token.text[1:]

    def body(self, arguments: Sequence[Parser.Argument]) -> Region:
        self._depth += 1
        if self._depth > MAX_NESTING:
            self.raise_error(f"regions are nested more than {MAX_NESTING} deep")
        region = self.parse_region(arguments)
        self._depth -= 1
        return region


class ModuleParser(GenericParser):
    """Adds the usual form of an op: `%y = onnx.Op %a, none, %c {name = value} : type`."""

    def parse_op_of(self, cls: type[OpT]) -> OpT:
        tokens = Tokens(self)
        if cls is GraphOp:
            return cast("OpT", self._graph(tokens))
        if cls is ReturnOp:
            return cast("OpT", self._return(tokens))
        if cls is CustomOp:
            token, kind = tokens.token, tokens.string()
            if "::" not in kind:
                tokens.fail('expected "domain::Name"', token)
            cls = cast("type[OpT]", op_class(kind))
        return self._op(cls, tokens)

    def _op(self, cls: type[OpT], tokens: Tokens) -> OpT:
        weight = read_weight(tokens) if cls is ConstantOp else None
        inputs: list[SSAValue | None] = []
        more = self.operand_follows() or tokens.token.text == "none"
        while more:
            inputs.append(None if tokens.accept("none") else self.value())
            more = tokens.accept(",")
        attributes = read_mapping(tokens) if tokens.token.text == "{" else {}
        types: list[ValueType] = []
        while tokens.accept("," if types else ":"):
            types.append(self.value_type())
        if not types and any(not p.optional and not p.variadic for p in cls.signature().results):
            tokens.fail("expected ':' and the result types")
        if weight is not None:
            attributes["value"] = weight(types[0] if isinstance(types[0], TensorType) else None)
        regions: dict[str, Region] = {}
        while tokens.accept("region"):
            name = tokens.key()
            regions[name] = self.body(self._arguments(tokens))
        return cls.make(inputs, types, attributes, regions)

    def _arguments(self, tokens: Tokens) -> list[Parser.Argument]:
        def argument() -> Parser.Argument:
            if tokens.token.kind is not MLIRTokenKind.PERCENT_IDENT:
                tokens.fail("expected an argument, such as %x: f32[B, 8]")
            name = tokens.advance().span
            tokens.expect(":")
            return Parser.Argument(name, self.value_type())

        return tokens.sequence("()", argument)

    def _graph(self, tokens: Tokens) -> GraphOp:
        name, arguments = self.symbol_name(), self._arguments(tokens)
        attributes = read_mapping(tokens) if tokens.accept("attributes") else {}
        graph = GraphOp.create(regions=[self.body(arguments)])
        for key, value in {"sym_name": name, **attributes}.items():
            graph.set_attr(key, value)
        return graph

    def _return(self, tokens: Tokens) -> ReturnOp:
        values: list[SSAValue] = []
        names: list[str] = []
        types: list[ValueType] = []
        more = tokens.token.kind is MLIRTokenKind.PERCENT_IDENT
        while more:
            value = self.value()
            implied = name_of(value) or f"output_{len(values)}"
            names.append(tokens.string() if tokens.accept("as") else implied)
            types.append(self.value_type() if tokens.accept(":") else value_type(value))
            values.append(value)
            more = tokens.accept(",")
        return ReturnOp.of(values, names, types)


def parse_module(
    text: str, file: str = "<text>", *, folder: Path | None = None, first_line: int = 1
) -> ModuleOp:
    """Parse without verifying. Relative weight paths start at `folder`."""
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return ModuleParser(text, file, (folder or Path.cwd()).absolute(), first_line).parse()
