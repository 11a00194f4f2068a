"""A model in the compiler's hands: load it, run passes, print it, save it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

from ..base.errors import Diagnostic, UsageError
from ..frontend.sources import Source
from ..lowering.saving import check_suffix, save_onnx, save_text, stamped_text
from ..passes.user_rules import UserRules
from ..rewrite.passes import Session
from ..rewrite.pipeline import parse_pipeline
from ..verify.check.on_save import is_worth_checking, refuse_faults
from ..verify.outcome import Verification
from ..verify.tracked import TrackedModule
from ..verify.verifier import Verifier
from .estimates import add_estimate, read_setting
from .unmet import summarise_conditions, warn_of_unmet

PathLike: TypeAlias = str | os.PathLike[str]
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Report:
    """What a pipeline had to say. `str` gives its summaries and its diagnostics."""

    summaries: tuple[str, ...]
    diagnostics: tuple[Diagnostic, ...]

    def __str__(self) -> str:
        return "\n".join([*map(str, self.diagnostics), *self.summaries])


class Model(TrackedModule):
    """The IR of a model. Weights stay in their files until the model is saved.

    `load` and `parse` make one. `module` is the xDSL module, and `warnings` has the diagnostics
    from reading the source. Nothing is printed, and `str` gives the IR.

    If a file of its weights changes, as when the model is saved over its source, further calls
    raise `MeshwrightError`. So do calls after a pass has failed. Load the model again then.
    """

    def run(
        self,
        pipeline: str,
        *,
        ranks: int | None = None,
        rules: Iterable[PathLike] = (),
        machine: PathLike | None = None,
        load: str | None = None,
    ) -> Report:
        """Run passes in place. `pipeline` is opt-tool's `--pass`, and the others are its flags."""
        if ranks is not None and ranks < 1:
            raise UsageError(f"ranks must be positive, not {ranks}")
        session = Session(ranks=ranks)
        session.machine, session.load = read_setting(
            None if machine is None else os.fspath(machine), load
        )
        session.pipeline = passes = UserRules.load(map(Path, rules)).around(
            parse_pipeline(pipeline)
        )
        for instance in passes:
            self.apply(instance, session)
        warn_of_unmet(self.module, passes, session)
        summarise_conditions(self.module, session)
        add_estimate(self.module, session)
        return Report(tuple(session.summaries), tuple(map(self.placed, session.diagnostics)))

    def text(self, *, generic: bool = False, locations: bool = True) -> str:
        """The IR as text, which `parse` reads back."""
        style = {"generic": generic, "locations": locations}
        return stamped_text(self.module, self.files, self.source, **style)

    __str__ = text

    def save(
        self, path: PathLike, *, target: str = "onnx", flush: bool = True, check: bool = True
    ) -> Path:
        """Write `.onnx` or `.mlir`, all of it or nothing. The model itself does not change.

        Returns the file to use: the plan if one was written, and otherwise `path`.
        Without `flush` it does not wait for the disk, so a loss of power can damage the files.
        Without `check` it writes ranks in which `opt-tool --check` finds a fault.
        """
        output = Path(path)
        check_suffix(output)
        self.check_usable()
        with self.placing_errors():
            if output.suffix == ".mlir":
                return save_text(self.module, output, self.files, self.source, flush=flush)
            module = self.module.clone()
            refuse = refuse_faults if check and is_worth_checking(module) else None
            return save_onnx(
                module, output, target, self.files, self.source, flush=flush, check=refuse
            )

    def verify(
        self,
        path: PathLike | None = None,
        *,
        target: str = "onnx",
        inputs: PathLike | Mapping[str, Any] | None = None,
        tolerance: float | None = None,
    ) -> Verification:
        """Run the files saved at `path`, or else a temporary copy, against the source model.

        `inputs` is arrays by name or an `.npz` file. A mismatch raises `VerificationError`.
        """
        self.check_usable()
        if not isinstance(cast("object", inputs), Mapping | str | os.PathLike | None):
            kind = type(inputs).__name__
            raise UsageError(f"inputs must be arrays by name or an .npz file, and is a {kind}")
        feeds = inputs if inputs is None or isinstance(inputs, Mapping) else Path(inputs)
        entry = None if path is None else Path(path)
        with self.placing_errors():
            return Verifier(self, target, feeds, tolerance).check(entry)


def load(
    source: PathLike | object,
    example_inputs: Any = None,
    *,
    weights_dirs: Iterable[PathLike] = (),
    dynamic_shapes: Any = None,
    mesh: Mapping[str, int] | None = None,
    dtype: str | None = None,
    logits: str | None = None,
    input_shapes: Mapping[str, Sequence[int | str]] | None = None,
    input_values: Mapping[str, float] | None = None,
) -> Model:
    """Read a checkpoint, `.onnx`, `.pt2`, `.mlir`, or a torch ExportedProgram or Module.

    A checkpoint is a folder or `hf://OWNER/NAME`; `dtype` and `logits` are opt-tool's flags for it.
    A file's weights may lie in its folder or in `weights_dirs`. A Module is traced on
    `example_inputs`, a tuple or a mapping, with `dynamic_shapes` as for `torch.export.export`.
    `mesh` gives the size of each process group of a torch program, consecutive ranks first.
    `input_shapes`, as in `{"q": ["S", 64]}`, is for inputs that a file leaves without a shape,
    and for those of a diffusers component.
    `input_values`, as in `{"use_cache_branch": 1}`, makes constants of inputs of an `.onnx`.
    """
    if isinstance(source, str | os.PathLike):
        name, folders = os.fspath(cast("PathLike", source)), tuple(map(Path, weights_dirs))
        named = Source.named(name, folders, dtype=dtype, logits=logits)
        return Model(
            replace(named.with_input_shapes(input_shapes), mesh=mesh, input_values=input_values)
        )
    if input_shapes:
        raise UsageError("input_shapes is for files; a torch program takes dynamic_shapes")
    if input_values:
        raise UsageError("input values can be given for .onnx only")
    if dtype or logits:
        raise UsageError("dtype and logits can be chosen for a checkpoint's folder only")
    from ..frontend.fx import read_program

    program = read_program(source, example_inputs, dynamic_shapes)
    return Model(Source(f"<{type(source).__name__}>", captured=program, mesh=mesh))


def register_converter(*targets: object) -> Callable[[Function], Function]:
    """A decorator that teaches the torch frontend an op, given as itself or by name.

    The function takes a builder and the op's arguments in the schema's order, and returns the op's
    result or a list of them. It must not write to its arguments. The builder has:

    - `op(kind, *inputs, **attributes)` for any op, where a list stands for an i64 vector.
    - `apply(kind, *operands)`, `add`, `sub`, `mul`, `div` and `choose`, which take Python numbers
      and promote types as torch does.
    - `reshape`, `expand`, `transpose`, `slice`, `split`, `concat`, `cast` and `constant`.
    - `dtype` and `shape`, which torch recorded for the first result.
    - `refuse(reason)`, the error to raise for a form that cannot be converted.
    """
    from ..frontend import fx

    return fx.register_converter(*targets)


def parse(text: str, *, weights_dirs: Iterable[PathLike] = ()) -> Model:
    """Read IR from text. Relative weight paths start at the working directory."""
    return Model(Source("<text>", text=text, weights_dirs=tuple(map(Path, weights_dirs))))
