"""The short syntax of ops: `%y = onnx.Op %a, none, %c {name = value} : type`."""

from __future__ import annotations

from typing import TypeVar, cast

from xdsl.ir import Region, SSAValue
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.mlir_lexer import MLIRTokenKind

from ...base.strings import quote
from ...base.weights import Weight
from ...dialects.tensor.standard import ConstantOp, CustomOp
from ..graph import GraphOp, ReturnOp
from ..op import Op
from ..types import UNKNOWN, TensorType, ValueType, type_of, value_type
from ..values import ValueAttr, name_of
from .grammar import Grammar
from .literals import format_key, format_mapping, format_type, format_weight
from .parser import ModuleParser
from .printer import ModulePrinter

OpT = TypeVar("OpT", bound=Op)
GraphT = TypeVar("GraphT", bound=GraphOp)


def print_op(op: Op, printer: Printer) -> None:
    out, attributes = ModulePrinter.around(printer), op.attrs
    text = f" {quote(op.kind)}" if isinstance(op, CustomOp) else ""
    if isinstance(op, ConstantOp) and isinstance(attributes.get("value"), Weight):
        weight, kind = attributes.pop("value"), type_of(op.results[0]) if op.results else UNKNOWN
        implied = (weight.dtype, weight.shape) == (kind.dtype, kind.shape)
        text += " " + format_weight(weight, out.folder, typed=not implied)
    if op.operands:
        text += " " + ", ".join("none" if v is None else out.reference(v) for v in op.inputs)
    if attributes:
        text += " " + format_mapping(dict(sorted(attributes.items())), out.folder)
    if op.results:
        text += " : " + ", ".join(format_type(value_type(result)) for result in op.results)
    printer.print_string(text)
    for name, region in op.named_regions.items():
        printer.print_string(f" region {format_key(name)}")
        _print_arguments(region, out)
        _print_body(region, out)


def parse_op(cls: type[OpT], parser: Parser) -> OpT:
    assert isinstance(parser, ModuleParser)
    grammar = Grammar(parser)
    kind = None
    if issubclass(cls, CustomOp):
        token, kind = grammar.token, grammar.string()
        if "::" not in kind:
            grammar.fail('expected "domain::Name"', token)
    weight = grammar.deferred_weight() if issubclass(cls, ConstantOp) else None
    inputs: list[SSAValue | None] = []
    more = parser.operand_follows() or grammar.token.text == "none"
    while more:
        inputs.append(None if grammar.accept("none") else parser.value())
        more = grammar.accept(",")
    attributes = grammar.mapping() if grammar.token.text == "{" else {}
    types: list[ValueType] = []
    while grammar.accept("," if types else ":"):
        types.append(parser.value_type())
    if not types and any(not p.optional and not p.variadic for p in cls.signature().results):
        grammar.fail("expected ':' and the result types")
    if weight is not None:
        attributes["value"] = weight(types[0] if isinstance(types[0], TensorType) else None)
    regions: dict[str, Region] = {}
    while grammar.accept("region"):
        name = grammar.key()
        regions[name] = parser.body(_parse_arguments(parser))
    op = cls.make(inputs, types, attributes, regions)
    if kind is not None:
        op.properties["kind"] = ValueAttr(kind)
    return op


def _print_arguments(region: Region, out: ModulePrinter) -> None:
    words = [f"{out.reference(a)}: {format_type(value_type(a))}" for a in region.block.args]
    line = ", ".join(words)
    if len(line) > 100:
        line = ",".join(f"\n    {word}" for word in words)
    out.print_string(f"({line})")


def _print_body(region: Region, out: ModulePrinter) -> None:
    out.print_string(" ")
    out.print_region(region, print_entry_block_args=False, print_empty_block=False)


def _parse_arguments(parser: ModuleParser) -> list[Parser.Argument]:
    grammar = Grammar(parser)

    def argument() -> Parser.Argument:
        if grammar.token.kind is not MLIRTokenKind.PERCENT_IDENT:
            grammar.fail("expected an argument, such as %x: f32[B, 8]")
        name = grammar.advance().span
        grammar.expect(":")
        return Parser.Argument(name, parser.value_type())

    return grammar.sequence("()", argument)


def print_graph(graph: GraphOp, printer: Printer) -> None:
    out, attributes = ModulePrinter.around(printer), graph.attrs
    out.print_string(f" @{format_key(attributes.pop('sym_name', 'main'))}")
    _print_arguments(graph.regions[0], out)
    if attributes:
        text = format_mapping(dict(sorted(attributes.items())), out.folder)
        out.print_string(f" attributes {text}")
    _print_body(graph.regions[0], out)


def parse_graph(cls: type[GraphT], parser: Parser) -> GraphT:
    assert isinstance(parser, ModuleParser)
    grammar, name = Grammar(parser), parser.symbol_name()
    arguments = _parse_arguments(parser)
    attributes = grammar.mapping() if grammar.accept("attributes") else {}
    graph = cls.create(regions=[parser.body(arguments)])
    for key, value in {"sym_name": name, **attributes}.items():
        graph.set_attr(key, value)
    return graph


def print_return(op: ReturnOp, printer: Printer) -> None:
    out = ModulePrinter.around(printer)
    words: list[str] = []
    for index, (value, name, kind) in enumerate(zip(op.operands, op.names, op.types, strict=True)):
        word = out.reference(value)
        if name != (out.names[value] or f"output_{index}"):
            word += f" as {quote(name)}"
        words.append(word + ("" if kind == value.type else f" : {format_type(kind)}"))
    out.print_string(" " * bool(words) + ", ".join(words))


def parse_return(parser: Parser) -> tuple[list[SSAValue], list[str], list[ValueType]]:
    module_parser, grammar = cast("ModuleParser", parser), Grammar(parser)
    values: list[SSAValue] = []
    names: list[str] = []
    types: list[ValueType] = []
    more = grammar.token.kind is MLIRTokenKind.PERCENT_IDENT
    while more:
        value = module_parser.value()
        implied = name_of(value) or f"output_{len(values)}"
        names.append(grammar.string() if grammar.accept("as") else implied)
        types.append(module_parser.value_type() if grammar.accept(":") else value_type(value))
        values.append(value)
        more = grammar.accept(",")
    return values, names, types
