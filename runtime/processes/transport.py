"""The transport for one rank in each process.

Only bytes are moved, and numpy reduces in rank order, so results have the same bits as in one
process. Large collectives are sent in pieces, since Open MPI cannot count past 2 GiB.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, TypeVar

import numpy as np

from ...base.dtypes import Array
from ...base.errors import MeshwrightError
from ..backend import on_host
from ..collectives import Collective, CollectiveCall, Execution, Offer, check_agreement, check_shape
from .mail import Mail, letter, read
from .wire import Message, Wire

T = TypeVar("T")

AT_ONCE = 1 << 20
"""A rank that sends no more than this for a collective sends all of its value to each member."""


@cache
def _mail_on(wire: Wire) -> Mail:
    """All runners of a process number their posts together."""
    return Mail(wire)


class BetweenProcesses:
    """Moves bytes only, and reduces with numpy as one process does.

    So every element type works, and the results are the same bit for bit.
    """

    def __init__(self, wire: Wire, stages: Sequence[Sequence[int]]) -> None:
        self._wire, self._mail, self._stages = wire, _mail_on(wire), stages
        self.local: Sequence[int] = [wire.rank]

    def share(self, values: Mapping[int, T], group: Sequence[int] | None = None) -> list[T]:
        value, group = values[self._wire.rank], tuple(group or range(self._wire.size))
        if len(group) == 1:
            return [value]
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        sizes = self._mail.meet(group, len(data))
        if not all(isinstance(size, int) for size in sizes):
            raise MeshwrightError("another rank has not made the same calls as this one")
        padded = np.frombuffer(data.ljust(max(sizes), b"\0"), np.uint8)
        return [pickle.loads(row.data) for row in self._all_gather(group, padded)]

    def send(self, values: dict[str, Any], target: int) -> None:
        self._mail.send(values, target)

    def receive(self, source: int, target: int) -> dict[str, Any]:
        return self._mail.receive(source)

    def post(self, value: T, source: int) -> Callable[[], T]:
        number = self._mail.post(value, source)
        return lambda: value if source in self.local else self._mail.fetch(number, source)

    def close(self) -> None:
        """The wire stays, for the process's other runners."""

    def drive(self, executions: Mapping[int, Execution]) -> dict[int, dict[str, Any]]:
        [(rank, execution)] = executions.items()
        try:
            call = next(execution)
            while True:
                call = execution.send(self.exchange(call))
        except StopIteration as end:
            # This meets, and so exposes, a rank that is still at work. Other stages go on.
            self._mail.meet(next(stage for stage in self._stages if rank in stage), None)
            return {rank: end.value}

    def exchange(self, call: CollectiveCall) -> Any:
        """This rank's result of a collective."""
        collective, value = call.collective, on_host(call.value)
        group, position = collective.group, collective.group.index(self._wire.rank)
        if value.nbytes * (len(group) - 1) <= AT_ONCE:
            messages, size = self.agree(call, value.tobytes()), value.nbytes
            parts = [np.ndarray(value.shape, value.dtype, m, len(m) - size) for m in messages]
            return collective.results(parts)[position]
        self.agree(call)
        if collective.kind == "all_reduce":
            return self._all_reduce(collective, value)
        if collective.kind == "all_to_all":
            return self._all_to_all(group, value)
        if collective.kind == "reduce_scatter":
            return collective.combine(np.split(self._all_to_all(group, value), len(group)))
        gathered = self._all_gather(group, value)
        if collective.kind == "all_gather":
            return gathered.reshape(len(group) * len(value), *value.shape[1:])
        return collective.results([gathered[i, ...] for i in range(len(group))])[position]

    def agree(self, call: CollectiveCall, data: bytes = b"") -> list[Message]:
        """Each member's message, which ends in its `data`, once all agree on the collective.

        The data travel with the offers, so that a small collective takes one message.
        """
        collective, value = call
        offer = _offer(collective, collective.name, value.dtype, value.shape)
        messages = self._mail.swap(collective.group, offer + data)
        if not all(message.startswith(offer) for message in messages):
            answers = [next(iter(read(message)), None) for message in messages]
            if len(offers := [each for each in answers if isinstance(each, Offer)]) < len(answers):
                raise MeshwrightError(f"another rank has finished while this one runs {call.offer}")
            check_agreement(offers)  # They may differ in the node's name alone.
        else:
            check_shape(collective, value)
        return messages

    def _all_gather(self, group: tuple[int, ...], value: Array) -> Array:
        stacked = np.empty((len(group), *value.shape), value.dtype)
        self._wire.exchange(group, _bytes(value)[None], _rows(group, stacked))
        return stacked

    def _all_to_all(self, group: tuple[int, ...], value: Array) -> Array:
        result = np.empty(value.shape, value.dtype)
        self._wire.exchange(group, _rows(group, value), _rows(group, result))
        return result

    def _all_reduce(self, collective: Collective, value: Array) -> Array:
        """Each rank reduces one piece, so that a rank sends less than twice the value's size."""
        group, flat = collective.group, value.reshape(-1)
        if missing := -value.size % len(group):
            flat = np.concatenate([flat, np.zeros(missing, value.dtype)])
        piece = collective.combine(np.split(self._all_to_all(group, flat), len(group)))
        return self._all_gather(group, piece).reshape(-1)[: value.size].reshape(value.shape)


@lru_cache(maxsize=1 << 12)
def _offer(
    collective: Collective, name: str, dtype: np.dtype[Any], shape: tuple[int, ...]
) -> bytes:
    """An offer's letter. `name` is an argument since collectives are equal whatever theirs."""
    return letter(Offer(collective, str(dtype), shape))


def _bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _rows(group: tuple[int, ...], array: Array) -> Array:
    """The bytes, in one row for each member."""
    return _bytes(array).reshape(len(group), array.nbytes // len(group))
