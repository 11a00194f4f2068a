"""Prints a module."""

from __future__ import annotations

import io
import re
from pathlib import Path
from typing import Any, Final

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.printer import Printer

from ...base.strings import quote
from ..op import Op
from ..values import name_of

_BARE_NAME: Final = re.compile(r"[A-Za-z$._][A-Za-z0-9$._-]*")


class ModulePrinter(Printer):
    """Keeps the model's names, in quotes where MLIR would not take them: `%"/encoder/Add"`."""

    def __init__(self, folder: Path | None = None, locations: bool = True, **options: Any) -> None:
        super().__init__(**options)
        self.folder, self.locations = folder, locations
        self.names: dict[SSAValue, str | None] = {}
        self._references: dict[SSAValue, str] = {}
        self._taken: dict[str, int] = {}
        self._numbered = 0

    @staticmethod
    def around(printer: Printer) -> ModulePrinter:
        """The printer itself, or for `str(op)` and the like a stand-in on the same stream."""
        return (
            printer if isinstance(printer, ModulePrinter) else ModulePrinter(stream=printer.stream)
        )

    def reference(self, value: SSAValue) -> str:
        if value not in self._references:
            name = base = name_of(value)
            while base is not None and name in self._taken:
                self._taken[base] += 1
                name = f"{base}_{self._taken[base]}"
            if name is None:
                text, self._numbered = str(self._numbered), self._numbered + 1
            else:
                text, self._taken[name] = name if _BARE_NAME.fullmatch(name) else quote(name), 0
            self.names[value], self._references[value] = name, f"%{text}"
        return self._references[value]

    def print_ssa_value(self, value: SSAValue) -> str:
        text = self.reference(value)
        self.print_string(text)
        return text[1:]

    def enter_scope(self) -> None:
        super().enter_scope()
        self._taken, self._numbered = {}, 0

    def print_op(self, op: Operation) -> None:
        super().print_op(op)
        if self.locations and isinstance(op, Op) and op.node_name is not None:
            self.print_string(f" loc({quote(op.node_name)})")


def print_module(
    module: ModuleOp, *, folder: Path | None = None, generic: bool = False, locations: bool = True
) -> str:
    """The module as text. Weight files below `folder` are named relative to it."""
    stream = io.StringIO()
    printer = ModulePrinter(folder, locations, stream=stream, print_generic_format=generic)
    for op in [module] if generic else module.ops:
        printer.print_op(op)
        printer.print_string("\n")
    return stream.getvalue()
