"""Connects verification to a model in the compiler's hands."""

from __future__ import annotations

from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..base.errors import MeshwrightError
from ..ir.graph import graphs
from ..passes.sharding.stage import without_shardings
from ..runtime.plan import Plan
from ..runtime.session import LoadError
from .divergence import explain
from .files import verify_files
from .outcome import Verification, VerificationError
from .probing import temporary_plan
from .running import Reporter
from .samples import Eager, Inputs, has_other_inputs
from .tracked import TrackedModule


@dataclass(frozen=True)
class Verifier:
    """Checks what was made of `model` against the source that it was read from."""

    model: TrackedModule
    target: str = "onnx"
    inputs: Inputs = None
    tolerance: float | None = None
    report: Reporter | None = None
    explains: bool = True
    """Whether a failure has the passes run again, to find the first that diverges."""

    def check(self, entry: Path | None) -> Verification:
        """Check a plan or model, or with None a temporary copy of the model as it is now.

        A failure says where the results first diverge.
        """
        if entry is None:
            module, files = self.model.module.clone(), self.model.files
            with temporary_plan(module, files, self.target, self.model.source) as plan:
                return self.check(plan.path)
        written, source = Plan.read(entry), self.model.source
        notes: tuple[str, ...] = ()
        if source.input_values:
            notes = ("against the source as imported, with the given values for its inputs",)
        elif source.input_shapes and self.inputs is None and source.text is None:
            notes = ("against the source as imported: its file lacks the shapes to make up feeds",)
        elif source.text is None and source.path and source.path.suffix.lower() == ".onnx":
            if any(path.exists() and path.samefile(source.path) for path in written.ranks):
                raise MeshwrightError(f"cannot verify {entry}: it is the source model itself")
            try:
                return self._against(written, Plan.of_model(source.path), is_as_imported=False)
            except LoadError as error:
                notes = (f"against the source as imported, without passes: {error.message}",)
        with self._after(0) as imported:
            try:
                outcome = self._against(written, imported, is_as_imported=True)
            except LoadError as error:
                message = f"cannot verify against the source: {error.message}"
                raise MeshwrightError(message) from None
        return replace(outcome, notes=(*notes, *outcome.notes))

    def _against(self, written: Plan, source: Plan, is_as_imported: bool) -> Verification:
        """Lossy passes cut the pipeline into exact spans, and each span is judged by itself."""
        history, (eager, notes) = self.model.history, self._eager()
        lossy = [index for index, (instance, _) in enumerate(history) if instance.lossy]
        later = self
        if lossy and self.inputs is not None and has_other_inputs(written, source):
            later = replace(self, inputs=None)
            notes.append(
                "the given feeds fit the source's cache only, so they served before any loss"
            )
        spans = zip([0, *(index + 1 for index in lossy)], [*lossy, None], strict=True)
        for start, stop in spans if lossy else ():
            if start == stop and (start or (is_as_imported and eager is None)):
                continue
            with ExitStack() as plans:
                before = plans.enter_context(self._after(start)) if start else source
                after = written if stop is None else plans.enter_context(self._after(stop))
                name = history[start - 1][0].name if start else None
                judge, foreign = (later, None) if start else (self, eager)
                exact = judge._compare(after, before, start, stop, eager=foreign)
            what = f"against the model as {name} left it" if name else "before any loss"
            notes.append(f"{what}: {exact.findings}")
        options = {"tolerance": self.tolerance, "target": self.target, "lossy": bool(lossy)}
        outcome = later._compare(written, source, 0, None, eager=eager, **options)
        outcome = replace(outcome, notes=(*notes, *outcome.notes))
        if (checkpoint := self.model.source.checkpoint) is not None and eager is None:
            from .checkpoint import against_transformers

            exact_plan = source if lossy else written
            tolerance = None if lossy else self.tolerance
            line = against_transformers(checkpoint, exact_plan, tolerance, self.report)
            return replace(outcome, feeds=(*outcome.feeds, line))
        return outcome

    def _compare(
        self, after: Plan, before: Plan, start: int, stop: int | None, **options: Any
    ) -> Verification:
        """`after` is what the passes from `start` to `stop` have made of `before`."""
        try:
            return verify_files(after, before, inputs=self.inputs, report=self.report, **options)
        except VerificationError as error:
            lines: list[str] = []
            if start:
                name = self.model.history[start - 1][0].name
                lines.append(f"against the model as {name} left it, which it should equal")
            if error.failure is not None and self.explains:
                passes, target = self.model.history[start:stop], self.target
                try:
                    replay = self.model.rewound(start)
                    lines += explain(
                        replay, passes, target if stop is None else "onnx", error.failure
                    )
                except MeshwrightError as obstacle:
                    lines.append(f"cannot tell where the results first diverge: {obstacle.message}")
            error.message = "\n  ".join([error.message, *lines])
            raise

    def _after(self, count: int) -> AbstractContextManager[Plan]:
        """The model as it was after `count` passes, in temporary files."""
        module = without_shardings(self.model.rewound(count).module)
        return temporary_plan(module, self.model.files, source=self.model.source, is_reference=True)

    def _eager(self) -> tuple[Eager | None, list[str]]:
        """torch's own kernels for a torch source, or else a note of why they cannot run it."""
        source = self.model.source
        if source.checkpoint is not None and source.checkpoint.is_component:
            from ..frontend.checkpoint.diffusion.reference import diffusers_reference

            reference = diffusers_reference(source.checkpoint, graphs(source.read())[0])
            return reference, ["against diffusers, computing in f32"]
        program = source.torch_program()
        if program is None:
            return None, []
        if program.communicates:
            reason = "torch would need a process for each rank"
        elif find_spec("torch") is None:
            reason = "torch is not installed"
        else:
            from ..frontend.fx.eager import eager_reference, undefined_op

            if (missing := undefined_op(program)) is None:
                outputs = graphs(self.model.source.read())[0].terminator.names
                return eager_reference(program, outputs), []
            reason = f"torch lacks {missing} here"
        return None, [f"against the source as imported, without passes: {reason}"]
