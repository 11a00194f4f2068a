"""Describes this machine's cores as devices.

The real runtime is timed on sample decoders, whole and divided. The description has the figures
with which the estimates for those decoders come nearest to the timings.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Final, NamedTuple

import numpy as np

from ...base.dtypes import Array
from ...base.errors import Diagnostic, MeshwrightError, UsageError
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
_LEAST_PULL: Final = 0.05
_PULL_PER_ERROR: Final = 2
"""Figures can stand in for each other, so noisy timings move them less from the start."""
_TRUSTED: Final = 0.15
"""The mean error at the timings above which the figures are in doubt."""


class Figures(NamedTuple):
    """What is fitted, and where the fit starts. Any positive numbers give a possible machine.

    Those without a word of their own are as in the file.
    """

    gb_per_s: float = 15.0
    tflops: float = 0.1
    launch_us: float = 20.0
    run_us: float = 2000.0
    attention_rate: float = 0.5
    bf16_cost: float = 4.0
    not_overlapped: float = 1.5
    """One less the `overlap`."""
    reading_delay: float = 0.25
    multiplying_delay: float = 0.15
    """By what part a core takes longer while all work. It includes waiting for the slowest."""
    link_gb_per_s: float = 1.0
    latency_us: float = 50.0

    def as_file(self, count: int) -> MachineFile:
        rate, memory = _rounded(self.tflops), usable_memory()
        core = DeviceEntry("core", count, memory, reserve=0, gb_per_s=_rounded(self.gb_per_s))
        core.tflops = RatesEntry(f32=rate, f16=rate)
        file = MachineFile([core], node=count, shared_memory=memory, batching="static")
        file.overheads = OverheadsEntry(
            launch_us=_rounded(self.launch_us),
            prompt_launch_us=0,
            run_us=_rounded(self.run_us),
            attention_rate=_rounded(self.attention_rate),
            overlap=_rounded(1 - self.not_overlapped),
            repacks=True,
            widens=True,
            bf16_cost=_rounded(self.bf16_cost),
        )
        if count > 1:
            file.link = LinkEntry(_rounded(self.link_gb_per_s), _rounded(self.latency_us))
            file.shared_gb_per_s = _rounded(count * self.gb_per_s / (1 + self.reading_delay))
            file.shared_tflops = _rounded(count * self.tflops / (1 + self.multiplying_delay))
        return file


def measure_cores(ranks: int | None, say: Callable[[Diagnostic], None]) -> MachineFile:
    cores = len(Seat.here().cores)
    if (count := ranks or min(cores, _MOST_CORES)) > cores:
        raise UsageError(f"--measure-machine: {count} ranks need as many cores; there are {cores}")
    say(Diagnostic("remark", "timing the cores takes about a minute, and 1 GB in TMPDIR"))
    models = samples(count)
    try:
        timings = _time(models, count)
    except OSError as error:
        raise MeshwrightError(f"cannot time {count} cores: {error.strerror or error}") from None
    return describe_cores(models, timings, count, say)


def samples(count: int) -> list[Model]:
    """The models to time on so many cores. The first has a rank on each."""
    models: list[Model] = []
    for name in ("tp-shard", "pp-shard") if count > 1 else ():
        models.append(parse(sample_decoder(*_DEEP, "f32")))
        models[-1].run(name, ranks=count)
    whole = ((*_DEEP, "f32"), (*_WIDE, "f32"), (*_DEEP, "bf16"))
    return [*models, *(parse(sample_decoder(*each)) for each in whole)]


def _time(models: Sequence[Model], count: int) -> Timings:
    with TemporaryDirectory(prefix="meshwright-") as name:
        output = Path(name, "timings.json")
        plans = [m.save(Path(name, f"{i}.onnx"), flush=False) for i, m in enumerate(models)]
        if launch([sys.executable, "-P", "-m", timer.__name__, *map(str, (output, *plans))], count):
            raise MeshwrightError("the processes that time this machine failed")
        return Timings(*json.loads(output.read_text()))


def describe_cores(
    models: Sequence[Model], timings: Timings, count: int, say: Callable[[Diagnostic], None]
) -> MachineFile:
    guess = machine_of(Figures().as_file(count))
    stages = [stages_of(model.module, guess, LOADS[0], {}) for model in models]

    def errors(**figures: float) -> Array:
        machine = machine_of(Figures(**figures).as_file(count))
        seconds = [[forecast(*each, machine, load).request for load in LOADS] for each in stages]
        return np.log(np.divide(seconds, timings.seconds)).ravel()

    figures = fit(errors, start := Figures()._asdict(), _LEAST_PULL)
    if (pull := _PULL_PER_ERROR * float(errors(**figures).std())) > _LEAST_PULL:
        figures = fit(errors, start, pull)
    error = float(np.expm1(np.abs(errors(**figures)).mean()))
    message = f"the figures are {error:.0%} off the timings on average"
    if error > _TRUSTED:
        say(Diagnostic("warning", f"{message}; measure again while nothing else runs"))
    else:
        say(Diagnostic("remark", message))
    file = Figures(**figures).as_file(count)
    held = forecast(*stages[0], guess, LOADS[-1]).memory[0]
    file.devices[0].reserve = max(timings.resident - held, 0)
    return file


def _rounded(number: float) -> float:
    return float(f"{number:.4g}")
