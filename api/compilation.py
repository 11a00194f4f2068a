"""One input's way through opt-tool: read, run the passes, write, report."""

from __future__ import annotations

import os
import sys
import time
from argparse import Namespace
from collections.abc import Generator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from ..base.errors import Diagnostic, MeshwrightError, Place, UsageError
from ..base.outputs import Outputs
from ..base.staging import staged
from ..frontend.sources import Source
from ..ir.graph import graphs
from ..lowering.destination import Destination
from ..lowering.legalize import legalize
from ..lowering.plan_writer import format_plan
from ..lowering.saving import onnx_writer, save_text, stamped_text
from ..rewrite.passes import Pass, Session
from ..rewrite.rules import RuleLog
from ..rewrite.rules.counter import RewriteCounter
from ..verify.check import check_plan
from ..verify.check.on_save import is_worth_checking, refuse_faults
from ..verify.probing import sample_sizes
from ..verify.reproducer import pass_flags, write_reproducer
from ..verify.running import Reporter
from ..verify.verifier import Verifier
from .command import TRACEBACK_VARIABLE
from .diagnostics import check_expected, render
from .dumps import Dumps, text_style
from .estimates import add_estimate, read_setting
from .model import Model
from .paths import compiler_outputs
from .progress import progress_bar
from .statistics import PassLog
from .unmet import summarise_conditions, warn_of_unmet


