"""What it costs to move bytes between devices."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final

TABLE_SIZES: Final = (16 << 10, 1 << 20, 16 << 20, 256 << 20)
"""The bytes of the all-reduces whose times a link may list."""
_FUSED_LATENCY: Final = 2.6e-6
_FUSED_LATENCY_PER_RANK: Final = 0.12e-6
"""These two give TensorRT-LLM's own all-reduce of 16 KiB on H100: 3 to 4 µs on 2 to 8 ranks."""


@dataclass(frozen=True, eq=False)
class Link:
    gb_per_s: float
    """In one direction, from one device."""
    latency_us: float
    all_reduce_us: Mapping[int, Sequence[float]] = field(default_factory=dict[int, Sequence[float]])
    """Measured times at `TABLE_SIZES`, by the number of ranks. One rate cannot describe PCIe."""
    is_direct: bool = False
    """Whether a kernel can read another device's memory at that rate, as over NVLink."""

    def send(self, size: float) -> float:
        return self.latency_us * 1e-6 + size / (self.gb_per_s * 1e9)

    def all_reduce(self, size: float, ranks: int, *, fused: bool = False) -> float:
        """The seconds for a tensor of `size` bytes. Without a table it is a ring, or a tree."""
        if ranks == 1:
            return 0
        if self.all_reduce_us:
            counts = sorted(self.all_reduce_us)
            times = [_between(size, TABLE_SIZES, self.all_reduce_us[n]) for n in counts]
            seconds = _between(ranks, counts, times) * 1e-6
        else:
            hops = 2 * math.ceil(math.log2(ranks))
            seconds = hops * self.send(size * 2 * (ranks - 1) / ranks / hops)
        if not (fused and self.is_direct):
            return seconds
        latency = _FUSED_LATENCY + _FUSED_LATENCY_PER_RANK * ranks
        reading = size * (ranks - 1) / (self.gb_per_s * 1e9)
        # Each rank reads all others' tensors at once, or else reduces one part and gathers.
        return min(seconds, latency + reading, 2 * (latency + reading * 2 / ranks))


def _between(x: float, xs: Sequence[float], ys: Sequence[float]) -> float:
    """Linear between the points. Below them it is level, and above them in proportion."""
    index = bisect_left(xs, x)
    if index in (0, len(xs)):
        return ys[0] if index == 0 else ys[-1] * x / xs[-1]
    part = (x - xs[index - 1]) / (xs[index] - xs[index - 1])
    return ys[index - 1] + part * (ys[index] - ys[index - 1])
