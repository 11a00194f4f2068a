"""The GPUs that `--machine` knows by name.

The figures come from NVIDIA's aiconfigurator (github.com/ai-dynamo/aiconfigurator at 095f58a,
Apache-2.0): memory, reserves and 80% of the links' rates from `systems/*.yaml`, and the rest from
its measurements of matmuls and NCCL in `systems/data/`. A rate of reading is the slope between bf16
matrices 4096 and 8192 wide, at 1 and 16 rows. A rate of multiplying is that at 8192 rows.

Nobody's measurements are behind these: the rates for f32 (half those for f16) and for int8 (those
for fp8, and on A100 twice those for f16), the latency of a send, and all of the RTX 4090. That has
85% of the rates that waredb.com lists, the PCIe host of the L40S, and a 100 Gb/s network.
"""

from __future__ import annotations

from typing import Final, Literal, TypeAlias

from . import Arithmetic, Device
from .links import Link

_GIB: Final = 1 << 30
_RESERVE: Final = (3584 + 392) << 20
"""For the engine, and for NCCL."""

PCIE: Final = Link(
    20, 7, {2: (8, 75, 850, 13373), 4: (16, 268, 4922, 78355), 8: (42, 863, 19376, 323906)}
)
_NVLINK_3: Final = Link(
    240, 8, {2: (13, 41, 128, 1430), 4: (16, 30, 184, 1927), 8: (23, 39, 217, 2183)}, is_direct=True
)
_NVLINK_4: Final = Link(
    360, 6, {2: (7, 15, 82, 881), 4: (12, 18, 99, 1181), 8: (19, 25, 122, 1092)}, is_direct=True
)
_NVLINK_5: Final = Link(
    720, 6, {2: (11, 14, 53, 521), 4: (16, 19, 96, 659), 8: (27, 30, 99, 715)}, is_direct=True
)
LinkName: TypeAlias = Literal["pcie", "nvlink3", "nvlink4", "nvlink5"]
LINKS: Final[dict[LinkName, Link]] = {
    "pcie": PCIE,
    "nvlink3": _NVLINK_3,
    "nvlink4": _NVLINK_4,
    "nvlink5": _NVLINK_5,
}
_NETWORKS: Final = {rate: Link(rate * 0.8, 10) for rate in (12.5, 25, 50, 100)}
ETHERNET: Final = _NETWORKS[12.5]


def usual_reserve(memory: int) -> int:
    return min(_RESERVE, memory // 6)


def _gpu(
    name: str, gib: int, gb_per_s: float, link: Link, network: float, rates: dict[Arithmetic, float]
) -> tuple[str, Device]:
    rates = {"f32": rates["f16"] / 2, "int8": rates.get("fp8", 2 * rates["f16"]), **rates}
    memory = gib * _GIB
    return name, Device(name, memory, _RESERVE, gb_per_s, rates, link, _NETWORKS[network])


GPUS: Final = dict(
    [
        _gpu("a100", 80, 1590, _NVLINK_3, 25, {"f16": 263}),
        _gpu("h100", 80, 3060, _NVLINK_4, 50, {"f16": 783, "fp8": 1243}),
        _gpu("h200", 141, 4500, _NVLINK_4, 50, {"f16": 806, "fp8": 1243}),
        _gpu("b200", 180, 6410, _NVLINK_5, 100, {"f16": 1492, "fp8": 2335, "fp4": 3864}),
        _gpu("l40s", 45, 740, PCIE, 50, {"f16": 223, "fp8": 360}),
        _gpu("rtx4090", 24, 857, PCIE, 12.5, {"f16": 140, "fp8": 280}),
    ]
)
PEAK_GB_PER_S: Final = {
    "a100": 2039,
    "h100": 3350,
    "h200": 4800,
    "b200": 7700,
    "l40s": 864,
    "rtx4090": 1008,
}
"""The data sheets' rates of memory, which tell these GPUs from others with their names."""
