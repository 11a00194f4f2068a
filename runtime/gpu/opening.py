"""Gives a process its GPU, and its way to the other ranks' GPUs."""

from __future__ import annotations

import socket
from typing import NamedTuple

from ...base.errors import MeshwrightError
from ...base.wording import counted
from ..collectives import Transport
from ..plan import Plan
from ..processes.wire import Wire
from .device import Gpu, MissingLibrary, visible_gpus
from .nccl import OverNccl, load_nccl


class OnGpu(NamedTuple):
    gpu: Gpu
    transport: Transport
    obstacle: MeshwrightError | None
    """Why collectives cannot use NCCL, if a stage has several ranks and they cannot."""


def open_gpu(plan: Plan, wire: Wire | None, transport: Transport) -> OnGpu:
    """The processes that see the same GPUs take them in the order of their ranks."""
    visible, is_divided = visible_gpus(), len(plan.stages[0]) > 1
    if wire is None:
        alone = "NCCL needs a process for each rank; use meshwright-run --processes, or mpiexec"
        return OnGpu(Gpu(None), transport, MeshwrightError(alone) if is_divided else None)
    view = [(socket.gethostname(), uuid) for uuid in visible]
    views = transport.share({wire.rank: view})
    gpu, fault = Gpu(views[: wire.rank].count(view) % len(view)), None
    if not is_divided:
        return OnGpu(gpu, transport, None)
    try:
        load_nccl()
    except MissingLibrary as error:
        fault = error.message
    if (count := len({*transport.share({wire.rank: view[gpu.index]})})) < wire.size:
        sharing = f"{wire.size} ranks share {counted(count, 'GPU')}"
        fault = f"NCCL needs a GPU for each rank, but {sharing}"
    for shared in filter(None, transport.share({wire.rank: fault})):
        return OnGpu(gpu, transport, MeshwrightError(shared))
    return OnGpu(gpu, OverNccl(wire, plan.stages, gpu), None)
