"""The process that times one core for `--measure-machine`. The first of them writes the figures."""

from __future__ import annotations

import json
import sys
import time
from pathlib import Path
from statistics import median
from typing import Final, NamedTuple

import numpy as np

from .buffers import resident_memory
from .runner import Runner

WIDTH: Final = 768
MANY_ROWS: Final = 128
ROWS: Final = (1, 16, MANY_ROWS)
_ROUNDS: Final = 9


class Timings(NamedTuple):
    """Seconds for one run. The lists have an entry for each of `ROWS`."""

    tiny: float
    """Of a chain that has next to no weights."""
    alone: list[float]
    together: list[float]
    """While every other core runs the whole chain too."""
    divided: list[float]
    resident: int
    """The bytes of a process that has run its part of the divided chain."""


def _seconds(runner: Runner, rows: int) -> float:
    feeds = {"x0": np.random.default_rng(0).standard_normal((rows, WIDTH), np.float32)}
    start = time.perf_counter()
    runner.run(feeds)
    return time.perf_counter() - start


def main(tiny_path: str, whole_path: str, divided_path: str, output: str) -> None:
    divided = Runner(divided_path, threads=1)
    _seconds(divided, 1)
    resident, is_first = resident_memory(), 0 in divided.ranks
    tiny, whole = (Runner(path, threads=1, use_mpi=False) for path in (tiny_path, whole_path))
    rounds: list[list[list[float]]] = []
    for _ in range(_ROUNDS):
        rounds.append([])
        for rows in ROWS:
            _seconds(divided, 1)  # It brings the processes together.
            seconds = [_seconds(divided, rows), _seconds(whole, rows)]
            _seconds(divided, 1)
            rounds[-1].append([*seconds, _seconds(whole, rows) if is_first else 0])
    if is_first:
        parted, together, alone = np.median(rounds, axis=0).T.tolist()
        launches = median(_seconds(tiny, 1) for _ in range(5 * _ROUNDS))
        timings = Timings(launches, alone, together, parted, resident)
        Path(output).write_text(json.dumps(timings._asdict()))


if __name__ == "__main__":
    main(*sys.argv[1:])
