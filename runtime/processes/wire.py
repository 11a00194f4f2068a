"""What carries bytes between the processes of a job: MPI, or sockets on one machine."""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum
from typing import Any, Protocol, TypeAlias

from ...base.dtypes import Array
from ...base.errors import MeshwrightError


class Lane(IntEnum):
    """Messages keep their order within a lane."""

    IN_TURN = 0
    """For those that both sides handle at the same point of their programs."""
    POSTED = 1
    """For those that wait until they are fetched."""


class Departed(MeshwrightError):
    """A process that is waited for has exited. The cause, if it was a fault, lies there."""

    @staticmethod
    def of(rank: int) -> Departed:
        return Departed(f"rank {rank} has exited")


Message: TypeAlias = bytes | bytearray
Finish: TypeAlias = Callable[[], object]
"""Waits until a message has left."""


class Wire(Protocol):
    rank: int
    size: int

    def send(self, data: Message, target: int, lane: Lane) -> Finish:
        """Start to send a few megabytes at most, and at least one byte."""
        ...

    def receive(self, source: int, lane: Lane) -> Message:
        """The next message's bytes. It raises `Departed` in place of waiting for ever."""
        ...

    def exchange(self, group: tuple[int, ...], sent: Array, received: Array) -> None:
        """Fill a row of bytes from each member, all of which are known to have come.

        `sent` has one row for all of them, or one for each.
        """
        ...

    def hand(self, value: object, target: int) -> None:
        """Send a value of any size to a process that is about to `take` it."""
        ...

    def take(self, source: int) -> Any: ...
