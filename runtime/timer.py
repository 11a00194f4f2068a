"""The process that times one core for `--measure-machine`. The first of them writes the figures."""

from __future__ import annotations

import json
import sys
import time
from pathlib import Path
from typing import Final, NamedTuple

import numpy as np

from ..base.load import Load
from .buffers import resident_memory
from .generation.generator import Generator
from .plan import Plan

LOADS: Final = (Load(1, 96, 1), Load(1, 448, 1), Load(1, 1, 8), Load(3, 1, 6), Load(12, 1, 6))
"""Prompts without answers, and answers without prompts. In the long one, attention shows."""
_ROUNDS: Final = 7


class Timings(NamedTuple):
    seconds: list[list[float]]
    """For each plan, what each of `LOADS` takes."""
    resident: int
    """The bytes of a process that has run its rank of the first plan, and no other."""


def _seconds(generator: Generator, load: Load) -> float:
    prompts = [range(first, first + load.prompt) for first in range(load.requests)]
    start = time.perf_counter()
    generator.generate(*prompts, max_new_tokens=load.output)
    return time.perf_counter() - start


def main(output: str, *paths: str) -> None:
    """The first plan has a rank for each process. One of a single rank runs on the first core."""
    generators = [first := Generator(paths[0], threads=1)]
    _seconds(first, LOADS[-1])
    resident, is_first = resident_memory(), 0 in first.runner.ranks
    for path in paths[1:]:
        if (is_shared := len(Plan.read(Path(path)).ranks) > 1) or is_first:
            generators.append(Generator(path, threads=1, use_mpi=None if is_shared else False))
            _seconds(generators[-1], LOADS[-1])
    # The plans take turns, so that a busy spell of the machine slows them all alike.
    rounds = [[[_seconds(g, load) for g in generators] for load in LOADS] for _ in range(_ROUNDS)]
    if is_first:
        usual = np.sort(rounds, axis=0)[1:-1].mean(axis=0)
        Path(output).write_text(json.dumps(Timings(usual.T.tolist(), resident)))


if __name__ == "__main__":
    main(*sys.argv[1:])
