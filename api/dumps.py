"""Shows the IR between the passes: on standard error, as differences, or in a folder."""

from __future__ import annotations

import sys
from argparse import Namespace
from contextlib import suppress
from difflib import unified_diff
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ..base.outputs import Outputs
from ..ir.graph import GraphOp
from ..ir.text import print_module
from ..lowering.saving import save_text
from .model import Model


def text_style(flags: Namespace) -> dict[str, Any]:
    return {
        "generic": flags.print_generic,
        "locations": not flags.no_locations,
        "lines": flags.print_debuginfo,
    }


class Dumps:
    def __init__(self, flags: Namespace, model: Model, outputs: Outputs) -> None:
        self._flags, self._model, self._outputs = flags, model, outputs
        self._style = text_style(flags)
        self._compares = flags.print_ir_after_change or flags.print_ir_diff
        others = flags.print_ir_before or flags.print_ir_before_all or flags.print_ir_after_failure
        # A flag that says how to dump, with none that says when, means after every step.
        is_implied = self._compares or (flags.print_ir_tree_dir is not None and not others)
        self._after_all = flags.print_ir_after_all or (is_implied and not flags.print_ir_after)
        self.is_active = bool(self._after_all or flags.print_ir_after or others)
        self._started: dict[str, None] = {}
        self._ended: dict[str, None] = {}
        self._previous = ""
        """The text of the last dump, or at the start of the pass if that is later."""
        self._files = 0

    def before(self, name: str) -> None:
        self._started[name] = None
        if self._compares:
            self._previous = self._text(self._model.module)
        if self._flags.print_ir_before_all or name in self._flags.print_ir_before:
            self._dump(f"Before {name}", self._model.module)

    def after(self, name: str, graph: GraphOp | None = None) -> None:
        """`graph` is given after a stage, and may be a copy that the pass works on."""
        self._ended[name] = None
        if not (self._after_all or name in self._flags.print_ir_after):
            return
        module = self._model.module
        if graph is not None:
            parent = graph.parent_op()
            module = parent if isinstance(parent, ModuleOp) else ModuleOp([graph.clone()])
        difference = None
        if self._compares:
            old, self._previous = self._previous, self._text(module)
            if old == self._previous:
                return
            if self._flags.print_ir_diff:
                sides = old.splitlines(True), self._previous.splitlines(True)
                difference = "".join(unified_diff(*sides, f"before {name}", f"after {name}"))
        self._dump(f"After {name}", module, difference)

    def failed(self, name: str) -> None:
        if self._flags.print_ir_after_failure:
            with suppress(Exception):  # Half-made IR may not print, and must not hide the error.
                self._dump(f"After {name} Failed", self._model.module)

    def warn_of_unknown_names(self) -> None:
        for when, ran in (("before", self._started), ("after", self._ended)):
            for name in sorted({*getattr(self._flags, f"print_ir_{when}")} - {*ran}):
                fault = f'no "{name}" ran (these did: {", ".join(ran) or "none"})'
                print(f"opt-tool: warning: --print-ir-{when}: {fault}", file=sys.stderr)

    def _text(self, module: ModuleOp) -> str:
        return print_module(module, **self._style)

    def _dump(self, title: str, module: ModuleOp, difference: str | None = None) -> None:
        if (folder := self._flags.print_ir_tree_dir) is not None:
            path = folder / f"{self._files:02}_{title.lower().replace(' ', '_')}.mlir"
            self._outputs.claim(path, "--print-ir-tree-dir")
            save_text(module, path, self._model.files, flush=False, **self._style)
            self._files += 1
        if folder is None or difference is not None:
            text = self._text(module) if difference is None else difference
            print(f"// -----// IR Dump {title} //----- //\n{text}", file=sys.stderr, flush=True)
