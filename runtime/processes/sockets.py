"""The wire between the processes that our own launcher starts on one machine."""

from __future__ import annotations

import os
import pickle
import select
import signal
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from multiprocessing.connection import Connection
from typing import Any, Final

import numpy as np

from ...base.dtypes import Array
from .wire import Departed, Finish, Lane, Message

_VARIABLE: Final = "MESHWRIGHT_SOCKETS"
_LIFELINE: Final = "MESHWRIGHT_LIFELINE"
GRACE: Final = 2
"""The seconds that a process has to remove its staged files, once it is told to end."""
_BUFFER: Final = 1 << 20
"""What a socket is asked to hold until it is read. The system may grant less."""
_SPIN: Final = 2e-3
"""The seconds that a wait keeps its core. Waking a process takes longer than a small collective."""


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


def _poll_of(link: Connection[Any, Any]) -> Callable[[float], object]:
    (poll := select.poll()).register(link, select.POLLIN)
    return poll.poll


def _widen(link: Connection[Any, Any]) -> int:
    """Enlarge a socket's buffer, and return the bytes that can be written with no reader."""
    with socket.socket(fileno=os.dup(link.fileno())) as end:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER)
        # Linux reports twice the size, as room for its bookkeeping.
        return end.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) // 2


class SocketWire:
    """The system closes the sockets of a process that exits, which ends every wait for it."""

    def __init__(self, links: list[list[Connection[Any, Any]]]) -> None:
        self._links = links
        self.rank, self.size = links.index([]), len(links)
        self._polls = [[*map(_poll_of, lanes)] for lanes in links]
        self._fits = min((_widen(lanes[Lane.IN_TURN]) for lanes in links if lanes), default=0)
        self._senders = defaultdict[tuple[int, Lane], ThreadPoolExecutor](
            lambda: ThreadPoolExecutor(1, "meshwright-send")
        )

    def send(self, data: Message | memoryview, target: int, lane: Lane) -> Finish:
        if lane is Lane.IN_TURN and len(data) <= self._fits:
            self._write(data, target, lane)
            return lambda: None
        # Two processes that wrote to each other at once would both wait for a reader.
        return self._senders[target, lane].submit(self._write, data, target, lane).result

    def receive(self, source: int, lane: Lane) -> Message:
        has_come, deadline = self._polls[source][lane], time.perf_counter() + _SPIN
        while not has_come(0) and time.perf_counter() < deadline:
            os.sched_yield()
        try:
            return self._links[source][lane].recv_bytes()
        except (EOFError, OSError):
            raise Departed.of(source) from None

    def exchange(self, group: tuple[int, ...], sent: Array, received: Array) -> None:
        rows = dict(zip(group, np.broadcast_to(sent, received.shape), strict=True))
        own, lane = self.rank, Lane.IN_TURN
        sends = [self.send(rows[rank].data, rank, lane) for rank in group if rank != own]
        for rank, row in zip(group, received, strict=True):
            row[...] = (
                rows[own] if rank == own else np.frombuffer(self.receive(rank, lane), np.uint8)
            )
        for finish in sends:
            finish()

    def hand(self, value: object, target: int) -> None:
        self._write(pickle.dumps(value, pickle.HIGHEST_PROTOCOL), target, Lane.IN_TURN)

    def take(self, source: int) -> Any:
        return pickle.loads(self.receive(source, Lane.IN_TURN))

    def _write(self, data: Message | memoryview, target: int, lane: Lane) -> None:
        try:
            self._links[target][lane].send_bytes(data)
        except OSError:
            raise Departed.of(target) from None
