"""The time and the memory of one stage's kernels, on the devices of its ranks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple, cast, get_args

import numpy as np
from xdsl.ir import SSAValue

from ...base.dtypes import Array
from ...base.machine import Machine
from ...base.machine.gpus import PCIE
from ...dialects.collective.ops import AllReduceOp, MeshOp
from ...ir.graph import Mesh
from .demand import Demand, Ledger
from .kernels import Kind
from .points import Point

TIMES: Final = (*get_args(Kind), "launches", "waiting")
"""What a rank spends its time on."""
HOLDINGS: Final = ("weights", "cache", "activations", "reserve")
"""What it spends its memory on."""


class Timing(NamedTuple):
    seconds: float
    spent: Array
    """For each of `TIMES`, a row with each rank's seconds."""


@dataclass(frozen=True)
class Stage:
    """Some consecutive kernels of a graph, or all of them."""

    ledger: Ledger
    demand: Callable[[Point], Demand]
    mesh: Mesh
    span: range
    sends: Sequence[SSAValue]
    """What it passes to later stages."""
    seats: tuple[int, ...]

    def holdings(self, full: Point, runs: Sequence[Point], machine: Machine) -> Array:
        """For each of `HOLDINGS`, a row with each rank's bytes. Caches are longest at `full`."""
        ledger, sizes = self.ledger, self.demand(full).sizes
        held = sizes * np.where(ledger.bits == 16, 1 + machine.overheads.widens, 1)[:, None]

        def own(pairs: Array, sizes: Array) -> Array:
            is_own = (pairs[0] >= self.span.start) & (pairs[0] < self.span.stop)
            return sizes[np.unique(pairs[1, is_own])]

        weights = own(ledger.held, held).sum(axis=0)
        if machine.overheads.repacks:
            weights += own(ledger.read_whole, held).max(axis=0, initial=0)
        if (schedule := ledger.kernels.graph.memory) is not None:
            weights = np.full(len(self.seats), (schedule.peak or 0) - (schedule.activations or 0))
        live = np.max([self._own(self.demand(point).live).max(axis=0) for point in runs], axis=0)
        reserve = [machine.devices[seat].reserve for seat in self.seats]
        return np.array([weights, own(ledger.states, sizes).sum(axis=0), live, reserve])

    def timing(self, point: Point, machine: Machine, busy: int) -> Timing:
        """Of one run, while `busy` devices of the machine are at work."""
        ledger, demand, overheads = self.ledger, self.demand(point), machine.overheads
        turns, kinds = self._own(demand.turns), self._own(ledger.kinds)
        working = self._working(demand, machine, busy) * turns
        working[kinds == "collectives"] = 0
        working[kinds == "attention"] /= overheads.attention_rate
        launches = self._own(ledger.launches)[:, None] * turns * 1e-6 * np.ones(len(self.seats))
        launches *= self._converting(machine)
        exchanges = self._exchanges(demand, machine)
        own = working + launches * overheads.launch_us
        # Ranks meet at each collective, so each stretch between two takes the slowest one's time.
        stretches = np.add.reduceat(own, np.unique([0, *exchanges]), axis=0)
        exchanging = sum(seconds * turns[index, 0] for index, seconds in exchanges.items())
        seconds = float(stretches.max(axis=1).sum() + exchanging)
        host = launches.sum(axis=0) * overheads.prompt_launch_us * (point.length > 1)
        seconds = max(seconds, float(host[0]))
        if (schedule := ledger.kernels.graph.memory) is not None:
            seconds = max(seconds, PCIE.send(schedule.moved or 0))
        seconds += (run := overheads.run_us * 1e-6)
        spent = np.array([working[kinds == kind].sum(axis=0) for kind in TIMES])
        spent[TIMES.index("collectives")] = exchanging
        spent[TIMES.index("launches")] = launches.sum(axis=0) * overheads.launch_us + run
        spent[TIMES.index("waiting")] = np.maximum(seconds - spent.sum(axis=0), 0)
        return Timing(seconds, spent)

    def sent(self, point: Point) -> int:
        return sum(map(self.ledger.sizes_at(point), self.sends))

    def _own(self, rows: Array) -> Array:
        return rows[self.span.start : self.span.stop]

    def _converting(self, machine: Machine) -> Array:
        """For each kernel, the factor by which converting its activations makes them dearer."""
        return np.where(self._own(self.ledger.is_bf16), machine.overheads.bf16_cost, 1)[:, None]

    def _working(self, demand: Demand, machine: Machine, busy: int) -> Array:
        """Each kernel's reading and multiplying, of which the longer hides most of the shorter."""
        devices, overheads = [machine.devices[seat] for seat in self.seats], machine.overheads
        bandwidth = np.array([device.gb_per_s for device in devices])
        bandwidth = np.minimum(bandwidth, (machine.shared_gb_per_s or np.inf) / busy) * 1e9
        bits = self._own(self.ledger.weight_bits)[:, None]
        slowing = np.select(
            [bits < 8, bits == 16], [1 / overheads.four_bit_rate, 1 + overheads.widens], 1
        )
        moved = self._own(demand.moved) * self._converting(machine)
        reading = (self._own(demand.read) * slowing + moved) / bandwidth
        kinds = self.ledger.arithmetic
        rates = [
            [d.tflops.get(best) or d.tflops[wide] for d in devices] for best, wide in kinds.samples
        ]
        tflops = np.minimum(rates, (machine.shared_tflops or np.inf) / busy)
        multiplying = 2e-12 * self._own(demand.work) / tflops[self._own(kinds.indices)]
        shorter = np.minimum(reading, multiplying)
        return reading + multiplying - overheads.overlap * shorter

    def _exchanges(self, demand: Demand, machine: Machine) -> dict[int, float]:
        """The seconds of each collective, by its place in the stage."""
        seconds: dict[int, float] = {}
        known: dict[tuple[object, ...], float] = {}
        largest = demand.sizes.max(axis=1)
        for index, (op, values) in self.ledger.exchanges.items():
            if index in self.span:
                op, size = cast("MeshOp", op), max(largest[values[0]], largest[values[1]])
                if (key := (type(op), op.over, op.group, size)) not in known:
                    known[key] = self._exchange(op, float(size), machine)
                seconds[index - self.span.start] = known[key]
        return seconds

    def _exchange(self, op: MeshOp, size: float, machine: Machine) -> float:
        groups = {tuple(self.mesh.group(rank, op.over)) for rank in range(self.mesh.ranks)}
        teams = [[self.seats[rank] for rank in group] for group in groups]
        if op.group is not None:
            teams = [[team[place] for place in op.groups.members(0)] for team in teams]
        reduces = isinstance(op, AllReduceOp)
        return max(machine.collective_seconds(size, team, reduces=reduces) for team in teams)
