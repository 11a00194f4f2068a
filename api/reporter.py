"""Connects `--report` to a compilation, at no cost when no report is asked for."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp

from ..base.errors import Diagnostic
from ..rewrite.passes import Session


class Reporter:
    def __init__(self, path: Path | None, module: ModuleOp, session: Session) -> None:
        self.module, self.session, self.record = module, session, None
        if path is not None:
            from .report.record import Recorder

            self.record = Recorder()
            self.record.start(module)

    def running(self, name: str) -> AbstractContextManager[None]:
        return (
            self.record.running(name, self.module, self.session) if self.record else nullcontext()
        )

    def render(self, source: str, diagnostics: Sequence[Diagnostic]) -> str | None:
        """The page, for the module as the passes have left it."""
        if self.record is None:
            return None
        from .report.page import render_report

        self.record.finish(self.module)
        return render_report(Path(source).name, self.record, self.session, diagnostics)
