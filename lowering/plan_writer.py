"""Writes the ranks of one graph, or of all stages of a pipeline, and the plan that ties them."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Final

from msgspec import structs, to_builtins

from ..base.plan import Marks
from ..base.staging import StagingFolder
from .onnx_writer import OnnxWriter, RankLayout
from .plan import Links, make_plan
from .side_file import SideFileLayout

PLAN_SUFFIX: Final = ".plan.json"


class PlanWriter:
    def __init__(self, writers: Sequence[OnnxWriter]) -> None:
        self._writers = writers
        self.programs = {writer.graph: writer.program for writer in writers}
        self.graph, self.output = writers[0].graph, writers[0].output
        self.plan_name = self.output.stem + PLAN_SUFFIX

    def layouts(self) -> Iterator[RankLayout]:
        return (layout for writer in self._writers for layout in writer.layouts())

    def plan(self, links: Links) -> dict[str, Any]:
        """The plan as it would be if no two ranks shared a model."""
        return make_plan(self.programs, [each.name for each in self.layouts()], links)

    def reserve(self, stage: StagingFolder) -> dict[Path, SideFileLayout]:
        """Claim every name before anything is written, and return the side files to write."""
        side_files: dict[Path, SideFileLayout] = {}
        stage.remove(self.plan_name)
        for layout in self.layouts():
            side_file = layout.side_file
            if side_file.offsets and stage.folder / side_file.name not in side_files:
                side_files[stage.add(side_file.name)] = side_file
            # An old model that no new one replaces would be left with the wrong side file.
            stage.remove(layout.name)
        return side_files

    def write_models(
        self, stage: StagingFolder, side_marks: Mapping[Path, str], *, marked: bool
    ) -> list[tuple[str, str]]:
        """Return each rank's file and mark."""
        written = (
            writer.write_models(stage, side_marks, marked=marked) for writer in self._writers
        )
        return [rank for ranks in written for rank in ranks]

    def write_plan(
        self, stage: StagingFolder, ranks: list[tuple[str, str]], links: Links, linked: Marks
    ) -> None:
        """`linked` has the marks of what `links` names."""
        plan = make_plan(self.programs, [name for name, _ in ranks], links)
        target = "tensorrt" if self._writers[0].target.builds_with_tensorrt else None
        marks = structs.replace(linked, ranks=[mark for _, mark in ranks], target=target)
        plan["marks"] = to_builtins(marks)
        stage.add(self.plan_name).write_text(format_plan(plan), "utf-8")


def format_plan(plan: Mapping[str, Any]) -> str:
    """JSON with a line for each key, and for each entry of a table."""

    def compact(value: Any) -> str:
        return json.dumps(value, ensure_ascii=False)

    def rows(value: Any) -> str:
        if not (text := compact(value)).startswith("[{"):
            return text
        return "[\n" + ",\n".join(f"      {compact(row)}" for row in value) + "\n    ]"

    lines: list[str] = []
    for key, value in plan.items():
        text = compact(value)
        if len(text) > 80 and text[0] == "{":
            entries = (f"    {compact(name)}: {rows(entry)}" for name, entry in value.items())
            text = "{\n" + ",\n".join(entries) + "\n  }"
        lines.append(f"  {compact(key)}: {text}")
    return "{\n" + ",\n".join(lines) + "\n}\n"
