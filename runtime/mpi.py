"""A transport for one rank per process, under `mpiexec`."""

from __future__ import annotations

import atexit
import os
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib import import_module
from types import TracebackType
from typing import Any, TypeVar

import numpy as np

from ..base.dtypes import Array
from ..base.errors import MeshwrightError
from .collectives import Collective, CollectiveCall, Execution, Offer, check_agreement
from .mail import Mail

T = TypeVar("T")

PIECE_BYTES = 1 << 30
"""The most that one call moves to a rank. Open MPI counts bytes in a 32-bit integer."""


def launched(ranks: int | None = None) -> bool:
    """Whether an MPI launcher started this process, for a plan of so many `ranks`.

    Slurm sets PMIx's or PMI's variables for every task, MPI program or not. Its tasks are taken
    for ranks only if there are several, and one for each rank.
    """
    variables = os.environ
    tasks = variables.get("SLURM_STEP_NUM_TASKS")
    if "OMPI_COMM_WORLD_SIZE" in variables:
        return True
    if "PMI_SIZE" in variables:
        return not tasks == variables["PMI_SIZE"] == "1"
    if "PMIX_RANK" not in variables or tasks in (None, "1"):
        return False
    return ranks is None or tasks == str(ranks)


def world() -> Any:
    try:
        return import_module("mpi4py.MPI").COMM_WORLD
    except (ImportError, RuntimeError) as error:
        reason = str(error).splitlines()[0]
        raise MeshwrightError(
            f"running under mpiexec needs mpi4py and an MPI library ({reason}); "
            "install meshwright[mpi]"
        ) from None


def abort() -> None:
    """End every process of the job: the others would wait for this one for ever."""
    sys.stdout.flush()
    sys.stderr.flush()
    if "mpi4py.MPI" in sys.modules and world().size > 1:
        world().Abort(1)


@cache
def _job() -> Mail:
    """A communicator of our own. From now on, a process that fails or leaves ends the job."""
    mail, report = Mail(world().Dup()), sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        report(kind, error, trace)
        abort()

    def leave() -> None:
        # MPI's own shutdown would wait for ranks that are waiting for this one.
        if not import_module("mpi4py.MPI").Is_finalized() and (early := mail.leave()) is not None:
            print(f"error: rank {early} has exited while others still run", file=sys.stderr)
            abort()

    sys.excepthook = hook
    atexit.register(leave)
    return mail


class OverMpi:
    """Moves bytes only, and reduces with numpy as one process does.

    So every element type works, and the results are the same bit for bit.
    """

    def __init__(self, stages: Sequence[Sequence[int]]) -> None:
        self._mail, self._stages = _job(), stages
        self._world = self._mail.job
        self.ranks: int = self._world.size
        self.local: Sequence[int] = [self._world.rank]
        self._groups: dict[tuple[int, ...], Any] = {tuple(range(self.ranks)): self._world}

    def share(self, values: Mapping[int, T], group: Sequence[int] | None = None) -> list[T]:
        value, group = values[self._world.rank], tuple(group or range(self.ranks))
        if len(group) == 1:
            return [value]
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        sizes = self._mail.meet(group, len(data))
        if not all(isinstance(size, int) for size in sizes):
            raise MeshwrightError("another rank has not made the same calls as this one")
        padded = np.frombuffer(data.ljust(max(sizes), b"\0"), np.uint8)
        return [pickle.loads(row.data) for row in _all_gather(self._communicator(group), padded)]

    def send(self, values: dict[str, Any], target: int) -> None:
        self._mail.send(values, target)

    def receive(self, source: int, target: int) -> dict[str, Any]:
        return self._mail.receive(source)

    def post(self, value: T, source: int) -> Callable[[], T]:
        number = self._mail.post(value, source)
        return lambda: value if source in self.local else self._mail.fetch(number, source)

    def drive(self, executions: Mapping[int, Execution]) -> dict[int, dict[str, Any]]:
        [(rank, execution)] = executions.items()
        try:
            call = next(execution)
            while True:
                call = execution.send(self._exchange(call))
        except StopIteration as end:
            # This meets, and so exposes, a rank that is still at work. Other stages go on.
            self._mail.meet(next(stage for stage in self._stages if rank in stage), None)
            return {rank: end.value}

    def _communicator(self, group: tuple[int, ...]) -> Any:
        if group not in self._groups:
            self._groups[group] = self._world.Create_group(self._world.group.Incl(group))
        return self._groups[group]

    def _exchange(self, call: CollectiveCall) -> Array:
        collective, value = call
        answers = self._mail.meet(collective.group, call.offer)
        offers = [answer for answer in answers if isinstance(answer, Offer)]
        if len(offers) != len(answers):
            raise MeshwrightError(f"another rank has finished while this one runs {call.offer}")
        check_agreement(offers)
        comm = self._communicator(collective.group)
        if collective.kind == "all_reduce":
            return _all_reduce(comm, collective, value)
        if collective.kind == "all_to_all":
            return _all_to_all(comm, value)
        if collective.kind == "reduce_scatter":
            return collective.combine(np.split(_all_to_all(comm, value), comm.size))
        gathered = _all_gather(comm, value)
        if collective.kind == "all_gather":
            return gathered.reshape(comm.size * len(value), *value.shape[1:])
        position: int = comm.rank
        return collective.results([gathered[i, ...] for i in range(comm.size)])[position]


def _bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _rows(comm: Any, array: Array) -> Array:
    """The bytes, in one row for each rank."""
    return _bytes(array).reshape(comm.size, array.nbytes // comm.size)


def _in_pieces(exchange: Callable[[Array, Array], None], sent: Array, received: Array) -> None:
    """Run a collective over rows of bytes, on as many columns at a time as MPI can count."""
    ranks, width = received.shape
    if width <= (step := max(PIECE_BYTES // ranks, 1)):
        exchange(sent, received)
        return
    for start in range(0, width, step):
        columns = received[:, start : start + step]
        piece = np.empty(columns.shape, np.uint8)
        exchange(np.ascontiguousarray(sent[:, start : start + step]), piece)
        columns[...] = piece


def _all_gather(comm: Any, value: Array) -> Array:
    stacked = np.empty((comm.size, *value.shape), value.dtype)
    _in_pieces(comm.Allgather, _bytes(value)[None], _rows(comm, stacked))
    return stacked


def _all_to_all(comm: Any, value: Array) -> Array:
    result = np.empty(value.shape, value.dtype)
    _in_pieces(comm.Alltoall, _rows(comm, value), _rows(comm, result))
    return result


def _all_reduce(comm: Any, collective: Collective, value: Array) -> Array:
    """Each rank reduces one piece, so that a rank sends less than twice the value's size."""
    padded = np.concatenate([value.reshape(-1), np.zeros(-value.size % comm.size, value.dtype)])
    piece = collective.combine(np.split(_all_to_all(comm, padded), comm.size))
    return _all_gather(comm, piece).reshape(-1)[: value.size].reshape(value.shape)
