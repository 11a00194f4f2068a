"""One GPU: its memory, and the stream on which all work for it is queued in order."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from importlib import import_module
from itertools import combinations
from typing import Any, Final, NamedTuple
from uuid import UUID

import numpy as np

from ...base.dtypes import Array
from ...base.errors import MeshwrightError
from ..backend import Buffer, Tensor, on_host

INSTALL: Final = "install meshwright[gpu]"


class MissingLibrary(MeshwrightError):
    """A package that a GPU back end needs cannot be imported or loaded."""


def library(module: str, package: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise MissingLibrary(f"the package {package} is missing; {INSTALL}") from None


def _runtime() -> Any:
    return library("cuda.bindings.runtime", "cuda-bindings")


def _call(function: str, *arguments: Any) -> Any:
    """CUDA's functions return a status and then their result, if they have one."""
    status, *results = getattr(_runtime(), function)(*arguments)
    if status:
        raise MeshwrightError(f"{function} failed with {status.name}")
    return results[0] if results else None


def count_gpus() -> int:
    status, count = _runtime().cudaGetDeviceCount()
    if status or not count:
        cause = f"CUDA says {status.name}" if status else "CUDA sees none"
        raise MeshwrightError(
            f"there is no GPU to run on ({cause}); check nvidia-smi and CUDA_VISIBLE_DEVICES"
        )
    return count


def name_of_gpu(index: int) -> str:
    return _call("cudaGetDeviceProperties", index).name.decode()


class GpuFacts(NamedTuple):
    name: str
    memory: int
    capability: tuple[int, int]
    multiprocessors: int
    hertz: int
    memory_hertz: int
    bus_bits: int

    @staticmethod
    def of(index: int) -> GpuFacts:
        def attribute(name: str) -> int:
            key = getattr(_runtime().cudaDeviceAttr, f"cudaDevAttr{name}")
            return _call("cudaDeviceGetAttribute", key, index)

        return GpuFacts(
            name_of_gpu(index),
            _call("cudaGetDeviceProperties", index).totalGlobalMem,
            (attribute("ComputeCapabilityMajor"), attribute("ComputeCapabilityMinor")),
            attribute("MultiProcessorCount"),
            1000 * attribute("ClockRate"),
            1000 * attribute("MemoryClockRate"),
            attribute("GlobalMemoryBusWidth"),
        )


def have_nvlink(indices: Sequence[int]) -> bool:
    """Whether NVLink joins each of these GPUs to every other."""
    nvml, uuids = library("cuda.bindings.nvml", "cuda-bindings"), visible_gpus()
    try:
        nvml.init_v2()
        try:
            gpus = [nvml.device_get_handle_by_uuid(f"GPU-{UUID(bytes=uuids[i])}") for i in indices]
            return all(
                nvml.device_get_p2p_status(*pair, nvml.GpuP2PCapsIndex.NVLINK)
                == nvml.GpuP2PStatus.OK
                for pair in combinations(gpus, 2)
            )
        finally:
            nvml.shutdown()
    except (nvml.NvmlError, RuntimeError) as error:  # The second is for a missing library.
        raise MeshwrightError(f"NVML cannot tell how the GPUs are joined: {error}") from None


def visible_gpus() -> tuple[bytes, ...]:
    """Their UUIDs. Numbers would not do: Slurm may show each task its own GPU as number 0."""
    return tuple(_call("cudaGetDeviceProperties", i).uuid.bytes for i in range(count_gpus()))


class GpuBuffer(Buffer):
    """A tensor in row-major order at `address`, which is valid while `owner` lives."""

    def __init__(
        self, gpu: Gpu, address: int, shape: tuple[int, ...], dtype: np.dtype[Any], owner: object
    ) -> None:
        self.gpu, self.address, self.owner = gpu, address, owner
        self.shape, self.dtype = shape, dtype

    def array(self) -> Array:
        array = np.empty(self.shape, self.dtype)
        self.gpu.copy(array.ctypes.data, self.address, array.nbytes)
        self.gpu.wait()
        return array


class _Allocation:
    def __init__(self, size: int, stream: int) -> None:
        # TensorRT wants an address even for an empty tensor.
        self.address = int(_call("cudaMallocAsync", max(size, 1), stream))
        weakref.finalize(self, _runtime().cudaFreeAsync, self.address, stream).atexit = False


class Gpu:
    """Memory is freed in the stream's order, so a buffer may be dropped while work on it waits."""

    kind = "cuda"
    """What onnxruntime calls this memory."""

    def __init__(self, index: int | None) -> None:
        """Without an `index`, it is the GPU that this process has chosen already, or the first."""
        self.index: int = _call("cudaGetDevice") if index is None else index
        self.select()
        self.name = name_of_gpu(self.index)
        # A blocking stream, since onnxruntime copies bound inputs on the default one.
        self.stream = int(_call("cudaStreamCreate"))
        # By default the pool gives its memory back at every wait, and asks for it again.
        limit = _runtime().cudaMemPoolAttr.cudaMemPoolAttrReleaseThreshold
        unlimited = library("cuda.bindings.driver", "cuda-bindings").cuuint64_t(2**64 - 1)
        pool = _call("cudaDeviceGetDefaultMemPool", self.index)
        _call("cudaMemPoolSetAttribute", pool, limit, unlimited)

    def select(self) -> None:
        """Make this the GPU of the calling thread. Each thread has its own, at first number 0."""
        _call("cudaSetDevice", self.index)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> GpuBuffer:
        memory = _Allocation(math.prod(shape) * dtype.itemsize, self.stream)
        return GpuBuffer(self, memory.address, shape, dtype, memory)

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> GpuBuffer:
        buffer = self.empty(shape, dtype)
        _call("cudaMemsetAsync", buffer.address, 0, buffer.nbytes, self.stream)
        return buffer

    def upload(self, tensor: Tensor) -> GpuBuffer:
        if isinstance(tensor, GpuBuffer):
            return tensor
        array = np.asarray(on_host(tensor), order="C")
        buffer = self.empty(array.shape, array.dtype)
        # CUDA has read memory that is not pinned by the time that this returns.
        self.copy(buffer.address, array.ctypes.data, array.nbytes)
        return buffer

    def copy(self, target: int, source: int, size: int) -> None:
        if size:
            _call("cudaMemcpyAsync", target, source, size, self._any_direction, self.stream)

    def copy_rows(self, target: GpuBuffer, source: GpuBuffer, rows: int, size: int) -> None:
        """Copy the first `size` bytes of each row. Both are taken as that many `rows`."""
        if rows and size:
            ends = (target.address, target.nbytes // rows, source.address, source.nbytes // rows)
            _call("cudaMemcpy2DAsync", *ends, size, rows, self._any_direction, self.stream)

    def wait(self) -> None:
        _call("cudaStreamSynchronize", self.stream)

    @property
    def _any_direction(self) -> Any:
        return _runtime().cudaMemcpyKind.cudaMemcpyDefault
