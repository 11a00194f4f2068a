"""`opt-tool --measure-machine`: describes this machine in a file for `--machine`."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path

from msgspec import to_builtins

from ...base.errors import Diagnostic, MeshwrightError, UsageError
from ...base.machine.reading import MachineFile
from ...base.outputs import Outputs
from ...base.staging import staged
from ...runtime.gpu.device import count_gpus
from .cores import measure_cores
from .gpus import describe_gpus


def write_description(path: Path, ranks: int | None, say: Callable[[Diagnostic], None]) -> None:
    """`ranks` is the number of devices to describe."""
    if path.suffix.lower() != ".json":
        raise UsageError(f'--measure-machine: "{path}" must end in .json')
    with staged(path, Outputs(), "--measure-machine") as stage:
        file = stage.add(path.name)
        file.write_text(json.dumps(to_builtins(_describe(ranks, say)), indent=2) + "\n", "utf-8")


def _describe(ranks: int | None, say: Callable[[Diagnostic], None]) -> MachineFile:
    try:
        count = count_gpus()
    except MeshwrightError as error:
        say(Diagnostic("remark", f"each core is a device, since {error.message}"))
        return measure_cores(ranks, say)
    if ranks is not None and ranks > count:
        raise UsageError(f"--measure-machine: {ranks} ranks need as many GPUs; there are {count}")
    return describe_gpus(ranks or count, say)
