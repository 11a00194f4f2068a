"""One TensorRT engine on a GPU, ready to run."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, Final

import numpy as np

from ...base.dtypes import Array, DType
from ...base.errors import MeshwrightError, Place
from .. import tensorrt_builder
from ..backend import Tensor, on_host
from .device import Gpu, GpuBuffer
from .engines import tensorrt

_TYPES: Final = {
    "FLOAT": DType.F32,
    "HALF": DType.F16,
    "BF16": DType.BF16,
    "INT8": DType.I8,
    "UINT8": DType.U8,
    "INT32": DType.I32,
    "INT64": DType.I64,
    "BOOL": DType.BOOL,
}
_CAPSULE_NAME: Final = b"ncclComm_t"
"""A capsule keeps a pointer to its name, so this must stay."""


def capsule(communicator: int) -> object:
    """A communicator's address, in the form that TensorRT takes."""
    signature = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
    )
    return signature(("PyCapsule_New", ctypes.pythonapi))(communicator, _CAPSULE_NAME, None)


@cache
def _logger() -> tuple[Any, list[str]]:
    """The process's logger, and its faults. TensorRT keeps the first that it gets, and no other."""
    trt, faults = tensorrt(), list[str]()
    logger = tensorrt_builder.logger(trt, faults, has_gpu=True)
    # The parser registers the plugins that some ops become, but it has run in another process.
    trt.init_libnvinfer_plugins(logger, "")
    return logger, faults


class Context:
    """With a `communicator`, all of its ranks must make their contexts together, and run them so.

    `budget` is the bytes of weights that stay on the GPU, for an engine that streams them.
    """

    def __init__(
        self, path: Path, gpu: Gpu, communicator: int | None, budget: int | None = None
    ) -> None:
        trt, self._gpu, self._path = tensorrt(), gpu, path
        logger, self._faults = _logger()
        self._faults.clear()
        self._runtime = trt.Runtime(logger)
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            engine = self._engine = self._runtime.deserialize_cuda_engine(data)
        self._check(engine, "load the engine")
        if budget is not None:
            engine.weight_streaming_budget_v2 = min(budget, engine.streamable_weights_size)
        context = self._context = engine.create_execution_context()
        self._check(context, "make room for the engine")
        if communicator is not None:
            self._check(context.set_communicator(capsule(communicator)), "set the communicator")
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        self._dtypes = {name: self._dtype(name) for name in names}
        self._on_host = {n for n in names if engine.get_tensor_location(n).name == "HOST"}
        self._inputs = [n for n in names if engine.get_tensor_mode(n).name == "INPUT"]
        self._results = _Results(gpu, self._dtypes, self._on_host)
        self._allocator = self._results.allocator(trt)
        outputs = [name for name in names if name not in self._inputs]
        self._overwritten = {s: n for n in outputs if (s := engine.get_aliased_input_tensor(n))}
        """The output that is written over an input, as a TensorScatter's is, by that input."""
        for name in (name for name in outputs if name not in self._overwritten.values()):
            self._check(context.set_output_allocator(name, self._allocator), f"bind {name}")

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Tensor]:
        context, bound = self._context, list[Tensor]()
        updated: dict[str, Tensor] = {}
        for name in self._inputs:
            value = feeds[tensorrt_builder.input_name(name, feeds)]
            if value.dtype != self._dtypes[name]:  # TensorRT takes f64 as f32.
                value = on_host(value).astype(self._dtypes[name])
            value = np.array(on_host(value)) if name in self._on_host else self._gpu.upload(value)
            if isinstance(value, GpuBuffer) and not value.address:
                value = self._gpu.empty(value.shape, value.dtype)
            if (output := self._overwritten.get(name)) is not None:
                # The old value may be held for later runs, so the engine gets a copy.
                old, value = value, self._gpu.empty(value.shape, value.dtype)
                self._gpu.copy(value.address, _address(old), value.nbytes)
                self._check(context.set_tensor_address(output, value.address), f"bind {output}")
                updated[output] = value
            bound.append(value)
            self._check(context.set_input_shape(name, value.shape), f"take the shape of {name}")
            self._check(context.set_tensor_address(name, _address(value)), f"bind {name}")
        self._check(context.execute_async_v3(self._gpu.stream), "run the engine")
        if self._on_host:
            self._gpu.wait()
        return self._results.take() | updated

    def _dtype(self, name: str) -> np.dtype[Any]:
        if (kind := self._engine.get_tensor_dtype(name).name) not in _TYPES:
            raise MeshwrightError(f"TensorRT's back end cannot pass {name}, which is {kind}")
        return _TYPES[kind].numpy

    def _check(self, result: object, action: str) -> None:
        if result is None or result is False:
            reason = tensorrt_builder.summary(self._faults or ["it gave no reason"])
            self._faults.clear()
            raise MeshwrightError(f"TensorRT cannot {action}: {reason}", Place(str(self._path)))


def _address(value: GpuBuffer | Array) -> int:
    return value.address if isinstance(value, GpuBuffer) else value.ctypes.data


class _Results:
    """New memory for each output of each run. Some shapes are known only during the run."""

    def __init__(self, gpu: Gpu, dtypes: Mapping[str, np.dtype[Any]], on_host: set[str]) -> None:
        self._gpu, self._dtypes, self._on_host = gpu, dtypes, on_host
        self._memory: dict[str, GpuBuffer | Array] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}

    def allocator(self, trt: Any) -> Any:
        def reallocate(_: object, name: str, _old: int, size: int, *_rest: int) -> int:
            make = np.empty if name in self._on_host else self._gpu.empty
            memory = self._memory[name] = make((size,), np.dtype(np.uint8))
            return _address(memory)

        def notify(_: object, name: str, shape: Any) -> None:
            self._shapes[name] = tuple(shape)

        methods = {"reallocate_output_async": reallocate, "notify_shape": notify}
        return type("Allocator", (trt.IOutputAllocator,), methods)()

    def take(self) -> dict[str, Tensor]:
        results: dict[str, Tensor] = {}
        for name, shape in self._shapes.items():
            memory, dtype = self._memory.pop(name, np.empty(0, np.uint8)), self._dtypes[name]
            if isinstance(memory, GpuBuffer):
                results[name] = GpuBuffer(self._gpu, memory.address, shape, dtype, memory)
            else:
                results[name] = np.ndarray(shape, dtype, memory.data)
        self._shapes.clear()
        return results
