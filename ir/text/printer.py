"""Prints a module, in the usual form or in MLIR's generic one."""

from __future__ import annotations

import io
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Final

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, Region, SSAValue
from xdsl.printer import Printer

from ...base.strings import quote
from ...base.weights import Weight
from ..core_ops import ConstantOp, CustomOp
from ..graph import GraphOp, ReturnOp
from ..literals import format_mapping, format_weight
from ..locations import Origin, origin_of
from ..names import name_of
from ..notes import NOTES, Notes, NotesAttr
from ..op import Op
from ..tokens import format_key
from ..types import UNKNOWN, format_type, type_of, value_type
from ..weight_files import format_stamps, stamps_attribute

_BARE_NAME: Final = re.compile(r"[A-Za-z$._][A-Za-z0-9$._-]*")
_ESCAPED_BYTES: Final = re.compile(r"\\[89A-F]|\\.*[^\x00-\x7f]|[^\x00-\x7f].*\\")


class ModulePrinter(Printer):
    """Keeps the model's names, in quotes where MLIR would not take them: `%"/encoder/Add"`."""

    def __init__(self, folder: Path | None, locations: bool, lines: bool, **options: Any) -> None:
        super().__init__(**options)
        self.folder, self.locations, self.lines = folder, locations, lines
        self.names: dict[SSAValue, str | None] = {}
        self._references: dict[SSAValue, str] = {}
        self._taken: dict[str, int] = {}
        self._numbered = 0

    def reference(self, value: SSAValue) -> str:
        if value not in self._references:
            name = base = self._name_for(value)
            while base is not None and name in self._taken:
                self._taken[base] += 1
                name = f"{base}_{self._taken[base]}"
            if name is None:
                text, self._numbered = str(self._numbered), self._numbered + 1
            else:
                text, self._taken[name] = name if _BARE_NAME.fullmatch(name) else quote(name), 0
            self.names[value], self._references[value] = name, f"%{text}"
        return self._references[value]

    def _name_for(self, value: SSAValue) -> str | None:
        return name_of(value)

    def print_ssa_value(self, value: SSAValue) -> str:
        text = self.reference(value)
        self.print_string(text)
        return text[1:]

    def enter_scope(self) -> None:
        super().enter_scope()
        self._taken, self._numbered = {}, 0

    def print_op(self, op: Operation) -> None:
        if not isinstance(op, Op):
            super().print_op(op)
            return
        self._print_results(op)
        if isinstance(op, GraphOp):
            self.enter_scope()
        origin = Origin()
        if self.locations:
            origin = origin_of(op.location) if self.lines else Origin(op.node_name or "")
        self._print_after_results(op, origin)
        if isinstance(op, GraphOp):
            self.exit_scope()

    def _print_after_results(self, op: Op, origin: Origin) -> None:
        self.print_string(op.spelling())
        if isinstance(op, GraphOp):
            self._print_graph(op)
        elif isinstance(op, ReturnOp):
            self._print_return(op)
        else:
            self._print_usual(op)
        if text := str(origin):
            self.print_string(f" loc({text})")

    def _print_usual(self, op: Op) -> None:
        attributes = op.attrs
        text = f" {quote(op.kind)}" if isinstance(op, CustomOp) else ""
        if isinstance(op, ConstantOp) and isinstance(attributes.get("value"), Weight):
            weight = attributes.pop("value")
            kind = type_of(op.results[0]) if op.results else UNKNOWN
            implied = (weight.dtype, weight.shape) == (kind.dtype, kind.shape)
            text += " " + format_weight(weight, self.folder, typed=not implied)
        if op.operands:
            text += " " + ", ".join("none" if v is None else self.reference(v) for v in op.inputs)
        if attributes:
            text += " " + format_mapping(dict(sorted(attributes.items())), self.folder)
        if op.results:
            text += " : " + ", ".join(format_type(value_type(result)) for result in op.results)
        self.print_string(text)
        for name, region in op.named_regions.items():
            self.print_string(f" region {format_key(name)}")
            self._print_arguments(region)
            self._print_body(region)

    def _print_graph(self, graph: GraphOp) -> None:
        attributes = graph.attrs
        self.print_string(f" @{format_key(attributes.pop('sym_name', 'main'))}")
        self._print_arguments(graph.regions[0])
        if attributes:
            text = format_mapping(dict(sorted(attributes.items())), self.folder)
            self.print_string(f" attributes {text}")
        self._print_body(graph.regions[0])

    def _print_return(self, op: ReturnOp) -> None:
        words: list[str] = []
        outputs = zip(op.operands, op.names, op.types, strict=True)
        for index, (value, name, kind) in enumerate(outputs):
            word = self.reference(value)
            if name != (self.names[value] or f"output_{index}"):
                word += f" as {quote(name)}"
            words.append(word + ("" if kind == value.type else f" : {format_type(kind)}"))
        self.print_string(" " * bool(words) + ", ".join(words))

    def _print_arguments(self, region: Region) -> None:
        words = [f"{self.reference(a)}: {format_type(value_type(a))}" for a in region.block.args]
        line = ", ".join(words)
        if len(line) > 100:
            line = ",".join(f"\n    {word}" for word in words)
        self.print_string(f"({line})")

    def _print_body(self, region: Region) -> None:
        self.print_string(" ")
        self.print_region(region, print_entry_block_args=False, print_empty_block=False)


class GenericPrinter(ModulePrinter):
    """Prints what MLIR and xDSL read: registered op names, plain value names, and `Notes`."""

    def _name_for(self, value: SSAValue) -> str | None:
        name = name_of(value)
        # A hint that starts with `$` would be taken for one of our names in hex.
        return name if name and name[0] != "$" and _BARE_NAME.fullmatch(name) else None

    def _print_after_results(self, op: Op, origin: Origin) -> None:
        self.print_string(quote(op.name))
        self.print_operands(op.operands)
        if op.properties:
            self.print_string(" ")
            with self.in_angle_brackets():
                self.print_attr_dict(op.properties)
        self.print_regions(op.regions)
        notes = Notes.of(op, origin)
        self.print_op_attributes(
            op.attributes | ({NOTES: NotesAttr(notes)} if notes != Notes() else {})
        )
        self.print_string(" : ")
        self.print_operation_type(op)
        # xDSL refuses a location whose strings have both escapes and bytes outside ASCII.
        if (text := str(origin)) and not _ESCAPED_BYTES.search(text):
            self.print_string(f" loc({text})")


def print_module(
    module: ModuleOp,
    *,
    folder: Path | None = None,
    generic: bool = False,
    locations: bool = True,
    lines: bool = False,
    fingerprints: Mapping[Path, str | None] | None = None,
) -> str:
    """The module as text. Weight files below `folder` are named relative to it.

    With `lines`, locations have the source's file and line too. `fingerprints` are those of the
    weight files, for which the text is then stamped.
    """
    stream = io.StringIO()
    if generic:
        printer = GenericPrinter(folder, locations, lines, stream=stream, print_generic_format=True)
        printer.print_string(f"{quote(module.name)}()")
        printer.print_regions(module.regions)
        printer.print_op_attributes(stamps_attribute(fingerprints or {}))
        return f"{stream.getvalue()} : () -> ()\n"
    printer = ModulePrinter(folder, locations, lines, stream=stream)
    for op in module.ops:
        printer.print_op(op)
        printer.print_string("\n")
    return stream.getvalue() + format_stamps(fingerprints or {}, folder)
