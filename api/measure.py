"""`opt-tool --measure-machine`: describes this machine in a file for `--machine`.

GPUs are recognised by name. Without any, each core is a device, and the real runtime is timed on a
chain of MLPs: on one core, on all at once, and divided over them.
"""

from __future__ import annotations

import json
import sys
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Final

import numpy as np
from msgspec import to_builtins

from ..base.errors import MeshwrightError, UsageError
from ..base.machine.gpus import GPUS
from ..base.machine.reading import DeviceEntry, LinkEntry, MachineFile, OverheadsEntry, RatesEntry
from ..base.outputs import Outputs
from ..base.staging import staged
from ..runtime import timer
from ..runtime.buffers import usable_memory
from ..runtime.gpu.device import count_gpus, memory_of_gpu, name_of_gpu
from ..runtime.processes.cores import Seat
from ..runtime.processes.launcher import launch
from ..runtime.timer import MANY_ROWS, ROWS, WIDTH, Timings
from .model import parse

_BLOCKS: Final = 24
_HIDDEN: Final = 2048
_TINY_HIDDEN: Final = 8
_KERNELS_PER_BLOCK: Final = 4
_MOST_CORES: Final = 8
"""Those that are timed together, unless `--ranks` says otherwise. Each holds the whole chain."""


def write_description(path: Path, ranks: int | None) -> None:
    if path.suffix.lower() != ".json":
        raise UsageError(f'--measure-machine: "{path}" must end in .json')
    with staged(path, Outputs(), "--measure-machine") as stage:
        content = to_builtins(_gpus() or _cores(ranks))
        stage.add(path.name).write_text(json.dumps(content, indent=2) + "\n", "utf-8")


def _gpus() -> MachineFile | None:
    names: list[str] = []
    with suppress(MeshwrightError):
        names = [*map(name_of_gpu, range(count_gpus()))]
    entries: list[DeviceEntry] = []
    for name, alike in groupby(names):
        words = name.lower().replace("rtx ", "rtx").replace("-", " ").split()
        if (known := next((word for word in words if word in GPUS), None)) is None:
            raise MeshwrightError(
                f"there are no figures for this machine's {name}; describe it in a JSON file"
            )
        entries.append(DeviceEntry(known, len(list(alike)), memory_of_gpu(names.index(name))))
    return MachineFile(entries, node=len(names)) if entries else None


def _cores(ranks: int | None) -> MachineFile:
    cores = len(Seat.here().cores)
    if (count := ranks or min(cores, _MOST_CORES)) > cores:
        raise UsageError(f"--measure-machine: {count} ranks need as many cores; there are {cores}")
    with TemporaryDirectory(prefix="meshwright-") as name:
        folder = Path(name)
        parse(_chain(_TINY_HIDDEN)).save(folder / "tiny.onnx", flush=False)
        whole = (model := parse(_chain(_HIDDEN))).save(folder / "whole.onnx", flush=False)
        model.run("tp-shard", ranks=count)
        divided = model.save(folder / "divided.onnx", flush=False)
        paths = (folder / "tiny.onnx", whole, divided, folder / "timings.json")
        if launch([sys.executable, "-P", "-m", timer.__name__, *map(str, paths)], count):
            raise MeshwrightError("the processes that time this machine failed")
        return describe_cores(Timings(**json.loads(paths[-1].read_text())), count)


def describe_cores(timings: Timings, count: int) -> MachineFile:
    """The figures with which the estimates would give these timings for the chain."""
    weights, launches = 2 * WIDTH * _HIDDEN * _BLOCKS, timings.tiny
    alone, together = (np.maximum(np.array(t) - launches, 1e-6) for t in timings[1:3])
    rows = np.array(ROWS)

    def solve(seconds: np.ndarray, overlap: float) -> tuple[float, float, float]:
        """The times to read the weights and to multiply a row, and the error at the middle size."""
        shown = 1 - overlap
        reading, row = np.linalg.solve([[1, shown], [shown, MANY_ROWS]], seconds[[0, -1]])
        middle = reading + row * rows[1] - overlap * min(reading, row * rows[1])
        return max(reading, 1e-6), max(row, 1e-9), abs(middle - seconds[1])

    overlap = min(np.linspace(0, 1, 11).tolist(), key=lambda each: solve(alone, each)[2])
    (reading, row, _), (crowded_reading, crowded_row, _) = (
        solve(each, overlap) for each in (alone, together)
    )
    device = DeviceEntry(
        "core",
        count,
        memory=usable_memory() // count,
        reserve=max(timings.resident - 4 * weights // count, 0),
        gb_per_s=_rounded(4e-9 * weights / reading),
        tflops=RatesEntry(*[_rounded(2e-12 * weights / row)] * 2),
    )
    launch_us = _rounded(1e6 * launches / (_BLOCKS * _KERNELS_PER_BLOCK))
    file = MachineFile([device], count, batching="static")
    file.overheads = OverheadsEntry(launch_us, 0, overlap=round(overlap, 1), repacks=True)
    if count > 1:
        file.shared_gb_per_s = _rounded(4e-9 * weights / crowded_reading * count)
        file.shared_tflops = _rounded(2e-12 * weights / crowded_row * count)
        exchanges = (np.array(timings.divided) - launches - together / count) / _BLOCKS
        file.link = _link(float(exchanges[0]), float(exchanges[-1]), count)
    return file


def _link(one_row: float, many_rows: float, count: int) -> LinkEntry:
    """From the seconds of two all-reduces, which include waiting for the slowest core."""
    hops, sent = 2 * (count - 1).bit_length(), 4 * WIDTH * MANY_ROWS * 2 * (count - 1) / count
    latency = max(one_row, 1e-6)
    rate = sent / max(many_rows - latency, latency / 10)
    return LinkEntry(_rounded(rate * 1e-9), _rounded(latency / hops * 1e6))


def _rounded(number: float) -> float:
    return float(f"{number:.3g}")


def _chain(hidden: int) -> str:
    wide, inner = f"f32[rows, {WIDTH}]", f"f32[rows, {hidden}]"
    lines = [f"onnx.graph @main(%x0: {wide}) {{", f"%gain = onnx.Constant random(0) : f32[{WIDTH}]"]
    for i in range(_BLOCKS):
        lines += [
            f"%up{i} = onnx.Constant random({2 * i + 1}) : f32[{WIDTH}, {hidden}]",
            f"%down{i} = onnx.Constant random({2 * i + 2}) : f32[{hidden}, {WIDTH}]",
            f"%n{i} = onnx.LayerNormalization %x{i}, %gain : {wide}",
            f"%h{i} = onnx.MatMul %n{i}, %up{i} : {inner}",
            f"%s{i} = onnx.Sigmoid %h{i} : {inner}",
            f"%a{i} = onnx.Mul %h{i}, %s{i} : {inner}",
            f"%o{i} = onnx.MatMul %a{i}, %down{i} : {wide}",
            f"%x{i + 1} = onnx.Add %x{i}, %o{i} : {wide}",
        ]
    return "\n".join([*lines, f"onnx.return %x{_BLOCKS}", "}"])
