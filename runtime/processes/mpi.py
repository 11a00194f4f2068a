"""The wire between processes that an MPI launcher started."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from types import TracebackType
from typing import Any, Final

import numpy as np

from ...base.dtypes import Array
from ...base.errors import MeshwrightError
from .wire import Departed, Finish, Lane, Message

_PARCEL: Final = len(Lane)
"""The tag of what is handed over."""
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
def join() -> MpiWire:
    """A communicator of our own. From now on, a process that fails or leaves ends the job."""
    wire, report = MpiWire(world().Dup()), sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        report(kind, error, trace)
        abort()

    def leave() -> None:
        # MPI's own shutdown would wait for ranks that are waiting for this one.
        if not import_module("mpi4py.MPI").Is_finalized() and (early := wire.leave()) is not None:
            print(f"error: rank {early} has exited while others still run", file=sys.stderr)
            abort()

    sys.excepthook = hook
    atexit.register(leave)
    return wire


class MpiWire:
    """A process that exits sends the others an empty message, so that none waits for ever."""

    def __init__(self, job: Any) -> None:
        self._job, self._mpi = job, import_module("mpi4py.MPI")
        self.rank: int = job.rank
        self.size: int = job.size
        self._large = import_module("mpi4py.util.pkl5").Intracomm(job)
        """It sends arrays without copying them, and past MPI's limit of 2 GiB."""
        self._groups: dict[tuple[int, ...], Any] = {tuple(range(self.size)): job}
        self._status = self._mpi.Status()
        self._posted: list[Any] = []
        self._departed: int | None = None

    def send(self, data: Message, target: int, lane: Lane) -> Finish:
        request = self._job.Isend(data, target, lane)
        if lane is Lane.POSTED:
            self._posted = [*(each for each in self._posted if not each.Test()), request]
        return partial(_poll, request.Test)

    def receive(self, source: int, lane: Lane) -> Message:
        if self._departed is None:
            if data := self._next(source, lane):
                return data
            self._departed = source
        raise Departed.of(self._departed)

    def exchange(self, group: tuple[int, ...], sent: Array, received: Array) -> None:
        if group not in self._groups:
            self._groups[group] = self._job.Create_group(self._job.group.Incl(group))
        members = self._groups[group]
        _in_pieces(members.Allgather if len(sent) == 1 else members.Alltoall, sent, received)

    def hand(self, value: object, target: int) -> None:
        request = self._large.isend(value, target, _PARCEL)
        _poll(lambda: request.test()[0])

    def take(self, source: int) -> Any:
        return self._large.recv(None, source, _PARCEL)

    def leave(self) -> int | None:
        """Wait for the others to leave too. If they cannot all, return the rank that left early."""
        if self._departed is not None:
            return self._departed
        others = set(range(self.size)) - {self.rank}
        sends = [self.send(b"", rank, lane) for rank in others for lane in Lane]
        awaited = len(sends)
        while awaited:
            if not self._next(self._mpi.ANY_SOURCE, self._mpi.ANY_TAG):
                awaited -= 1
            elif self._status.tag == Lane.IN_TURN:
                return self.rank
        for finish in (*sends, *(request.Wait for request in self._posted)):
            finish()
        return None

    def _next(self, source: int, tag: int) -> Message:
        message = _poll(partial(self._job.Improbe, source, tag, self._status))
        message.Recv(data := bytearray(self._status.count))
        return data


def _poll(attempt: Callable[[], Any]) -> Any:
    """Wait for a true result. Inside MPI's own waits, which spin too, no signal would be handled.

    A launcher interrupts the other ranks when one is killed, and they then end the job in error.
    """
    while not (result := attempt()):
        if sys.platform != "win32":
            os.sched_yield()
    return result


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
