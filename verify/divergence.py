"""After a failed verification: the first pass and value that diverge, and a reproducer."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp

from ..base.errors import MeshwrightError
from ..passes.sharding.stage import without_shardings
from ..rewrite.passes import Pass, Session
from ..runtime.archive import write_arrays
from ..runtime.plan import Plan
from .lockstep import Lockstep
from .outcome import Failure
from .probing import temporary_plan
from .reproducer import pass_flags, write_reproducer
from .tracked import TrackedModule


def explain(
    replay: TrackedModule, passes: Sequence[tuple[Pass, Session]], target: str, failure: Failure
) -> list[str]:
    """Run the passes on `replay` one at a time, on the feeds that failed. Returns lines to show."""
    search = _DivergenceSearch(replay, failure)
    if not search.agrees(replay.module, "onnx"):
        lines = ["the model already differs when it is read and written without passes"]
        return [*lines, search.reproducer(replay.module, [])]
    for instance, used in passes:
        before = replay.module.clone()
        replay.apply(instance, used.settings())
        if not search.agrees(replay.module, "onnx"):
            lines = [f"first pass that diverges: {instance.name}"]
            with suppress(MeshwrightError):  # The pass may have left a model that does not run.
                lines += search.first_value(before, replay.module)
            return [*lines, search.reproducer(before, pass_flags(instance, used))]
    if search.agrees(replay.module, target):
        return ["compiling again gives a model that agrees, so the files are not what was compiled"]
    lines = [f"every pass agrees; the lowering for --target {target} diverges"]
    return [*lines, search.reproducer(replay.module, [f"--target={target}"])]


@dataclass(frozen=True)
class _DivergenceSearch:
    model: TrackedModule
    failure: Failure

    def agrees(self, module: ModuleOp, target: str) -> bool:
        with self._plan(module, target) as plan:
            return self.failure.passes(plan)

    def first_value(self, before: ModuleOp, after: ModuleOp) -> list[str]:
        with self._plan(before) as old, self._plan(after) as new:
            if old.trains:
                return []
            with Lockstep(new, old) as lockstep:
                fault = lockstep.first_fault(self.failure.feeds)
        if fault is None:
            return []
        made_by = f"{fault.op}, " if fault.op else ""
        return [f"first value that diverges: {fault.name} ({made_by}error {fault.error:.1e})"]

    def reproducer(self, module: ModuleOp, flags: list[str]) -> str:
        folder = Path(tempfile.mkdtemp(prefix="meshwright-reproducer-"))
        feeds, tolerance = folder / "feeds.npz", self.failure.tolerance
        write_arrays(feeds, self.failure.feeds)
        checks = ["--verify", f"--inputs={feeds}"]
        checks += [] if tolerance is None else [f"--tolerance={tolerance:g}"]
        output = f"--output={folder / 'out' / 'model.onnx'}"
        return write_reproducer(folder, module, self.model, [*flags, *checks, output])

    def _plan(self, module: ModuleOp, target: str = "onnx") -> AbstractContextManager[Plan]:
        return temporary_plan(without_shardings(module.clone()), self.model.files, target)
