"""Connects verification to a model in the compiler's hands."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..base.errors import MeshwrightError
from ..ir.graph import graphs
from ..passes.sharding.stage import without_shardings
from ..runtime.plan import Plan
from ..runtime.session import LoadError
from .comparison import rounds_activations
from .divergence import explain
from .files import Eager, Verification, VerificationError, verify_files
from .probing import temporary_plan
from .stages import whole_graph
from .tracked import TrackedModule


@dataclass(frozen=True)
class Verifier:
    """Checks what was made of `model` against the source that it was read from."""

    model: TrackedModule
    target: str = "onnx"
    inputs: Path | Mapping[str, Any] | None = None
    tolerance: float | None = None

    def check(self, entry: Path | None) -> Verification:
        """Check a plan or model, or with None a temporary copy of the model as it is now.

        A failure says where the results first diverge.
        """
        if entry is None:
            module, files = self.model.module.clone(), self.model.files
            with temporary_plan(module, files, self.target, self.model.source) as plan:
                return self.check(plan.path)
        try:
            outcome = self._check_files(entry)
        except VerificationError as error:
            if error.check is not None:
                try:
                    lines = explain(self.model, self.target, error.check)
                except MeshwrightError as obstacle:
                    lines = [f"cannot tell where the results first diverge: {obstacle.message}"]
                error.message = "\n  ".join([error.message, *lines])
            raise
        if (checkpoint := self.model.source.checkpoint) is not None and not checkpoint.is_component:
            from .checkpoint import against_transformers

            outcome = against_transformers(checkpoint, Plan.read(entry), outcome, self._is_lossy)
        return replace(outcome, notes=(*outcome.notes, *self._check_exact_part(entry)))

    @property
    def _is_lossy(self) -> bool:
        return any(instance.lossy for instance, _ in self.model.history)

    def _check_exact_part(self, entry: Path) -> list[str]:
        """A lossy pass needs a wide tolerance, which must not hide a fault in what follows it."""
        history = self.model.history
        count = max((i + 1 for i, (each, _) in enumerate(history) if each.lossy), default=0)
        if not count or (count == len(history) and self.target == "onnx"):
            return []
        replay, name = TrackedModule(self.model.source), history[count - 1][0].name
        for instance, session in history[:count]:
            replay.apply(instance, session.settings())
        with temporary_plan(without_shardings(replay.module), self.model.files) as reference:
            if rounds_activations(whole_graph(reference)):
                return []  # There, a changed order of summation alone moves the results.
            try:
                outcome = verify_files(Plan.read(entry), reference, inputs=self.inputs)
            except VerificationError as error:
                error.message += f"\n  against the model as {name} left it, which it should equal"
                raise
        return [
            f"against the model as {name} left it: largest error {outcome.error:.1e}, "
            f"tolerance {outcome.tolerance:g}"
        ]

    def _check_files(self, entry: Path) -> Verification:
        """Check a plan or model: against an ONNX source as it is on disk, else as it lowers."""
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
                return self._compare(written, Plan.of_model(source.path))
            except LoadError as error:
                notes = (f"against the source as imported, without passes: {error.message}",)
        with temporary_plan(without_shardings(source.read()), self.model.files) as lowered:
            try:
                return self._compare(written, lowered, *notes)
            except LoadError as error:
                message = f"cannot verify against the source: {error.message}"
                raise MeshwrightError(message) from None

    def _compare(self, written: Plan, source: Plan, *notes: str) -> Verification:
        eager, why_not = self._eager()
        outcome = verify_files(
            written,
            source,
            inputs=self.inputs,
            tolerance=self.tolerance,
            lossy=self._is_lossy,
            eager=eager,
            target=self.target,
        )
        return replace(outcome, notes=(*notes, *why_not, *outcome.notes))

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
