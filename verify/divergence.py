"""After a failed verification: the first pass and value that diverge, and a reproducer."""

from __future__ import annotations

import shlex
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ..base.dtypes import DType
from ..base.errors import MeshwrightError
from ..ir.edit import erase
from ..ir.graph import GraphOp, ReturnOp, graphs
from ..ir.names import name_of
from ..ir.op import Op
from ..ir.query import producer
from ..ir.types import dtype_of
from ..lowering.saving import save_text
from ..passes.sharding.stage import without_shardings
from ..passes.user_rules import UserRules
from ..rewrite.passes import Pass, Session
from ..rewrite.pipeline import format_pass
from ..runtime.archive import write_arrays
from ..runtime.steps import Values
from . import comparison
from .files import Check, VerificationError
from .probing import open_runner, temporary_plan
from .tracked import TrackedModule

_COMPARABLE: Final = (DType.F64, DType.F32, DType.F16, DType.BF16, DType.I64, DType.I32, DType.BOOL)


def explain(model: TrackedModule, target: str, check: Check) -> list[str]:
    """Run the passes again, one at a time, on the feeds that failed. Returns lines to show."""
    replay = TrackedModule(model.source)
    search = _DivergenceSearch(replay, check)
    if not search.agrees(replay.module, "onnx"):
        lines = ["the model already differs when it is read and written without passes"]
        return [*lines, search.reproducer(replay.module, [])]
    for instance, used in model.history:
        before = replay.module.clone()
        replay.apply(instance, used.settings())
        if not search.agrees(replay.module, "onnx"):
            lines = [f"first pass that diverges: {instance.name}"]
            # A memory schedule, for one, does not allow its inner values to become outputs.
            with suppress(MeshwrightError):
                lines += search.first_value(before, replay.module)
            return [*lines, search.reproducer(before, _flags(instance, used))]
    if search.agrees(replay.module, target):
        return ["compiling again gives a model that agrees, so the files are not what was compiled"]
    lines = [f"every pass agrees; the lowering for --target {target} diverges"]
    return [*lines, search.reproducer(replay.module, [f"--target={target}"])]


def _flags(instance: Pass, session: Session) -> list[str]:
    if isinstance(instance, UserRules):
        flags = [f"--rules={each.path.absolute()}" for each in instance.sets]
    else:
        flags = [f"--pass={format_pass(instance)}"]
    flags += [f"--ranks={session.ranks}"] if session.ranks else []
    return flags + [f"--disable-rule={name}" for name in sorted(session.rules.disabled)]


@dataclass(frozen=True)
class _DivergenceSearch:
    model: TrackedModule
    check: Check

    def agrees(self, module: ModuleOp, target: str) -> bool:
        module, files = without_shardings(module.clone()), self.model.files
        with temporary_plan(module, files, target) as plan, open_runner(plan) as runner:
            try:
                self.check.run(runner)
            except VerificationError:
                return False
        return True

    def first_value(self, before: ModuleOp, after: ModuleOp) -> Iterator[str]:
        """Passes keep the names of values, so compare those that also keep their type."""
        if graphs(after)[0].stage is not None:
            return
        old, new = _named(graphs(before)[0]), _named(graphs(after)[0])
        names = [
            name for name, value in new.items() if name in old and old[name].type == value.type
        ]
        if not names:
            return
        expected, actual = (self.values(module, names) for module in (before, after))
        for index, name in enumerate(names):
            key, errors = f"probe {index}", list[float]()
            for rank, values in enumerate(actual):
                want = expected[rank % len(expected)][key]  # New mesh axes vary slowest.
                same = values[key].shape == want.shape
                scale = comparison.scale_of(want)
                errors.append(comparison.difference(values[key], want, scale) if same else 1)
            if (error := comparison.worst(errors)) > self.check.tolerance:
                op = producer(new[name])
                made_by = f"{op.kind}, " if op else ""
                yield f"first value that diverges: {name} ({made_by}error {error:.1e})"
                return

    def values(self, module: ModuleOp, names: Sequence[str]) -> list[Values]:
        """The named values on each rank."""
        module = module.clone()
        graph = graphs(module)[0]
        values, outputs = _named(graph), graph.terminator
        probes = [values[name] for name in names]
        labels = [*outputs.names, *(f"probe {index}" for index in range(len(names)))]
        graph.block.add_op(ReturnOp.of([*outputs.operands, *probes], labels))
        erase(outputs)
        module = without_shardings(module)
        with temporary_plan(module, self.model.files) as plan, open_runner(plan) as runner:
            return list(runner.run_ranks(self.check.sample.feeds).values())

    def reproducer(self, module: ModuleOp, flags: list[str]) -> str:
        folder = Path(tempfile.mkdtemp(prefix="meshwright-reproducer-"))
        text = save_text(module, folder / "input.mlir", self.model.files)
        feeds = folder / "feeds.npz"
        write_arrays(feeds, self.check.sample.feeds)
        checks = ["--verify", f"--inputs={feeds}", f"--tolerance={self.check.tolerance:g}"]
        output = f"--output={folder / 'out' / 'model.onnx'}"
        command = shlex.join(["opt-tool", str(text), *flags, *checks, output])
        (folder / "run.sh").write_text(f"#!/bin/sh\n{command}\n", "utf-8")
        return f"reproducer: sh {shlex.quote(str(folder / 'run.sh'))}"


def _named(graph: GraphOp) -> dict[str, SSAValue]:
    """The computed values that have a name of their own and a type that numpy carries."""
    ops: list[Op] = [op for op in graph.ops if op.operands]
    results = [value for op in ops for value in op.results if dtype_of(value) in _COMPARABLE]
    by_name: dict[str, SSAValue | None] = {}
    for value in results:
        if name := name_of(value):
            by_name[name] = None if name in by_name else value
    return {name: value for name, value in by_name.items() if value is not None}
