"""Messages between two processes of an MPI job.

Every wait for another process begins here. One that exits says so to all the others, so that none
waits for it for ever.
"""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from typing import Any, Final

from ..base.errors import MeshwrightError

_IN_TURN: Final = 0
"""The tag of messages that both sides handle at the same point of their programs."""
_POSTED: Final = 1
"""The tag of messages that wait until they are fetched."""
_PARCEL: Final = 2
_LEFT: Final = "left"


class Mail:
    def __init__(self, job: Any) -> None:
        self.job = job
        self._large = import_module("mpi4py.util.pkl5").Intracomm(job)
        """It sends arrays without copying them, and past MPI's limit of 2 GiB."""
        self._others = [rank for rank in range(job.size) if rank != job.rank]
        self._posts = 0
        self._unfinished: list[Any] = []
        self._departed: int | None = None

    def meet(self, group: Sequence[int], value: object) -> list[Any]:
        """Each member's small value, once all have come."""
        own = self.job.rank
        sends = [self.job.isend((value,), rank, _IN_TURN) for rank in group if rank != own]
        values = [value if rank == own else self._next(rank, _IN_TURN)[0] for rank in group]
        for send in sends:
            send.wait()
        return values

    def send(self, value: object, target: int) -> None:
        """Wait until `target` takes a large value: MPI moves it only while both are inside MPI."""
        self.job.send((), target, _IN_TURN)
        self._large.send(value, target, _PARCEL)

    def receive(self, source: int) -> Any:
        if self._next(source, _IN_TURN) != ():
            raise MeshwrightError(f"rank {source} has not made the same calls as this one")
        return self._large.recv(None, source, _PARCEL)

    def post(self, value: object, source: int) -> int:
        """Send a small value of `source` to all without waiting, and return its number."""
        self._posts += 1
        if source == self.job.rank:
            self._unfinished = [send for send in self._unfinished if not send.Test()]
            message = (self._posts, value)
            self._unfinished += [self.job.isend(message, rank, _POSTED) for rank in self._others]
        return self._posts

    def fetch(self, number: int, source: int) -> Any:
        """Earlier posts that were never fetched, after an exception, are dropped."""
        while (message := self._next(source, _POSTED))[0] < number:
            pass
        if message[0] != number:
            raise MeshwrightError(f"rank {source} has not made the same calls as this one")
        return message[1]

    def leave(self) -> int | None:
        """Wait for the others to leave too. If they cannot all, return the rank that left early."""
        if self._departed is not None:
            return self._departed
        tags, status = (_IN_TURN, _POSTED), import_module("mpi4py.MPI").Status()
        sends = [self.job.isend(_LEFT, rank, tag) for rank in self._others for tag in tags]
        awaited = len(sends)
        while awaited:
            if self.job.recv(status=status) == _LEFT:
                awaited -= 1
            elif status.tag == _IN_TURN:
                return self.job.rank
        for send in (*self._unfinished, *sends):
            send.wait()
        return None

    def _next(self, source: int, tag: int) -> tuple[Any, ...]:
        if self._departed is None:
            if (message := self.job.recv(None, source, tag)) != _LEFT:
                return message
            self._departed = source
        raise MeshwrightError(f"rank {self._departed} has exited")
