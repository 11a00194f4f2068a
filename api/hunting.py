"""`--bisect` and `--reduce`, which compile again and again to close in on a fault."""

from __future__ import annotations

import io
import shlex
import subprocess
import sys
import tempfile
import traceback
from argparse import Namespace
from bisect import bisect_left
from collections.abc import Hashable, Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, field, replace
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp

from ..base.errors import MeshwrightError, Place, UsageError
from ..base.wording import counted
from ..frontend.sources import Source
from ..lowering.saving import save_text, stamped_text
from ..rewrite.passes import Pass
from ..rewrite.rules.counter import RewriteCounter
from ..runtime.archive import read_arrays
from ..verify.outcome import VerificationError
from ..verify.reduction import Reducer, count_ops
from ..verify.reproducer import weight_folders
from .command import describe_error
from .compilation import Compilation, Timings
from .dumps import text_style
from .model import Model
from .paths import compiler_outputs


@dataclass(frozen=True)
class Fault:
    """Two are equal if they have one cause, so that a search does not drift to another fault."""

    cause: Hashable
    message: str = field(compare=False)

    @classmethod
    def of(cls, error: Exception) -> Fault:
        """Messages name ops and sizes, which change, so the cause is where it was raised."""
        message = describe_error("opt-tool", error)
        if isinstance(error, VerificationError) and error.failure is not None:
            return cls(VerificationError, message)
        sites: list[Hashable] = []
        each: BaseException | None = error
        while each is not None:
            frames = traceback.extract_tb(each.__traceback__)[-1:]
            sites += [(type(each), frame.filename, frame.lineno) for frame in frames]
            each = each.__context__
        return cls(tuple(sites), message)


@dataclass(frozen=True)
class Trials:
    """Runs the user's command line in silence, with its output in a temporary folder."""

    flags: Namespace
    passes: Sequence[Pass]
    timings: Timings

    def fault(self, source: Source, counter: RewriteCounter | None = None) -> Fault | None:
        with tempfile.TemporaryDirectory(prefix="meshwright-trial-") as folder:
            output = Path(folder, "model" + (Path(self.flags.output).suffix or ".mlir"))
            flags = Namespace(**vars(self.flags) | {"output": str(output), "no_flush": True})
            compilation = Compilation(flags, source, self.timings)
            compilation.counter = counter or compilation.counter
            try:
                with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                    compilation.compile(self.passes)
            except UsageError:
                raise
            except Exception as error:
                if isinstance(error, MeshwrightError) and error.place.file == source.name:
                    error.place = Place(node=error.place.node)  # It may be a temporary file.
                return Fault.of(error)
            plan = output.with_suffix(".plan.json")
            return self._test(plan if plan.exists() else output) if self.flags.test else None

    def _test(self, path: Path) -> Fault | None:
        command = [*self.flags.test, str(path)]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
        said = done.stderr.decode(errors="replace").strip().splitlines()[-1:]
        message = f"{shlex.join(self.flags.test)} exits with status {done.returncode}"
        return Fault(done.returncode, ": ".join([message, *said])) if done.returncode else None


def bisect(trials: Trials, source: Source) -> None:
    """Name a rewrite with which the fault is there, and before which it is not."""
    Model(source)  # An input that cannot be read is an error, and no fault to search for.
    if trials.flags.inputs is not None:
        read_arrays(trials.flags.inputs)
    counter = RewriteCounter(trials.flags.max_rewrites)
    fault = _required(trials.fault(source, counter), "--bisect", source)
    total = len(counter.applied)

    def fails(limit: int) -> bool:
        found = trials.fault(source, RewriteCounter(limit))
        outcome = "fails" if found == fault else "fails otherwise" if found else "passes"
        _say(f"bisect: --max-rewrites={limit} {outcome}")
        return found == fault

    first = bisect_left(range(total + 1), True, key=fails)
    if first == 0:
        print("the fault is there without any rewrite, so it lies in the source, or in lowering")
    elif first <= total:
        print(f"rewrite {first} of {total} brings the fault: {counter.applied[first - 1]}")
    else:  # A rule that raises an error has not fired, and so has no number.
        print(f"the fault comes as the next rule is tried, after rewrite {total}")


def reduce(trials: Trials, source: Source) -> None:
    """Write the smallest model found that fails as the source does."""
    flags, model = trials.flags, Model(source)
    outputs = compiler_outputs(flags, trials.passes, model)

    def fault_of(module: ModuleOp) -> Fault | None:
        # Each is tried as text, which is what the user will have.
        with tempfile.TemporaryDirectory(prefix="meshwright-trial-") as folder:
            path = save_text(module, Path(folder, "input.mlir"), model.files, flush=False)
            text = Source.of_file(path, weight_folders(model))
            return trials.fault(replace(text, needs_weights=source.needs_weights))

    def fails(module: ModuleOp) -> bool:
        if is_same := fault_of(module) == fault:
            _say(f"reduce: {counted(count_ops(module), 'op')}")
        return is_same

    fault = _required(fault_of(model.module), "--reduce", source)
    small = Reducer(model.module, fails).run()
    if flags.output == "-":
        sys.stdout.write(stamped_text(small, model.files, source, **text_style(flags)))
    else:
        save_text(small, Path(flags.output), model.files, source, outputs, **text_style(flags))
    _say(f"reduced from {counted(count_ops(model.module), 'op')} to {count_ops(small)}")


def _required(fault: Fault | None, flag: str, source: Source) -> Fault:
    if fault is None:
        advice = "say what is wrong with --verify or --test COMMAND"
        raise MeshwrightError(f"{flag} finds no fault; {advice}", Place(source.name))
    _say(f"the fault: {fault.message}")
    return fault


def check_usage(flags: Namespace) -> None:
    if not (flags.bisect or flags.reduce):
        if flags.test:
            raise UsageError("--test needs --bisect or --reduce")
        return
    flag = "--bisect" if flags.bisect else "--reduce"
    excluded = ["split_input_file", "verify_diagnostics", "report", "emit_hints"]
    excluded += ["crash_reproducer", "print_ir_tree_dir", *["reduce"] * flags.bisect]
    for name in excluded:
        if getattr(flags, name):
            raise UsageError(f"{flag} cannot be used with --{name.replace('_', '-')}")
    if flags.test and flags.dry_run:
        raise UsageError("--test needs a written model, so it cannot be used with --dry-run")
    if flags.reduce and flags.inputs is not None:
        raise UsageError("--reduce changes the model's inputs, so the feeds of --inputs cannot fit")
    if flags.reduce and flags.output.endswith(".onnx"):
        raise UsageError("--reduce writes text; give -o FILE.mlir")


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
