"""The wire between the processes that our own launcher starts on one machine."""

from __future__ import annotations

import os
import pickle
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from multiprocessing.connection import Connection
from typing import Any, Final

import numpy as np

from ...base.dtypes import Array
from .wire import Departed, Finish, Lane

_VARIABLE: Final = "MESHWRIGHT_SOCKETS"
_LIFELINE: Final = "MESHWRIGHT_LIFELINE"
GRACE: Final = 2
"""The seconds that a process has to remove its staged files, once it is told to end."""
_FITS_A_BUFFER: Final = 4 << 10
"""So much can be written to a socket that nobody is reading yet, on every system."""


def environment(descriptors: Sequence[Sequence[int]], lifeline: int) -> Mapping[str, str]:
    """What tells a process its sockets: for each other rank, one for each lane.

    `lifeline` is a pipe whose other end only the launcher holds.
    """
    listed = ";".join(",".join(map(str, lanes)) for lanes in descriptors)
    return {_VARIABLE: listed, _LIFELINE: str(lifeline)}


def launched() -> bool:
    return _VARIABLE in os.environ


@cache
def join() -> SocketWire:
    threading.Thread(target=_end_with_launcher, name="meshwright-lifeline", daemon=True).start()
    ranks = os.environ[_VARIABLE].split(";")
    return SocketWire([[Connection(int(fd)) for fd in each.split(",") if fd] for each in ranks])


def _end_with_launcher() -> None:
    """A launcher that is killed cannot end its ranks, which would keep their cores and GPUs."""
    os.read(int(os.environ[_LIFELINE]), 1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE)
    os.kill(os.getpid(), signal.SIGKILL)


class SocketWire:
    """The system closes the sockets of a process that exits, which ends every wait for it."""

    def __init__(self, links: list[list[Connection[Any, Any]]]) -> None:
        self._links = links
        self.rank, self.size = links.index([]), len(links)
        self._senders = defaultdict[tuple[int, Lane], ThreadPoolExecutor](
            lambda: ThreadPoolExecutor(1, "meshwright-send")
        )

    def send(self, data: Array, target: int, lane: Lane) -> Finish:
        if lane is Lane.IN_TURN and data.size <= _FITS_A_BUFFER:
            self._write(data, target, lane)
            return lambda: None
        # Two processes that wrote to each other at once would both wait for a reader.
        return self._senders[target, lane].submit(self._write, data, target, lane).result

    def receive(self, source: int, lane: Lane) -> Array:
        try:
            return np.frombuffer(self._links[source][lane].recv_bytes(), np.uint8)
        except (EOFError, OSError):
            raise Departed.of(source) from None

    def exchange(self, group: tuple[int, ...], sent: Array, received: Array) -> None:
        rows = dict(zip(group, np.broadcast_to(sent, received.shape), strict=True))
        sends = [self.send(rows[rank], rank, Lane.IN_TURN) for rank in group if rank != self.rank]
        for rank, row in zip(group, received, strict=True):
            row[...] = rows[rank] if rank == self.rank else self.receive(rank, Lane.IN_TURN)
        for finish in sends:
            finish()

    def hand(self, value: object, target: int) -> None:
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        self._write(np.frombuffer(data, np.uint8), target, Lane.IN_TURN)

    def take(self, source: int) -> Any:
        return pickle.loads(self.receive(source, Lane.IN_TURN).data)

    def _write(self, data: Array, target: int, lane: Lane) -> None:
        try:
            self._links[target][lane].send_bytes(data.data)
        except OSError:
            raise Departed.of(target) from None
