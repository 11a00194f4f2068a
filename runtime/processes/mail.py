"""Small messages between the processes of a job. Every wait for another process begins here."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any, Final

from ...base.errors import MeshwrightError
from .wire import Finish, Lane, Message, Wire

_ALIGNMENT: Final = 16


def letter(*values: object) -> bytes:
    """The values as bytes. Data may follow them: it will be aligned, and `read` ignores it."""
    text = pickle.dumps(values, pickle.HIGHEST_PROTOCOL)
    return text + bytes(-len(text) % _ALIGNMENT)


def read(message: Message) -> tuple[Any, ...]:
    return pickle.loads(message)


class Mail:
    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self._others = [rank for rank in range(wire.size) if rank != wire.rank]
        self._posts = 0

    def swap(self, group: Sequence[int], message: Message) -> list[Message]:
        """Each member's message, once all have come."""
        wire, own, lane = self.wire, self.wire.rank, Lane.IN_TURN
        sends: list[Finish] = [wire.send(message, rank, lane) for rank in group if rank != own]
        messages = [message if rank == own else wire.receive(rank, lane) for rank in group]
        for finish in sends:
            finish()
        return messages

    def meet(self, group: Sequence[int], value: object) -> list[Any]:
        """Each member's small value, once all have come."""
        return [next(iter(read(message)), ()) for message in self.swap(group, letter(value))]

    def send(self, value: object, target: int) -> None:
        """Wait until `target` takes a large value: MPI moves it only while both are inside MPI."""
        self.wire.send(letter(), target, Lane.IN_TURN)()
        self.wire.hand(value, target)

    def receive(self, source: int) -> Any:
        if read(self.wire.receive(source, Lane.IN_TURN)) != ():
            raise MeshwrightError(f"rank {source} has not made the same calls as this one")
        return self.wire.take(source)

    def post(self, value: object, source: int) -> int:
        """Send a small value of `source` to all without waiting, and return its number."""
        self._posts += 1
        if source == self.wire.rank:
            message = letter(self._posts, value)
            for rank in self._others:
                self.wire.send(message, rank, Lane.POSTED)
        return self._posts

    def fetch(self, number: int, source: int) -> Any:
        """Earlier posts that were never fetched, after an exception, are dropped."""
        while (message := read(self.wire.receive(source, Lane.POSTED)))[0] < number:
            pass
        if message[0] != number:
            raise MeshwrightError(f"rank {source} has not made the same calls as this one")
        return message[1]
