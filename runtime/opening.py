"""Decides which ranks a process runs, on what, and how they reach the others."""

from __future__ import annotations

from dataclasses import replace

from ..base.wording import counted
from .backend import Backend, HostBackend
from .collectives import InProcess, Transport
from .plan import Plan
from .processes import mpi, sockets
from .processes.cores import Seat
from .processes.transport import BetweenProcesses
from .processes.wire import Wire
from .rank import Rank
from .session import SessionSettings, find_provider
from .streaming import StreamedRank


def open_ranks(
    plan: Plan, settings: SessionSettings, use_mpi: bool | None
) -> tuple[Transport, dict[int, Rank]]:
    """`use_mpi` is None to go by how this process was started."""
    settings = replace(settings, provider=find_provider(settings.provider))
    transport: Transport = InProcess(range(len(plan.ranks)))
    if (wire := _join(plan, use_mpi)) is not None:
        transport = BetweenProcesses(wire, plan.stages)
        seats = transport.share({wire.rank: Seat.here()})
        settings = replace(settings, threads=settings.threads or seats[wire.rank].threads(seats))
    return transport, {i: _open_rank(plan, i, settings, HostBackend()) for i in transport.local}


def _join(plan: Plan, use_mpi: bool | None) -> Wire | None:
    ranks = len(plan.ranks)
    if use_mpi is None and sockets.launched():
        return sockets.join()
    if not (mpi.launched(ranks) if use_mpi is None else use_mpi):
        return None
    if (wire := mpi.join()).size != ranks:
        raise plan.error(
            f"the plan has {counted(ranks, 'rank')}, but MPI started "
            f"{counted(wire.size, 'process')}; use mpiexec -n {ranks}"
        )
    return wire


def _open_rank(plan: Plan, index: int, settings: SessionSettings, backend: Backend) -> Rank:
    if (memory := plan.memory_of(index)) is not None:
        return StreamedRank(plan, memory, index, settings)
    return Rank(plan, index, settings, backend)
