"""The `opt-tool` command."""

from __future__ import annotations

import gc
import re
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Final, NoReturn

from ..base.errors import UsageError
from ..frontend.sources import Source, decode_ir
from ..lowering.saving import check_suffix
from ..passes.user_rules import UserRules
from ..rewrite.passes import Pass, find_pass
from ..rewrite.pipeline import check_rule_names, parse_pipeline
from ..verify.check import check_plan
from . import hunting
from .command import guarded, load_plugins, run_as_process
from .compilation import Compilation, Timings
from .flags import describe_passes, make_parser

_SEPARATOR: Final = re.compile(r"^[ \t]*// -----[ \t\r]*$", re.MULTILINE)


def main() -> NoReturn:
    # The IR is a large web of cycles that lives until the end, so collecting rarely frees much.
    gc.set_threshold(1_000_000, 50, 100)
    run_as_process(lambda: opt_tool(sys.argv[1:]))


def opt_tool(arguments: Sequence[str]) -> int:
    """Run the command in this process, and return its exit status."""

    def body() -> int:
        load_plugins(arguments)  # They may add targets, which the parser lists.
        return _run(make_parser().parse_args(arguments))

    return guarded("opt-tool", body)


def _run(flags: Namespace) -> int:
    if flags.list_passes:
        print(describe_passes())
        return 0
    if flags.measure_machine is not None:
        return _measure_machine(flags)
    if flags.check and flags.output == "-":
        return _check_plan(flags)
    passes = [instance for text in flags.passes for instance in parse_pipeline(text)]
    _check_usage(flags)
    rules = UserRules.load(flags.rules)
    check_rule_names([*flags.disable_rule, *flags.explain_rule], rules.names)
    passes = rules.around(passes)
    if flags.hints is not None:
        passes = _with_hints(passes, flags.hints)
    if flags.emit_hints is not None:
        _check_emit(passes, flags.emit_hints)
    source = _read_source(flags).with_input_shapes(dict(flags.input_shapes))
    source = replace(source, input_values=dict(flags.input_values))
    timings, failed = Timings(), False
    if source.text is None and (flags.split_input_file or flags.verify_diagnostics):
        raise UsageError("--split-input-file and --verify-diagnostics need text as input")
    if flags.bisect or flags.reduce:
        search = hunting.bisect if flags.bisect else hunting.reduce
        search(hunting.Trials(flags, passes, timings), source)
    else:
        for index, part in enumerate(_split(source) if flags.split_input_file else [source]):
            if index:
                print("// -----")
            failed |= not Compilation(flags, part, timings).run(passes)
    if flags.timing:
        print(timings, file=sys.stderr)
    return int(failed)


def _measure_machine(flags: Namespace) -> int:
    from .measure import write_description

    if flags.input != "-" or flags.passes or flags.machine or flags.load or flags.output != "-":
        raise UsageError("--measure-machine takes --ranks alone; give its file to --machine later")
    write_description(flags.measure_machine, flags.ranks, partial(print, file=sys.stderr))
    return 0


def _check_plan(flags: Namespace) -> int:
    if not flags.input.lower().endswith((".json", ".onnx")) or flags.passes or flags.verify:
        raise UsageError("--check takes a .plan.json alone, or else needs -o FILE.onnx")
    outcome = check_plan(Path(flags.input))
    for doubt in outcome.doubts:
        print(doubt, file=sys.stderr)
    print(outcome.required())
    return 0


def _check_usage(flags: Namespace) -> None:
    hunting.check_usage(flags)
    if flags.split_input_file and (flags.print_ir_tree_dir or flags.crash_reproducer):
        raise UsageError("the parts of --split-input-file cannot share a folder for their dumps")
    if flags.check and (flags.no_check or flags.dry_run or not flags.output.endswith(".onnx")):
        raise UsageError("--check needs written .onnx files, and excludes --no-check")
    if flags.tolerance is not None and not flags.verify:
        raise UsageError("--tolerance has no effect without --verify")
    sizes = any("stream-memory" in text or "pp-shard" in text for text in flags.passes)
    if flags.inputs is not None and not (flags.verify or flags.machine or sizes):
        _warn("--inputs has no effect without --verify")
    lowers = flags.output.endswith(".onnx") or flags.lower or flags.verify or flags.dry_run
    if flags.target != "onnx" and not lowers:
        _warn("--target has no effect on text without --lower")
    if flags.output != "-":
        check_suffix(Path(flags.output))
        if flags.split_input_file:
            raise UsageError("--split-input-file prints to standard output; leave out -o")
    saves_text = flags.output.endswith(".mlir") and not flags.reduce
    if flags.dry_run and (flags.verify or flags.emit_hints or saves_text):
        raise UsageError(
            "--dry-run plans ONNX output and writes nothing, so it cannot verify or save"
        )
    if flags.report is not None and flags.report.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f'--report: "{flags.report}" must end in .html')
    for folder in flags.weights_dir:
        if not folder.is_dir():
            raise UsageError(f'--weights-dir: "{folder}" is not a folder')


def _warn(message: str) -> None:
    print(f"opt-tool: warning: {message}", file=sys.stderr)


def _check_emit(passes: Sequence[Pass], path: Path) -> None:
    if path.suffix != ".json":
        raise UsageError(f'--emit-hints: "{path}" must end in .json')
    if sum(each.name in ("tp-shard", "cp-shard") for each in passes) != 1:
        raise UsageError("--emit-hints describes one sharding pass: give tp-shard or cp-shard")


def _with_hints(passes: Sequence[Pass], path: Path) -> list[Pass]:
    """Give the hints to their sharding pass, which runs first if it is not listed."""
    from ..passes.sharding.hints.file import read_hints

    name = read_hints(path).pass_name
    listed = passes if any(each.name == name for each in passes) else [find_pass(name)(), *passes]
    return [replace(each, hints=path) if each.name == name else each for each in listed]


def _read_source(flags: Namespace) -> Source:
    folders, needs_weights = tuple(flags.weights_dir), not flags.dry_run
    if flags.input != "-" or flags.dtype or flags.logits:
        choices = {"dtype": flags.dtype, "logits": flags.logits}
        return Source.named(flags.input, folders, needs_weights=needs_weights, **choices)
    if sys.stdin.isatty():
        print("(reading IR from standard input; end it with Ctrl-D)", file=sys.stderr)
    text = decode_ir(sys.stdin.buffer.read(), "<stdin>")
    return Source("<stdin>", text=text, weights_dirs=folders, needs_weights=needs_weights)


def _split(source: Source) -> Iterator[Source]:
    line = 1
    for text in _SEPARATOR.split(source.text or ""):
        yield replace(source, text=text, first_line=line)
        line += text.count("\n")


if __name__ == "__main__":
    main()