class Timings:
    """Wall time by step."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextmanager
    def measure(self, step: str) -> Generator[None]:
        start = time.perf_counter()
        yield
        self.seconds[step] = self.seconds.get(step, 0) + time.perf_counter() - start

    def __str__(self) -> str:
        total = sum(self.seconds.values())
        rows = [*self.seconds.items(), ("total", total)]
        lines = (f"{spent:9.3f} s {spent / (total or 1):7.1%}  {step}" for step, spent in rows)
        return "\n".join(["Execution time report", *lines])


class Compilation:
    def __init__(self, flags: Namespace, source: Source, timings: Timings) -> None:
        self.flags, self.source, self.timings = flags, source, timings
        self.session = Session(ranks=flags.ranks)
        self.session.machine, self.session.load = read_setting(flags.machine, flags.load)
        self.session.rules = RuleLog(frozenset(flags.disable_rule), frozenset(flags.explain_rule))
        if flags.emit_hints is not None:
            self.session.emitted_hints = []
        self.style = text_style(flags)
        self.counter = None if flags.max_rewrites is None else RewriteCounter(flags.max_rewrites)
        self.diagnostics: list[Diagnostic] = []
        self._reported = self._summarised = 0
        self._statistics: PassLog | None = None
        self.model: Model
        self._outputs: Outputs
        self._dumps: Dumps

    def run(self, passes: Sequence[Pass]) -> bool:
        """Whether it went well, or with --verify-diagnostics as expected."""
        try:
            self.compile(passes)
        except MeshwrightError as error:
            if isinstance(error, UsageError) or os.environ.get(TRACEBACK_VARIABLE):
                raise
            self._report(error.diagnostic)
        for diagnostic in self.session.rules.explanations():
            self._report(diagnostic)
        if self.flags.rule_stats:
            _say(self.session.rules.table())
        if self._statistics is not None:
            _say(str(self._statistics))
        if self.counter is not None:
            _say(str(self.counter))
        if not self.flags.verify_diagnostics:
            return all(diagnostic.severity != "error" for diagnostic in self.diagnostics)
        failures = check_expected(self.source, self.diagnostics)
        for failure in failures:
            _say(render(failure, self.source))
        return not failures

    def compile(self, passes: Sequence[Pass]) -> None:
        """As `run`, but a failure is raised."""
        self.session.pipeline = passes
        with self._step("read"):
            self.model = model = Model(self.source)
        if not (graphs(model.module) or self.flags.split_input_file):
            raise MeshwrightError(
                "expected an onnx.graph, but the module has 0", Place(self.source.name)
            )
        self._outputs = compiler_outputs(self.flags, passes, model)
        self._dumps = Dumps(self.flags, model, self._outputs)
        if self._dumps.is_active:
            self.session.on_stage = self._dumps.after
        if self.flags.pass_statistics:
            self._statistics = PassLog(model.module, self.session)
        for warning in model.warnings:
            self._report(warning)
        needs_sizes = self.flags.machine or any(p.runs_last or p.makes_stages for p in passes)
        if self.flags.inputs is not None and needs_sizes:
            self.session.sizes = sample_sizes(model.module, self.flags.inputs)
        record = None
        if self.flags.report is not None:
            from .report.record import Recorder

            record = Recorder(model.module, self.session)
        for instance in passes:
            if instance.lowers or self.counter is None or not self.counter.is_spent:
                with record.running(instance.name) if record else nullcontext():
                    self._run_pass(instance)
        lowers = self.flags.output.endswith(".onnx") or self.flags.dry_run or self.flags.lower
        warn_of_unmet(model.module, passes, self.session, lowers=lowers)
        summarise_conditions(model.module, self.session)
        if self.session.machine is not None:
            with self._step("estimate"), model.placing_errors():
                add_estimate(model.module, self.session)
        self._flush_session()
        page = ""
        if record is not None:  # Before lowering changes the module.
            from .report.page import render_report

            record.finish()
            page = render_report(Path(self.source.name).name, record, self.diagnostics)
        hints = next(iter(self.session.emitted_hints or ()), None)
        self._emit_with(
            {"--report": (self.flags.report, page), "--emit-hints": (self.flags.emit_hints, hints)}
        )
        self._dumps.warn_of_unknown_names()

    def _run_pass(self, instance: Pass) -> None:
        session, counter = self.session, None if instance.lowers else self.counter
        again = pass_flags(instance, session) if self.flags.crash_reproducer else []
        if counter is not None:
            if counter.limit is not None:
                again.append(f"--max-rewrites={counter.limit - len(counter.applied)}")
            counter.applied.append(f"pass {instance.name}")
        try:
            with self._watched(instance.name, again), self._step(instance.name, logs=True) as bar:
                session.progress, session.rules.counter = bar, counter
                self.model.apply(instance, session)
        finally:
            session.progress = session.rules.counter = None
            self._flush_session()
        self._dumps.after(instance.name)

    @contextmanager
    def _lowering(self, flag: str) -> Generator[None]:
        disabled = (f"--disable-rule={name}" for name in self.flags.disable_rule)
        with self._watched("lower", [flag, f"--target={self.flags.target}", *disabled]):
            yield

    @contextmanager
    def _watched(self, name: str, again: list[str]) -> Generator[None]:
        """A step that changes the IR. `again` has the flags that would run it alone."""
        flags, model = self.flags, self.model
        self._dumps.before(name)
        folder: Path | None = flags.crash_reproducer
        before = model.module.clone() if folder else None
        try:
            with self._statistics.running(name) if self._statistics else nullcontext():
                yield
        except Exception:
            self._dumps.failed(name)
            if folder and before is not None:
                settings = {"machine": flags.machine, "load": flags.load, "inputs": flags.inputs}
                again += [f"--{key}={value}" for key, value in settings.items() if value]
                again += ["--dry-run"] if flags.dry_run and "--dry-run" not in again else []
                _say(write_reproducer(folder, before, model, again))
            raise

    def _emit_with(self, extras: dict[str, tuple[Path | None, str | None]]) -> None:
        """The other flags' files are staged first, so that a fault in them leaves the model too."""
        emitted = False
        try:
            with ExitStack() as stages:
                for flag, (path, text) in extras.items():
                    if path is not None and text is not None:
                        stage = stages.enter_context(
                            staged(path, self._outputs, flag, flush=not self.flags.no_flush)
                        )
                        stage.add(path.name).write_text(text, "utf-8", "replace", newline="\n")
                with self.model.placing_errors():
                    self._emit()
                emitted = True
        except MeshwrightError as error:
            if not emitted:
                raise
            message = error.message.replace("nothing was changed", "the model was written")
            raise MeshwrightError(message, error.place) from None

    def _emit(self) -> None:
        flags, module, files = self.flags, self.model.module, self.model.files
        output = Path(flags.output)
        if output.suffix == ".onnx" or flags.dry_run:
            self._write_onnx(output)
            return
        self._verify()
        if flags.lower:
            with self._lowering("--lower"), self.timings.measure("lower"):
                for graph in graphs(module):
                    legalize(graph, flags.target, self.session)
            self._flush_session()
        with self.timings.measure("print"):
            if flags.output == "-":
                sys.stdout.write(stamped_text(module, files, self.source, **self.style))
                sys.stdout.flush()
            else:
                save_text(
                    module,
                    output,
                    files,
                    self.source,
                    self._outputs,
                    flush=not flags.no_flush,
                    **self.style,
                )

    def _write_onnx(self, output: Path) -> None:
        model, target = self.model, self.flags.target
        if output.suffix != ".onnx":  # A dry run needs no -o.
            output = Path("out", f"{_stem(self.source)}.onnx")
        with self._lowering("--dry-run"), self._step("lower"):
            # Nothing needs the module afterwards, so it is lowered without a copy.
            destination = Destination(output, model.files, self.source, self._outputs)
            writer = onnx_writer(model.module, destination, target, self.session)
        self._flush_session()
        if self.flags.dry_run:
            sys.stdout.write(format_plan(writer.preview()))
            return
        model.files.check_unchanged()
        with staged(output, self._outputs, flush=not self.flags.no_flush) as stage:
            with self._step("write") as progress:
                entry = writer.write(stage, progress)
            self._flush_session()
            self._check(stage.folder / entry)
            self._verify(stage.folder / entry)

    def _check(self, entry: Path) -> None:
        if self.flags.check:
            with self._step("check"):
                outcome = check_plan(entry)
            for doubt in outcome.doubts:
                self._report(doubt)
            _say(str(outcome.required()))
        elif not self.flags.no_check and is_worth_checking(self.model.module):
            with self._step("check"):
                warning = refuse_faults(entry)
            if warning:
                self._report(warning)

    def _verify(self, entry: Path | None = None) -> None:
        if (flags := self.flags).verify:
            with self._step("verify", logs=True) as report:
                verifier = Verifier(self.model, flags.target, flags.inputs, flags.tolerance, report)
                # The search for the guilty pass would not keep to a limit, and a trial needs none.
                explains = self.counter is None and not flags.reduce
                outcome = replace(verifier, explains=explains).check(entry)
            _say(str(outcome))

    @contextmanager
    def _step(self, name: str, *, logs: bool = False) -> Generator[Reporter | None]:
        quiet = self.session.on_stage is None  # A bar would tangle with dumps of the IR.
        with self.timings.measure(name), progress_bar(name, enabled=quiet, logs=logs) as progress:
            yield progress

    def _flush_session(self) -> None:
        session = self.session
        for diagnostic in session.diagnostics[self._reported :]:
            self._report(self.model.placed(diagnostic))
        for summary in session.summaries[self._summarised :]:
            _say(summary.rstrip("\n"))
        self._reported, self._summarised = len(session.diagnostics), len(session.summaries)

    def _report(self, diagnostic: Diagnostic) -> None:
        self.diagnostics.append(diagnostic)
        if not self.flags.verify_diagnostics:
            # Remarks come by the hundred, and quoting the line would bury them.
            _say(render(diagnostic, None if diagnostic.severity == "remark" else self.source))


def _stem(source: Source) -> str:
    """A folder's name may have dots, and that of a hub's snapshot is a hash."""
    if source.checkpoint is not None:
        return Path(os.path.abspath(source.name.partition("@")[0])).name or "model"
    return source.path.stem if source.path else "model"


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
