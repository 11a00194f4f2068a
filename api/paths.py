"""What each command reads and writes, flag by flag, checked before the work starts."""

from __future__ import annotations

import dataclasses
import os
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final, cast

from ..base.machine.reading import split_machine
from ..base.outputs import Outputs

if TYPE_CHECKING:
    from ..rewrite.passes import Pass
    from .model import Model

_LARGE_MODEL_BYTES: Final = 64 << 20  # A larger one holds its weights, and is not read twice.


def compiler_outputs(flags: Namespace, passes: Sequence[Pass], model: Model) -> Outputs:
    """opt-tool's inputs, and its outputs but for the model's files, which are claimed as staged."""
    from ..lowering.destination import protect_model
    from ..verify.reproducer import INPUT, SCRIPT

    outputs = Outputs()
    protect_model(outputs, model.files, model.source)
    outputs.protect([flags.hints], "is the file of --hints")
    outputs.protect([flags.inputs], "is the file of --inputs")
    if flags.machine is not None and isinstance(path := split_machine(flags.machine)[0], Path):
        outputs.protect([path], "is the file of --machine")
    outputs.protect(flags.rules, "is a file of --rules")
    for instance in passes:
        outputs.protect(_paths_among_options(instance), f"is read by {instance.name}")
    for flag, path in (("--report", flags.report), ("--emit-hints", flags.emit_hints)):
        if path is not None:
            outputs.claim(path, flag)
    if flags.crash_reproducer is not None:
        for name in (INPUT, SCRIPT):
            outputs.claim(flags.crash_reproducer / name, "--crash-reproducer")
    if flags.output.endswith(".onnx") and not flags.dry_run:
        # Whatever has this name is taken for the model's plan, even if the model needs none.
        outputs.claim(Path(flags.output).with_suffix(".plan.json"), "-o")
    return outputs


def check_runner_output(args: Namespace) -> None:
    """Refuse an `-o` of meshwright-run that cannot be written, or would replace an input."""
    if args.output is None:
        return
    outputs = Outputs()
    outputs.protect([args.inputs], "is the file of --inputs")
    outputs.protect([args.tokenizer], "is the file of --tokenizer")
    outputs.protect([args.encoder], "is the file of --encoder")
    if os.path.exists(args.output):
        outputs.protect(_files_of_plan(args.plan), "belongs to the model")
    outputs.claim(args.output, "-o")


def triton_outputs(args: Namespace) -> Outputs:
    """The files in the folder of `--triton` are claimed as they are staged."""
    outputs = Outputs()
    outputs.protect(_files_of_plan(args.plan), "belongs to the model")
    return outputs


def _paths_among_options(instance: Pass) -> Iterator[Path]:
    for field in dataclasses.fields(instance):
        value = getattr(instance, field.name)
        items = cast("tuple[Any, ...]", value) if isinstance(value, tuple) else (value,)
        yield from (item for item in items if isinstance(item, Path))


def _files_of_plan(path: Path) -> Iterator[Path | None]:
    from ..runtime.model import read_model, side_file
    from ..runtime.plan import Plan

    first = Plan.read(path)
    linked = [Plan.read(each) for each in first.graphs.values() if os.path.isfile(each)]
    for plan in (first, *linked):
        yield from (plan.path, *plan.ranks, *plan.files.values())
        for model in filter(os.path.isfile, set(plan.ranks)):
            if model.stat().st_size < _LARGE_MODEL_BYTES:
                yield from {side_file(each, model) for each in read_model(model).graph.initializer}
