"""Shares the cores of a machine out among the ranks that run on it."""

from __future__ import annotations

import os
import socket
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple


def _cores() -> list[frozenset[int]]:
    """The cores that this process may use, each as its hardware threads."""
    if not hasattr(os, "sched_getaffinity"):
        return [frozenset({cpu}) for cpu in range(os.cpu_count() or 1)]
    siblings: dict[str, set[int]] = defaultdict(set)
    for cpu in sorted(os.sched_getaffinity(0)):
        listing = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        siblings[listing.read_text() if listing.exists() else str(cpu)].add(cpu)
    return [*map(frozenset, siblings.values())]


def shares_of_cores(ranks: int) -> list[frozenset[int]]:
    """The hardware threads to bind each rank to. They are empty if ranks cannot have their own."""
    cores = _cores()
    if len(cores) < ranks or not hasattr(os, "sched_setaffinity"):
        return [frozenset[int]()] * ranks
    edges = pairwise(len(cores) * rank // ranks for rank in range(ranks + 1))
    return [frozenset[int]().union(*cores[start:stop]) for start, stop in edges]


class Seat(NamedTuple):
    """Where a process runs."""

    host: str
    cores: frozenset[frozenset[int]]

    @staticmethod
    def here() -> Seat:
        return Seat(socket.gethostname(), frozenset(_cores()))

    def threads(self, everyone: Sequence[Seat]) -> int:
        """This process's even share of its cores, given the seats of all, its own included."""
        sharing = sum(seat.host == self.host and bool(seat.cores & self.cores) for seat in everyone)
        return max(len(self.cores) // sharing, 1)
