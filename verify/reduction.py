"""Shrinks a module for as long as it keeps a fault, by delta debugging."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ..base.errors import MeshwrightError
from ..ir.graph import ReturnOp, graphs, walk
from ..ir.text import print_module
from ..ir.verifier import verify
from .shrinking import EDITS, Edit, repair


def count_ops(module: ModuleOp) -> int:
    return sum(not isinstance(op, ReturnOp) for graph in graphs(module) for op in walk(graph.block))


class Reducer:
    """`module` is always the smallest one found so far for which `fails` holds."""

    def __init__(self, module: ModuleOp, fails: Callable[[ModuleOp], bool]) -> None:
        self.module, self._fails = module, fails
        self._tried = {hash(print_module(module))}

    def run(self) -> ModuleOp:
        """One kind of edit can open the way for another, so they repeat until none helps."""
        before = None
        while before is not self.module:
            before = self.module
            for edit in EDITS:
                self._apply(edit)
        return self.module

    def _apply(self, edit: Edit[Any]) -> None:
        """Edit all targets at once, then each half, each quarter, and so on."""
        size = len(edit.targets(self.module))
        while size:
            end = len(edit.targets(self.module))
            while end > 0:
                self._try(edit, slice(max(end - size, 0), end))
                end = min(end - size, len(edit.targets(self.module)))
            size = 0 if size == 1 else (min(size, len(edit.targets(self.module))) + 1) // 2

    def _try(self, edit: Edit[Any], chosen: slice) -> None:
        candidate = self.module.clone()
        for target in reversed(edit.targets(candidate)[chosen]):
            edit.apply(target)
        for graph in graphs(candidate):
            repair(graph)
        if not graphs(candidate) or not all(g.terminator.operands for g in graphs(candidate)):
            return
        try:
            verify(candidate, from_text=True)
        except MeshwrightError:
            return
        if (key := hash(print_module(candidate))) not in self._tried:
            self._tried.add(key)
            if self._fails(candidate):
                self.module = candidate
