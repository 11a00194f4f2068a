"""Describes this machine's cores as devices.

The real runtime is timed on sample decoders, whole and divided. The description has the figures
with which the estimates for those decoders come nearest to the timings.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Final

import numpy as np

from ...base.dtypes import Array
from ...base.errors import MeshwrightError, UsageError
from ...base.fitting import fit
from ...base.machine.reading import (
    DeviceEntry,
    LinkEntry,
    MachineFile,
    OverheadsEntry,
    RatesEntry,
    machine_of,
)
from ...passes.estimate import stages_of
from ...passes.estimate.serving import forecast
from ...runtime import timer
from ...runtime.buffers import usable_memory
from ...runtime.processes.cores import Seat
from ...runtime.processes.launcher import launch
from ...runtime.timer import LOADS, Timings
from ..model import Model, parse
from .sample import sample_decoder

_DEEP: Final = (16, 8)
_WIDE: Final = (2, 22)
"""Layers and heads. Both hold about 210 MB, so what the deep one takes longer is launches."""
_MOST_CORES: Final = 8
"""Those that are timed together, unless `--ranks` says otherwise."""
_START: Final = {
    "gb_per_s": 15.0,
    "tflops": 0.1,
    "launch_us": 20.0,
    "run_us": 1000.0,
    "attention_rate": 0.5,
    "shown": 1.0,
    "crowded_reading": 0.25,
    "crowded_multiplying": 0.25,
    "link_gb_per_s": 1.0,
    "latency_us": 50.0,
}
"""The figures that are fitted. `_file` says what they mean."""


def measure_cores(ranks: int | None) -> MachineFile:
    cores = len(Seat.here().cores)
    if (count := ranks or min(cores, _MOST_CORES)) > cores:
        raise UsageError(f"--measure-machine: {count} ranks need as many cores; there are {cores}")
    models = samples(count)
    with TemporaryDirectory(prefix="meshwright-") as name:
        output = Path(name, "timings.json")
        plans = [m.save(Path(name, f"{i}.onnx"), flush=False) for i, m in enumerate(models)]
        if launch([sys.executable, "-P", "-m", timer.__name__, *map(str, (output, *plans))], count):
            raise MeshwrightError("the processes that time this machine failed")
        return describe_cores(models, Timings(*json.loads(output.read_text())), count)


def samples(count: int) -> list[Model]:
    """The models to time on so many cores. The first has a rank on each."""
    models: list[Model] = []
    for name in ("tp-shard", "pp-shard") if count > 1 else ():
        models.append(parse(sample_decoder(*_DEEP)))
        models[-1].run(name, ranks=count)
    return [*models, *(parse(sample_decoder(*sizes)) for sizes in (_DEEP, _WIDE))]


def describe_cores(models: Sequence[Model], timings: Timings, count: int) -> MachineFile:
    file_with = partial(_file, count, usable_memory() // count)
    guess = machine_of(file_with(**_START))
    staged = [stages_of(model.module, guess, LOADS[0], {}) for model in models]

    def errors(**figures: float) -> Array:
        machine = machine_of(file_with(**figures))
        seconds = [[forecast(*each, machine, load).request for load in LOADS] for each in staged]
        return np.log(np.divide(seconds, timings.seconds)).ravel()

    file = file_with(**fit(errors, _START))
    held = forecast(*staged[0], guess, LOADS[-1]).memory[0]
    file.devices[0].reserve = max(timings.resident - held, 0)
    return file


def _file(
    count: int,
    memory: int,
    *,
    gb_per_s: float,
    tflops: float,
    launch_us: float,
    run_us: float,
    attention_rate: float,
    shown: float,
    crowded_reading: float,
    crowded_multiplying: float,
    link_gb_per_s: float,
    latency_us: float,
) -> MachineFile:
    """Any positive figures give a possible machine.

    `shown` is what a kernel's shorter work adds, as a part of its own time. A `crowded` figure is
    what a core takes longer while all work, which includes waiting for the slowest.
    """
    rates = RatesEntry(f32=_rounded(tflops), f16=_rounded(tflops))
    device = DeviceEntry("core", count, memory, 0, _rounded(gb_per_s), rates)
    overheads = OverheadsEntry(_rounded(launch_us), 0, _rounded(1 - shown), repacks=True)
    overheads.run_us, overheads.attention_rate = _rounded(run_us), _rounded(attention_rate)
    file = MachineFile([device], count, overheads=overheads, batching="static")
    if count > 1:
        file.link = LinkEntry(_rounded(link_gb_per_s), _rounded(latency_us))
        file.shared_gb_per_s = _rounded(count * gb_per_s / (1 + crowded_reading))
        file.shared_tflops = _rounded(count * tflops / (1 + crowded_multiplying))
    return file


def _rounded(number: float) -> float:
    return float(f"{number:.4g}")
