"""Writes a folder in which one step of a compilation can be run again."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Final

from xdsl.dialects.builtin import ModuleOp

from ..base.outputs import Outputs
from ..base.plugins import named_plugins
from ..base.staging import staged
from ..lowering.saving import save_text
from ..passes.user_rules import UserRules
from ..rewrite.passes import Pass, Session
from ..rewrite.pipeline import format_pass
from .tracked import TrackedModule

INPUT: Final = "input.mlir"
SCRIPT: Final = "run.sh"


def pass_flags(instance: Pass, session: Session) -> list[str]:
    """The flags with which opt-tool runs this pass alone."""
    if isinstance(instance, UserRules):
        flags = [f"--rules={each.path.absolute()}" for each in instance.sets]
    else:
        flags = [f"--pass={format_pass(instance)}"]
    flags += [f"--ranks={session.ranks}"] if session.ranks else []
    return flags + [f"--disable-rule={name}" for name in sorted(session.rules.disabled)]


def write_reproducer(
    folder: Path, module: ModuleOp, model: TrackedModule, flags: Sequence[str]
) -> str:
    """Save `module`, a state of `model`, with a command for it. Returns the line to show."""
    text = save_text(module, folder.absolute() / INPUT, model.files, lines=True)
    flags = [
        *flags,
        *(f"--load-plugin={name}" for name in named_plugins),
        *(f"--weights-dir={each}" for each in weight_folders(model)),
    ]
    command = shlex.join(["opt-tool", str(text), *flags])
    # The options of a pass may name files relative to the working directory.
    lines = ["#!/bin/sh", f"cd {shlex.quote(str(Path.cwd()))}", command, ""]
    with staged(folder / SCRIPT, Outputs()) as stage:
        stage.add(SCRIPT).write_text("\n".join(lines), "utf-8", "surrogateescape")
    return f"reproducer: sh {shlex.quote(str(folder / SCRIPT))}"


def weight_folders(model: TrackedModule) -> tuple[Path, ...]:
    """The folders that a text of `model` must be allowed to read, wherever it is put."""
    return tuple(dict.fromkeys(path.resolve().parent for path in model.files.paths))
