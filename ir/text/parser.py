"""Parses a module. The usual form of an op is `%y = onnx.Op %a, none, %c {name = value} : type`."""

from __future__ import annotations

from pathlib import Path
from typing import cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Region, SSAValue
from xdsl.parser import Parser
from xdsl.utils.mlir_lexer import MLIRTokenKind

from ..core_ops import ConstantOp, CustomOp
from ..graph import GraphOp, ReturnOp
from ..literal_reader import read_mapping, read_weight
from ..lookup import op_class
from ..names import name_of
from ..op import OpT
from ..tokens import Tokens
from ..types import TensorType, ValueType, value_type
from .generic_parser import GenericParser


class ModuleParser(GenericParser):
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
