"""The devices that a model is planned for, and the links between them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Final, Literal, TypeAlias

from ..errors import MeshwrightError
from ..wording import counted
from .links import Link

Arithmetic: TypeAlias = Literal["f32", "f16", "fp8", "int8", "fp4"]
"""The kinds of multiplier that a device may have. `f16` stands for bf16 too."""

_ONE_WAY: Final = 0.6
"""The time of a gather, a scatter or an all-to-all, as a part of that of an all-reduce."""


@dataclass(frozen=True)
class Overheads:
    """What an engine spends beside reading and multiplying. `benchmarks/estimates.py` fits it."""

    launch_us: float = 5.3
    """For each kernel."""
    prompt_launch_us: float = 36.0
    """For each kernel of a prompt, which is launched from the host while earlier ones run."""
    run_us: float = 0.0
    """For each run of a stage, in which the host gathers the inputs and chooses the tokens."""
    attention_rate: float = 1.0
    """The part of a matmul's rates that attention reaches."""
    four_bit_rate: float = 0.73
    """The part of the memory's rate at which weights narrower than a byte are read."""
    queueing: float = 0.76
    """The prompts that a new request waits for, for each doubling of the requests in flight."""
    overlap: float = 0.9
    """The part of the shorter of a kernel's reading and multiplying that the longer one hides.

    It is negative where they hinder each other, as on a core that multiplies a few rows.
    """
    repacks: bool = False
    """Whether matrices are copied into another layout, so that the largest is there twice."""
    widens: bool = False
    """Whether weights of 16 bits are held and read in 32, as onnxruntime does on a core."""
    bf16_cost: float = 1.0
    """A factor on launches and activations in bf16, where each op converts to f32 and back."""


@dataclass(frozen=True, eq=False)
class Device:
    """Rates are those that large matmuls reach, which are below those of a data sheet."""

    name: str
    memory: int
    reserve: int
    """The bytes that the driver, the engine and its collectives take."""
    gb_per_s: float
    tflops: Mapping[Arithmetic, float]
    link: Link
    """To its like in one node."""
    network: Link
    """To other nodes."""


@dataclass(frozen=True, eq=False)
class Machine:
    devices: tuple[Device, ...]
    node: int
    """How many consecutive devices make a node."""
    mixed_link: Link
    """Between unlike devices in one node."""
    collectives: Literal["nccl", "fused"] = "nccl"
    batching: Literal["continuous", "static"] = "continuous"
    """Whether requests come and go while others run, or all start and end together."""
    shared_gb_per_s: float | None = None
    shared_tflops: float | None = None
    """The most that all devices can do together, if they hinder each other as cores do."""
    shared_memory: int | None = None
    """The most that all can hold together."""
    overheads: Overheads = Overheads()
    use: tuple[int, ...] = ()
    """The devices that may be used, in the order of the ranks; by default all."""
    text: str = ""
    """The value of `--machine` that gives this machine, but for `use`."""

    @property
    def usable(self) -> tuple[int, ...]:
        return self.use or tuple(range(len(self.devices)))

    @cached_property
    def homes(self) -> list[int]:
        """The node of each device. Like devices stay together, unless that takes more nodes."""
        packed = [index // self.node for index in range(len(self.devices))]
        places: list[int] = []
        for _, run in groupby(self.devices):
            count, first = len(list(run)), places[-1] + 1 if places else 0
            if count > (free := -first % self.node):
                first += free
            places += range(first, first + count)
        together = [place // self.node for place in places]
        return together if together[-1] == packed[-1] else packed

    def fastest_first(self) -> list[int]:
        devices = self.devices
        return sorted(self.usable, key=lambda i: (-devices[i].gb_per_s, -devices[i].memory))

    def seats(self, ranks: int) -> tuple[int, ...]:
        """The device of each rank: the fastest ones, in the machine's order."""
        if ranks > len(self.usable):
            raise MeshwrightError(
                f"the model has {ranks} ranks, and --machine has only "
                f"{counted(len(self.usable), 'device')}"
            )
        chosen = set(self.fastest_first()[:ranks])
        return tuple(index for index in self.usable if index in chosen)

    def only(self, seats: Sequence[int]) -> Machine:
        """A machine on which a model of as many ranks gets these devices."""
        return self if self.seats(len(seats)) == tuple(seats) else replace(self, use=tuple(seats))

    def among(self, ranks: int) -> Machine:
        """The machine as each of so many ranks sees it, with an equal part of any shared memory."""
        if self.shared_memory is None:
            return self
        part = self.shared_memory // ranks
        own = {each: replace(each, memory=min(each.memory, part)) for each in set(self.devices)}
        return replace(self, devices=tuple(own[each] for each in self.devices))

    def __str__(self) -> str:
        return self.text + (f",use={'+'.join(map(str, self.use))}" if self.use else "")

    def describe(self, seats: Sequence[int]) -> str:
        names = groupby(self.devices[index].name for index in seats)
        return "+".join(f"{len(list(run))}x{name}" for name, run in names)

    def link(self, seats: Sequence[int]) -> Link:
        """The link that limits what these devices pass to each other."""
        devices = [self.devices[index] for index in seats]
        if len({self.homes[index] for index in seats}) > 1:
            return min((device.network for device in devices), key=lambda link: link.gb_per_s)
        return devices[0].link if len({each.name for each in devices}) == 1 else self.mixed_link

    def collective_seconds(self, size: float, seats: Sequence[int], *, reduces: bool) -> float:
        """For a tensor of `size` bytes in all. `reduces` is for an all-reduce.

        Over several nodes, each reduces within itself, and its devices each send a part onwards.
        """
        nodes = Counter(self.homes[index] for index in seats)
        fused = reduces and self.collectives == "fused" and len(nodes) == 1
        teams = ([index for index in seats if self.homes[index] == node] for node in nodes)
        seconds = max(self.link(team).all_reduce(size, len(team), fused=fused) for team in teams)
        seconds += self.link(seats).all_reduce(size / min(nodes.values()), len(nodes))
        return seconds * (1 if reduces else _ONE_WAY)
