"""Describes this machine's GPUs from what their driver says. Nothing is run on them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Final

from msgspec import structs

from ...base.errors import Diagnostic, MeshwrightError
from ...base.machine.gpus import PEAK_GB_PER_S, LinkName
from ...base.machine.reading import DeviceEntry, MachineFile, RatesEntry
from ...runtime.gpu.device import GpuFacts, have_nvlink

_BRANDS: Final = ("nvidia", "geforce", "tesla")
_READING: Final = 0.85
_MULTIPLYING: Final = 0.7
_NARROWING: Final = 1.6
"""What the named GPUs reach of their peaks, and what they gain by each halving of the bits."""
_ALIKE: Final = 0.06
"""Rates of memory that differ by less than this part are those of one card."""
_FLOPS: Final = {
    (7, 5): 1024,
    (8, 0): 2048,
    (8, 6): 1024,
    (8, 9): 1024,
    (9, 0): 4096,
    (10, 0): 8192,
    (10, 3): 8192,
    (12, 0): 1024,
    (12, 1): 1024,
}
"""In f16, for each multiprocessor and clock, by compute capability. They give the data sheets'
rates. A GeForce has half of them where the sums are in f32."""
_NVLINKS: Final[dict[tuple[int, int], LinkName]] = {
    (8, 0): "nvlink3",
    (9, 0): "nvlink4",
    (10, 0): "nvlink5",
    (10, 3): "nvlink5",
}


def describe_gpus(count: int, say: Callable[[Diagnostic], None]) -> MachineFile:
    gpus = [*map(GpuFacts.of, range(count))]
    kinds = {gpu: _entry(gpu, say) for gpu in dict.fromkeys(gpus)}
    for gpu, entry in kinds.items():
        indices = [index for index, each in enumerate(gpus) if each == gpu]
        if len(indices) > 1 and gpu.capability in _NVLINKS:
            entry.link = _link(gpu, indices, say)
    entries = [structs.replace(kinds[gpu], count=len([*alike])) for gpu, alike in groupby(gpus)]
    return MachineFile(entries, node=count)


def _link(gpu: GpuFacts, indices: Sequence[int], say: Callable[[Diagnostic], None]) -> LinkName:
    """The same GPUs are sold with and without NVLink."""
    try:
        if have_nvlink(indices):
            return _NVLINKS[gpu.capability]
        say(Diagnostic("remark", f"NVLink does not join every {gpu.name}, so their link is pcie"))
    except MeshwrightError as error:
        say(Diagnostic("warning", f'"link" is taken to be pcie, since {error.message}'))
    return "pcie"


def _entry(gpu: GpuFacts, say: Callable[[Diagnostic], None]) -> DeviceEntry:
    """A GPU has a known one's figures only if its memory is as fast: a name covers several."""
    words = gpu.name.lower().replace("rtx ", "rtx").replace("-", " ").split()
    peak = 2 * gpu.memory_hertz * gpu.bus_bits / 8e9
    for word in words:
        if word in PEAK_GB_PER_S and abs(peak / PEAK_GB_PER_S[word] - 1) < _ALIKE:
            return DeviceEntry(word, memory=gpu.memory)
    if gpu.capability not in _FLOPS or not peak:
        raise MeshwrightError(
            f"there are no figures for this machine's {gpu.name}; describe it in a JSON file, "
            "or hide it with CUDA_VISIBLE_DEVICES"
        )
    say(Diagnostic("remark", f"the rates of the {gpu.name} are worked out from its clocks"))
    flops = _FLOPS[gpu.capability] / (2 if "geforce" in words else 1)
    wide = round(_MULTIPLYING * flops * gpu.multiprocessors * gpu.hertz / 1e12)
    rates = RatesEntry(f16=wide, int8=round(wide * _NARROWING))
    rates.fp8 = rates.int8 if gpu.capability >= (8, 9) else None
    rates.fp4 = round(wide * _NARROWING**2) if gpu.capability >= (10, 0) else None
    name = "-".join(word for word in words if word not in _BRANDS)
    return DeviceEntry(name, memory=gpu.memory, gb_per_s=round(_READING * peak), tflops=rates)
