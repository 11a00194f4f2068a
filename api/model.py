"""A model in the compiler's hands: load it, run passes, print it, save it."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

from xdsl.dialects.builtin import ModuleOp

from ..base.errors import Diagnostic, MeshwrightError, Place
from ..frontend.sources import Source
from ..ir.text import print_module
from ..ir.verifier import verify
from ..ir.weight_files import WeightFiles
from ..lowering.legalize import Target
from ..lowering.saving import check_suffix, onnx_writer, write_text
from ..lowering.staging import staged
from ..passes.user_rules import UserRules
from ..rewrite.passes import Pass, Session
from ..rewrite.pipeline import UsageError, parse_pipeline
from ..verify.files import Verification
from ..verify.probing import decompose, run_graph
from ..verify.verifier import Verifier

PathLike: TypeAlias = str | os.PathLike[str]
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Report:
    """What a pipeline had to say."""

    summaries: tuple[str, ...]
    diagnostics: tuple[Diagnostic, ...]

    def __str__(self) -> str:
        return "\n".join([*map(str, self.diagnostics), *self.summaries])


class Model:
    """The IR of a model. Weights stay in their files until the model is saved."""

    def __init__(self, source: Source) -> None:
        """Use `load` or `parse`."""
        self.source = source
        self.warnings: list[Diagnostic] = []
        """What reading the source had to say."""
        with self.placing_errors():
            self.module: ModuleOp = source.read(self.warnings)
        self.files = WeightFiles(self.module)
        self.history: list[tuple[Pass, Session]] = []
        """The passes that have run, with their settings."""
        self._unfinished: str | None = None

    def run(
        self, pipeline: str, *, ranks: int | None = None, rules: Iterable[PathLike] = ()
    ) -> Report:
        """Run passes in place. The arguments are opt-tool's `--pass`, `--ranks` and `--rules`."""
        if ranks is not None and ranks < 1:
            raise UsageError(f"ranks must be positive, not {ranks}")
        session = Session(ranks=ranks)
        for instance in UserRules.load(map(Path, rules)).around(parse_pipeline(pipeline)):
            self.apply(instance, session)
        return Report(tuple(session.summaries), tuple(map(self.placed, session.diagnostics)))

    def apply(self, instance: Pass, session: Session) -> None:
        """Run one pass, and check what it leaves."""
        self._check_usable()
        self.history.append((instance, session))
        session.run_graph = partial(run_graph, self.files)
        session.decompose = decompose
        self._unfinished = instance.name
        with self.placing_errors():
            instance.apply(session, self.module)
            try:
                verify(self.module)
            except MeshwrightError as error:
                message = f"{instance.name} left invalid IR: {error.message}"
                raise MeshwrightError(message, error.place) from None
        self._unfinished = None

    def text(self, *, generic: bool = False, locations: bool = True) -> str:
        """The IR as text, which `parse` reads back."""
        return print_module(self.module, generic=generic, locations=locations)

    __str__ = text

    def save(self, path: PathLike, *, target: Target = "onnx") -> Path:
        """Write `.onnx` or `.mlir`, all of it or nothing. The model itself does not change.

        Returns the file to use: the plan if one was written, and otherwise `path`.
        """
        output = Path(path)
        check_suffix(output)
        self._check_usable()
        with self.placing_errors(), staged(output) as stage:
            if output.suffix == ".mlir":
                write_text(self.module, output, stage, self.files)
                entry = output.name
            else:
                module = self.module.clone()
                writer = onnx_writer(module, output, target, self.files, self.source.path)
                entry = writer.write(stage)
            stage.publish()
        return output.with_name(entry)

    def verify(
        self,
        path: PathLike | None = None,
        *,
        target: Target = "onnx",
        inputs: PathLike | Mapping[str, Any] | None = None,
        tolerance: float | None = None,
    ) -> Verification:
        """Run the files saved at `path`, or else a temporary copy, against the source model.

        `inputs` is arrays by name or an `.npz` file. A mismatch raises `VerificationError`.
        """
        self._check_usable()
        feeds = inputs if inputs is None or isinstance(inputs, Mapping) else Path(inputs)
        verifier = Verifier(self, target, feeds, tolerance)
        with self.placing_errors():
            return verifier.check_module() if path is None else verifier.check_files(Path(path))

    def _check_usable(self) -> None:
        self.files.check_unchanged()
        if self._unfinished is not None:
            message = (
                f"{self._unfinished} failed and may have left half its work; load the model again"
            )
            raise MeshwrightError(message, Place(self.source.name))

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


def load(
    source: PathLike | object,
    example_inputs: Any = None,
    *,
    weights_dirs: Iterable[PathLike] = (),
    dynamic_shapes: Any = None,
    mesh: Mapping[str, int] | None = None,
) -> Model:
    """Read `.onnx`, `.pt2` or `.mlir`, or a torch ExportedProgram, GraphModule or Module.

    A file's weights may lie in its folder or in `weights_dirs`. A Module is traced on
    `example_inputs`, a tuple or a mapping, with `dynamic_shapes` as for `torch.export.export`.
    `mesh` gives the size of each process group of a torch program, consecutive ranks first.
    """
    if isinstance(source, str | os.PathLike):
        found = Source.of_file(Path(cast("PathLike", source)), tuple(map(Path, weights_dirs)))
        return Model(replace(found, mesh=mesh))
    from ..frontend.fx import read_program

    program = read_program(source, example_inputs, dynamic_shapes)
    return Model(Source(f"<{type(source).__name__}>", captured=program, mesh=mesh))


def register_converter(*targets: object) -> Callable[[Function], Function]:
    """A decorator that teaches the torch frontend an op, given as itself or by name.

    The function takes a builder and the op's arguments, and returns the op's results.
    """
    from ..frontend import fx

    return fx.register_converter(*targets)


def parse(text: str, *, weights_dirs: Iterable[PathLike] = ()) -> Model:
    """Read IR from text. Relative weight paths start at the working directory."""
    return Model(Source("<text>", text=text, weights_dirs=tuple(map(Path, weights_dirs))))
