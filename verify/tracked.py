"""A module with its source and the passes that ran on it, so that they can be run again."""

from __future__ import annotations

import copy
from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import replace

from xdsl.dialects.builtin import ModuleOp

from ..base.errors import Diagnostic, MeshwrightError, Place
from ..dialects.tensor.factors.described import define_described_ops
from ..frontend.sources import Source
from ..ir.graph import graphs
from ..ir.verifier import verify
from ..ir.weight_files import WeightFiles
from ..rewrite.passes import Pass, Session
from .host import ModelHost


class TrackedModule:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.warnings: list[Diagnostic] = []
        """What reading the source had to say."""
        with self.placing_errors():
            self.module: ModuleOp = source.read(self.warnings)
        self.files = WeightFiles(self.module)
        self.history: list[tuple[Pass, Session]] = []
        """The passes that have run, with their settings."""
        self.snapshots: dict[int, ModuleOp] = {}
        """The module before and after each lossy pass, by the number of passes that had run."""
        self._unfinished: str | None = None

    def rewound(self, count: int) -> TrackedModule:
        """Another one, as this was after `count` passes: none, or as many as a snapshot has."""
        other = copy.copy(self)
        other.module = self.snapshots[count].clone() if count else self.source.read()
        other.history, other.snapshots = [], {}
        return other

    def apply(self, instance: Pass, session: Session) -> None:
        """Run one pass, and check what it leaves."""
        self.check_usable()
        define_described_ops()  # A plugin may have been loaded since the model was.
        if instance.lossy and self.history:
            self.snapshots[len(self.history)] = self.module.clone()
        self.history.append((instance, session))
        session.host = ModelHost(self.source, self.files)
        self._unfinished = instance.name
        for graph in graphs(self.module):
            graph.estimate = None
        with self.placing_errors():
            if instance.needs_whole_model and _has_unscheduled_stages(self.module):
                from ..passes.pp_shard.joining import apply_to_whole

                apply_to_whole(instance, self.module, session)
            else:
                instance.apply(session, self.module)
            try:
                verify(self.module)
            except MeshwrightError as error:
                message = f"{instance.name} left invalid IR: {error.message}"
                raise MeshwrightError(message, error.place) from None
        if instance.lossy:
            self.snapshots[len(self.history)] = self.module.clone()
        self._unfinished = None

    def check_usable(self) -> None:
        self.files.check_unchanged()
        if self._unfinished is not None:
            fault = f"{self._unfinished} failed and may have left half its work"
            raise MeshwrightError(f"{fault}; load the model again", Place(self.source.name))

    def placed(self, diagnostic: Diagnostic) -> Diagnostic:
        """The diagnostic, with the source's name where it has no file."""
        place = replace(diagnostic.place, file=diagnostic.place.file or self.source.name)
        return replace(diagnostic, place=place)

    @contextmanager
    def placing_errors(self) -> Generator[None]:
        try:
            yield
        except MeshwrightError as error:
            error.place = self.placed(error.diagnostic).place
            raise


def _has_unscheduled_stages(module: ModuleOp) -> bool:
    return any(graph.stage is not None and graph.memory is None for graph in graphs(module))
