"""What requests see of a pipeline of one stage or more, and what each rank holds for them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Final

import numpy as np

from ...base.dtypes import Array
from ...base.load import DEFAULT_CHUNK, Load, chunk_for_stages
from ...base.machine import Machine
from .points import Point
from .stage import HOLDINGS, TIMES, Stage, Timing

_ENGINE_CHUNK: Final = 2048
"""The most tokens of a prompt that a serving engine reads in one run."""


@dataclass(frozen=True)
class Forecast:
    """An estimate, with all that lies behind it. Arrays have a column for each rank."""

    machine: Machine
    load: Load
    seats: tuple[int, ...]
    first_token: float
    token: float
    """Both are in seconds."""
    holdings: Array
    """Bytes, with a row for each of `HOLDINGS`."""
    spent: Array
    """Seconds between two tokens, with a row for each of `TIMES`, and one for others' prompts."""
    results: int
    """The tokens that a request gets; one if the model does not generate."""
    assumes_rounding: bool
    """Whether a matmul of float activations is priced at a device's rate for narrow types."""

    @property
    def memory(self) -> list[int]:
        return [math.ceil(total) for total in self.holdings.sum(axis=0)]

    @property
    def excess(self) -> list[int]:
        """The bytes that each rank lacks; negative where it has room."""
        devices = self.machine.devices
        return [need - devices[at].memory for need, at in zip(self.memory, self.seats, strict=True)]

    @property
    def fullness(self) -> float:
        """The part of its device's memory that the fullest rank takes."""
        needs = zip(self.memory, self.excess, strict=True)
        return max(need / (need - excess) for need, excess in needs)

    @property
    def fits(self) -> bool:
        return max(self.excess) <= 0

    @property
    def request(self) -> float:
        """The seconds from a request's arrival to its last token."""
        return self.first_token + self.token * (self.results - 1)


def forecast(
    stages: Sequence[Stage], encoder: Sequence[Stage], machine: Machine, load: Load
) -> Forecast:
    """`encoder` is the stages of a graph that runs once for each prompt, on the same ranks."""
    generation, requests = stages[0].ledger.ports.generation, load.requests
    fixed = stages[0].ledger.ports.fixed_rows
    batches = -(-requests // fixed) if fixed else min(len(stages), requests)
    rows, is_static = -(-requests // batches), machine.batching == "static"
    prompt, chunks, step, last = _runs(stages, load, rows, is_static)
    pipeline = _Pipeline(stages, machine)
    token, spent = pipeline.in_a_ring(step, batches)
    source = Point(prompt.rows, load.prompt)
    encoding = _Pipeline(encoder, machine).in_a_line(source, 1)[0] if encoder else 0
    waits = 0.0
    if generation is None:
        first = pipeline.in_a_line(step, batches)[0]
    elif is_static:
        first = encoding * batches + pipeline.in_a_line(prompt, chunks * batches)[0]
    else:  # Each other request brings a prompt while this one generates, and the tokens wait.
        alone, busiest = (each + encoding for each in pipeline.in_a_line(prompt, chunks))
        waits = (requests - 1) * busiest / load.output
        # The first token waits like any other, or short answers would outrun their prompts.
        queue = max(busiest * machine.overheads.queueing * math.log2(requests), waits)
        first = alone + queue + token * (requests > 1)
    full = Point(requests, 1, load.prompt + load.output)
    runs = [prompt._replace(past=max(load.prompt - prompt.length, 0) * bool(prompt.past)), last]
    holdings = np.hstack([stage.holdings(full, runs, machine) for stage in stages])
    holdings[HOLDINGS.index("cache")] *= batches if fixed else 1
    if encoder:
        more = np.hstack([stage.holdings(source, [source], machine) for stage in encoder])
        holdings[: HOLDINGS.index("reserve")] += more[: HOLDINGS.index("reserve")]
    seats = tuple(seat for stage in stages for seat in stage.seats)
    spent = np.vstack([spent, np.full(len(seats), waits)])
    results = 1 if generation is None else load.output
    rates = {kind for seat in seats for kind in machine.devices[seat].tflops}
    rounds = any(stage.ledger.unrounded & rates for stage in stages)
    machine = machine.among(len(seats))
    return Forecast(machine, load, seats, first, token + waits, holdings, spent, results, rounds)


def _runs(
    stages: Sequence[Stage], load: Load, rows: int, is_static: bool
) -> tuple[Point, int, Point, Point]:
    """The average chunk of a prompt and their number, the average step, and the last step."""
    generation, prompt = stages[0].ledger.ports.generation, load.prompt
    if generation is None:
        return Point(rows, prompt), 1, Point(rows, prompt), Point(rows, prompt)
    start = 1 if generation.encoder and generation.placeholder is None else prompt
    together = rows if is_static else 1
    lengths = (start + load.output // 2, start + load.output)
    if not generation.states:  # Each token takes a run over all the earlier ones.
        return Point(together, start), 1, Point(rows, lengths[0]), Point(rows, lengths[1])
    chunk = DEFAULT_CHUNK if is_static else _ENGINE_CHUNK
    if is_static and len(stages) > 1:
        chunk = chunk_for_stages(chunk, start, rows)
    chunks = -(-start // (generation.step or chunk))
    length = -(-start // chunks)
    average = Point(together, length, length * (chunks - 1) // 2)
    return average, chunks, Point(rows, 1, lengths[0]), Point(rows, 1, lengths[1])


@dataclass(frozen=True)
class _Pipeline:
    stages: Sequence[Stage]
    machine: Machine

    def _timings(self, point: Point, runs: int) -> tuple[list[Timing], float]:
        """Each stage's own time, and that of all sends."""
        machine, busy = self.machine, min(runs, len(self.stages)) * len(self.stages[0].seats)
        sends = sum(
            machine.link([stage.seats[0], later.seats[0]]).send(stage.sent(point))
            for stage, later in pairwise(self.stages)
        )
        return [stage.timing(point, machine, busy) for stage in self.stages], sends

    def in_a_line(self, point: Point, runs: int) -> tuple[float, float]:
        """The seconds until the last of so many runs is through, and those of the busiest stage."""
        timings, sends = self._timings(point, runs)
        each = [timing.seconds for timing in timings]
        return sum(each) + sends + (runs - 1) * max(each), runs * max(each)

    def in_a_ring(self, point: Point, batches: int) -> tuple[float, Array]:
        """The seconds of a round in which each batch needs its last result, and how they go.

        With fewer batches than stages, or with uneven stages, the others wait.
        """
        timings, sends = self._timings(point, batches)
        each = [timing.seconds for timing in timings]
        seconds = max(sum(each) + sends, batches * max(each))
        spent = np.hstack([timing.spent for timing in timings]) * batches
        spent[TIMES.index("waiting")] += np.maximum(seconds - spent.sum(axis=0), 0)
        return seconds, spent
