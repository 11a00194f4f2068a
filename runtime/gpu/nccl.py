"""Collectives from GPU to GPU, through NCCL."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Final

import numpy as np

from ...base.dtypes import Array, DType
from ...base.errors import MeshwrightError
from ..collectives import Collective, CollectiveCall
from ..processes.transport import BetweenProcesses
from ..processes.wire import Wire
from .device import INSTALL, Gpu, GpuBuffer, MissingLibrary, library

_OLDEST: Final = 22800
_TYPES: Final = {
    DType.F16.numpy: "Float16",
    DType.BF16.numpy: "Bfloat16",
    DType.F32.numpy: "Float32",
    DType.F64.numpy: "Float64",
}
"""Other types are few and small, and go by the host."""


def load_nccl() -> Any:
    nccl = library("nccl.bindings.nccl", "nccl4py")
    try:
        version = nccl.get_version()
    except RuntimeError as error:
        reason = str(error).splitlines()[0]
        raise MissingLibrary(f"NCCL cannot be loaded ({reason}); {INSTALL}") from None
    if version < _OLDEST:
        raise MissingLibrary(f"NCCL is older than 2.28, the first with all collectives; {INSTALL}")
    return nccl


def roll_call(rank: int, ranks: int) -> Array:
    """What a rank brings to the check of a group: its number plus 1, in a place of its own."""
    return np.where(np.arange(ranks) == rank, rank + 1, 0).astype(np.float32)


def check_roll(group: Sequence[int], sums: Array, culprit: str) -> None:
    if not np.array_equal(sums, sum(roll_call(rank, len(sums)) for rank in group)):
        raise MeshwrightError(
            f"an all-reduce over the ranks {list(group)} summed {np.flatnonzero(sums).tolist()} "
            f"to {sums.sum():g}, so every result would be wrong; {culprit}"
        )


class OverNccl(BetweenProcesses):
    """The ranks first agree over the wire, since NCCL would hang on a disagreement."""

    def __init__(self, wire: Wire, stages: Sequence[Sequence[int]], gpu: Gpu) -> None:
        super().__init__(wire, stages)
        self._gpu, self._nccl = gpu, load_nccl()
        self._communicators: dict[tuple[int, ...], Any] = {}

    def communicator(self, group: tuple[int, ...]) -> Any:
        """All members must ask together. A new one is checked before it is used."""
        if group not in self._communicators:
            own = self._wire.rank
            name = bytes(self._call("get_unique_id")) if own == group[0] else b""
            name = bytearray(self.share({own: name}, group)[0])
            self._communicators[group] = self._call(
                "comm_init_rank", len(group), name, group.index(own)
            )
            present = self._gpu.upload(roll_call(own, self._wire.size))
            sums = self._run(Collective("all_reduce", group, "sum"), present).array()
            check_roll(group, sums, "check NCCL's installation with NCCL_DEBUG=INFO")
        return self._communicators[group]

    def exchange(self, call: CollectiveCall) -> Any:
        if call.value.dtype not in _TYPES or not call.value.nbytes:
            return super().exchange(call)
        self.agree(call)
        return self._run(call.collective, self._gpu.upload(call.value))

    def close(self) -> None:
        """Aborting, unlike destroying, does not wait for the other ranks."""
        self._gpu.wait()
        while self._communicators:
            self._call("comm_abort", self._communicators.popitem()[1])

    def _run(self, collective: Collective, value: GpuBuffer) -> GpuBuffer:
        kind, ranks, shape = collective.kind, len(collective.group), value.shape
        count = math.prod(shape)
        if kind in ("all_gather", "gather"):
            shape = (shape[0] * ranks, *shape[1:])
        elif kind in ("reduce_scatter", "scatter"):
            shape = (shape[0] // ranks, *shape[1:])
        if kind in ("reduce_scatter", "scatter", "all_to_all"):
            count //= ranks  # NCCL counts what goes to one rank.
        result = (self._gpu.zeros if kind in ("reduce", "gather") else self._gpu.empty)(
            shape, value.dtype
        )
        how = [self._nccl.DataType[_TYPES[value.dtype]]]
        if collective.reduction != "none":
            how.append(self._nccl.RedOp[collective.reduction.title()])
        if collective.root >= 0:
            how.append(collective.root)
        function = "allto_all" if kind == "all_to_all" else kind
        members = self.communicator(collective.group)
        self._call(function, value.address, result.address, count, *how, members, self._gpu.stream)
        return result

    def _call(self, function: str, *arguments: Any) -> Any:
        try:
            return getattr(self._nccl, function)(*arguments)
        except self._nccl.NCCLError as error:
            raise MeshwrightError(f"NCCL's {function} failed: {error}") from None
