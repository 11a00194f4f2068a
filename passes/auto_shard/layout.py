"""A way to put a model on some devices, and the explicit passes that give it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Final, Literal, NamedTuple

from ...base.machine import Machine
from ...base.shares import Shares
from ...ir.graph import Mesh
from ...ir.sharding import divisors

TENSOR_AXIS: Final = "tp"
CONTEXT_AXIS: Final = "cp"
_WIDEST: Final = 64
"""The most ranks in a stage, and the most stages."""
_EVERY_COUNT: Final = 16
"""Above so many devices, only whole nodes are tried."""


class Style(NamedTuple):
    """How the ranks of one stage divide it, whatever their number."""

    tensor: bool = False
    experts: bool = False
    """Whole experts lie on the ranks that divide the other weights."""
    sequence: bool = False
    context: Literal["tokens", "caches"] | None = None
    """What a second axis divides."""

    def passes(self, tensor: int, context: int, shares: Shares = ()) -> list[str]:
        passes: list[str] = []
        if self.experts:
            passes.append(f"ep-shard{{over={TENSOR_AXIS} {_size(tensor, shares)}}}")
        if tensor > 1:
            passes.append(f"tp-shard{{{_size(tensor, shares)}{' sequence' * self.sequence}}}")
        if context > 1:
            option = "balance" if self.context == "tokens" else "tokens=false"
            passes.append(f"cp-shard{{ranks={context} {option}}}")
        return passes


@dataclass(frozen=True)
class Layout:
    style: Style
    seats: tuple[int, ...]
    """The device of each rank."""
    tensor: int
    context: int
    shares: Shares = ()
    """Those of the stages, or of the ranks if there is one stage. Even parts have none."""

    @property
    def mesh(self) -> Mesh:
        """Of one stage."""
        return Mesh({TENSOR_AXIS: self.tensor, CONTEXT_AXIS: self.context})

    @property
    def stages(self) -> list[tuple[int, ...]]:
        width = self.tensor * self.context
        return [self.seats[first : first + width] for first in range(0, len(self.seats), width)]

    @property
    def tensor_shares(self) -> Shares:
        return self.shares if len(self.stages) == 1 else ()

    @property
    def holders(self) -> list[tuple[int, ...]]:
        """The devices behind each of `shares`."""
        is_tensor_only = len(self.stages) == 1 and self.context == 1
        return [(seat,) for seat in self.seats] if is_tensor_only else self.stages

    def passes(self) -> list[str]:
        passes, count = (
            self.style.passes(self.tensor, self.context, self.tensor_shares),
            len(self.stages),
        )
        return passes + [f"pp-shard{{{_size(count, self.shares)}}}"] * (count > 1)


def _size(ranks: int, shares: Shares) -> str:
    return f"shares={','.join(f'{share:g}' for share in shares)}" if shares else f"ranks={ranks}"


def layouts(style: Style, seats: tuple[int, ...]) -> Iterator[Layout]:
    """Every mesh of this style on these devices, with even parts."""
    for width in divisors(len(seats)):
        for tensor in divisors(width) if max(width, len(seats) // width) <= _WIDEST else ():
            context = width // tensor
            if context > 1 if style.context else context == 1 and (tensor > 1) == style.tensor:
                yield Layout(style, seats, tensor, context)


def device_sets(machine: Machine, ranks: int | None) -> list[tuple[int, ...]]:
    """The sets worth trying: so many of the fastest devices, of the largest, or of one kind."""
    fastest, devices = machine.fastest_first(), machine.devices
    orders = [fastest, sorted(fastest, key=lambda seat: -devices[seat].memory)]
    orders += [
        [s for s in fastest if devices[s] is kind] for kind in {devices[s]: 0 for s in fastest}
    ]
    sets: dict[tuple[int, ...], None] = {}
    for order in orders:
        for count in range(1, len(order) + 1):
            nodes, spare = divmod(count, machine.node)
            is_round = not spare and (nodes <= 4 or nodes.bit_count() == 1)
            if (
                count == ranks
                if ranks
                else count <= _EVERY_COUNT or is_round or count == len(order)
            ):
                chosen = set(order[:count])
                sets[tuple(seat for seat in machine.usable if seat in chosen)] = None
    return sorted(sets, key=len)


def copies(machine: Machine, seats: Sequence[int]) -> list[tuple[int, ...]]:
    """These devices, and then further sets like them, each of which can run a replica."""
    devices, taken = machine.devices, set(seats)
    free = [seat for seat in machine.usable if seat not in taken]
    pools = [free]
    if len({machine.homes[seat] for seat in seats}) == 1:
        pools = [[*pool] for _, pool in groupby(sorted(free), machine.homes.__getitem__)]
    found = [tuple(seats)]
    for pool in pools:
        while len(pool) >= len(seats):
            twins: list[int] = []
            for seat in seats:
                twins += [each for each in pool if devices[each] is devices[seat]][:1]
                pool = [each for each in pool if each not in twins[-1:]]
            if len(twins) < len(seats):
                break
            found.append(tuple(twins))
    return found
