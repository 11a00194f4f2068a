"""Writes a whole model: its first graph, the further graphs that it links, and its companions."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..base.companions import TOKENIZER
from ..base.errors import Diagnostic, Place
from ..base.marks import mark_of_plan, mark_of_text
from ..base.plan import Marks
from ..base.staging import StagingFolder
from .companions import Companions
from .plan import Links, describe, needs_plan
from .plan_writer import PlanWriter
from .side_file import Progress, SideFileLayout, write_side_files


@dataclass(frozen=True)
class ModelWriter:
    """Nothing is written until `write`, which adds its warnings to `diagnostics`."""

    first: PlanWriter
    further: Mapping[str, PlanWriter]
    home: Path | None
    """The folder with the tokenizer."""
    diagnostics: list[Diagnostic]

    def preview(self) -> dict[str, Any]:
        """The plan, and the size of each side file, without reading a weight."""
        companions = self._companions()
        plan = self.first.plan(self._links(companions.names() if companions else ()))
        writers = (self.first, *self.further.values())
        files = (layout.side_file for writer in writers for layout in writer.layouts())
        return plan | {"bytes": {file.name: file.size for file in files if file.offsets}}

    def write(self, stage: StagingFolder, progress: Progress | None = None) -> str:
        """Return the name of the file to run: the plan if there is one, or else the model."""
        companions = self._companions()
        contents = companions.read(self.diagnostics) if companions else {}
        for name, content in contents.items():
            stage.add(self._beside(name)).write_bytes(content)
        side_files: dict[Path, SideFileLayout] = {}
        for writer in (self.first, *self.further.values()):
            side_files |= writer.reserve(stage)
        side_marks = write_side_files(side_files, progress)
        graphs: dict[str, str] = {}
        for name, writer in self.further.items():
            ranks = writer.write_models(stage, side_marks, marked=True)
            writer.write_plan(stage, ranks, Links(), Marks([]))
            graphs[name] = mark_of_plan(mark for _, mark in ranks)
        ranks = self.first.write_models(stage, side_marks, marked=self._has_plan)
        if not self._has_plan:
            return self.first.output.name
        files = {TOKENIZER: mark_of_text(contents[TOKENIZER])} if TOKENIZER in contents else {}
        self.first.write_plan(stage, ranks, self._links(contents), Marks([], graphs, files))
        if (output := self.first.output).name not in stage.names and output.is_file():
            message = (
                f"stays as it was, since each rank has its own file; run {self.first.plan_name}"
            )
            self.diagnostics.append(Diagnostic("warning", message, Place(str(output))))
        return self.first.plan_name

    @property
    def _has_plan(self) -> bool:
        return needs_plan(self.first.graph)

    def _companions(self) -> Companions | None:
        roles, _ = describe(self.first.programs)
        if self.home is None or not self._has_plan or roles is None:
            return None
        return Companions(self.home, as_transformers=self.first.graph.roles is not None)

    def _links(self, companions: Iterable[str]) -> Links:
        graphs = {name: writer.plan_name for name, writer in self.further.items()}
        return Links(graphs or None, {name: self._beside(name) for name in companions} or None)

    def _beside(self, name: str) -> str:
        """The stem lets several models share a folder."""
        return f"{self.first.output.stem}.{name}"
