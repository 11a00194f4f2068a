"""Decides which ranks a process runs, on what, and how they reach the others."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Final

from ..base.errors import Diagnostic, MeshwrightError, Place, UsageError
from ..base.wording import counted
from .backend import Backend, HostBackend
from .collectives import InProcess, Transport
from .gpu.cuda import CudaBackend
from .gpu.device import MissingLibrary, count_gpus
from .gpu.engine_rank import EngineRank
from .gpu.engines import check_target, tensorrt
from .gpu.opening import open_gpu
from .on_demand import OnDemand, OnDemandRank
from .plan import Plan
from .processes import mpi, sockets
from .processes.cores import Seat
from .processes.transport import BetweenProcesses
from .processes.wire import Wire
from .rank import Rank
from .session import CUDA, SessionSettings, find_provider
from .streaming import StreamedRank

BACKENDS: Final = ("onnxruntime", "tensorrt")


def open_ranks(
    plan: Plan,
    settings: SessionSettings,
    backend: str,
    use_mpi: bool | None,
    warnings: list[Diagnostic],
    on_demand: OnDemand | None = None,
) -> tuple[Transport, dict[int, Rank]]:
    """`use_mpi` is None to go by how this process was started."""
    if backend not in BACKENDS:
        raise UsageError(f"there is no back end {backend}; choose {' or '.join(BACKENDS)}")
    if backend == "onnxruntime":
        settings = replace(settings, provider=find_provider(settings.provider))
    transport: Transport = InProcess(range(len(plan.ranks)))
    if (wire := _join(plan, use_mpi)) is not None:
        transport = BetweenProcesses(wire, plan.stages)
        seats = transport.share({wire.rank: Seat.here()})
        settings = replace(settings, threads=settings.threads or seats[wire.rank].threads(seats))
    if backend == "tensorrt":
        return _open_engines(plan, wire, transport)
    if on_demand is not None:
        return transport, {i: OnDemandRank(plan, i, settings, on_demand) for i in transport.local}
    runs_on: Backend = HostBackend()
    if settings.provider == CUDA and plan.memory is None:  # A schedule moves arrays on the host.
        runs_on, transport, obstacle = _open_cuda(plan, wire, transport)
        if obstacle is not None:
            message = f"tensors go by the host, which is slow: {obstacle.message}"
            warnings.append(Diagnostic("warning", message, Place(str(plan.path))))
    return transport, {i: _open_rank(plan, i, settings, runs_on) for i in transport.local}


def wants_processes(ranks: int, provider: str, backend: str) -> bool:
    """Whether the ranks are to have a GPU each, for which they need a process each."""
    if backend == "tensorrt":
        return True
    with suppress(MissingLibrary):
        return find_provider(provider) == CUDA and count_gpus() >= ranks
    return False


def _open_cuda(
    plan: Plan, wire: Wire | None, transport: Transport
) -> tuple[Backend, Transport, MeshwrightError | None]:
    """The provider also works without our libraries, and on fewer GPUs than ranks."""
    try:
        gpu, direct, obstacle = open_gpu(plan, wire, transport)
    except MissingLibrary as error:
        return HostBackend(), transport, error
    return CudaBackend(gpu), direct, obstacle


def _open_engines(
    plan: Plan, wire: Wire | None, transport: Transport
) -> tuple[Transport, dict[int, Rank]]:
    check_target(plan)
    tensorrt()
    gpu, transport, obstacle = open_gpu(plan, wire, transport)
    if obstacle is not None:
        raise plan.error(obstacle.message)
    return transport, {index: EngineRank(plan, index, gpu, transport) for index in transport.local}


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
