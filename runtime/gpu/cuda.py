"""onnxruntime's CUDA provider, with the tensors between pieces left on the GPU."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Final, cast

import numpy as np
import onnx

from ...base.dtypes import Array, DType
from ..backend import Program, Tensor, on_host
from ..session import OrtSession, SessionSettings, to_array
from .device import Gpu, GpuBuffer

_ON_GPU: Final = (DType.F16, DType.BF16, DType.F32, DType.F64, DType.BOOL, DType.I8, DType.U8)
"""Wider integers are mostly sizes and indices, which onnxruntime wants on the host."""
_TYPES_ON_GPU: Final = {f"tensor({onnx.TensorProto.DataType.Name(t).lower()})" for t in _ON_GPU}


class CudaBackend:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu

    def open(
        self, model: onnx.ModelProto | Path, folder: Path, settings: SessionSettings
    ) -> Program:
        return _CudaSession(self.gpu, model, folder, settings)

    def place(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and DType.of(cast("Array", value).dtype) in _ON_GPU:
            return self.gpu.upload(cast("Array", value))
        return cast("Any", value)

    def lengthen(self, tensor: Tensor, kept: int, length: int) -> Tensor:
        batch, heads, _, width = tensor.shape
        longer = self.gpu.zeros((batch, heads, length, width), tensor.dtype)
        size = math.prod((kept, width, tensor.dtype.itemsize))
        self.gpu.copy_rows(longer, self.gpu.upload(tensor), batch * heads, size)
        return longer


class _CudaSession(OrtSession):
    def __init__(
        self, gpu: Gpu, model: onnx.ModelProto | Path, folder: Path, settings: SessionSettings
    ) -> None:
        self._gpu = gpu
        options = {
            "device_id": str(gpu.index),
            "user_compute_stream": str(gpu.stream),
            "use_tf32": "0",  # It would multiply f32 with ten bits of precision.
            "arena_extend_strategy": "kSameAsRequested",  # Every piece has an arena.
        }
        super().__init__(model, folder, settings, options)
        kinds = (*self._types.values(), *(port.type for port in self.session.get_inputs()))
        self._can_bind = all(k.startswith("tensor(") and k != "tensor(string)" for k in kinds)

    def _run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        if self._can_bind:
            return self._run_bound(feeds, {})
        return super()._run({name: on_host(value) for name, value in feeds.items()})

    def _bind_input(self, binding: Any, name: str, value: Any) -> object:
        if not (isinstance(value, GpuBuffer) and value.nbytes):
            return super()._bind_input(binding, name, on_host(value))
        return binding.bind_input(name, *self._described(value))

    def _bind_output(self, binding: Any, name: str, value: Any) -> object:
        if isinstance(value, GpuBuffer):
            return binding.bind_output(name, *self._described(value))
        if self._types[name] in _TYPES_ON_GPU:
            return binding.bind_output(name, self._gpu.kind, self._gpu.index)
        return super()._bind_output(binding, name, value)

    def _result(self, value: Any) -> Any:
        if (dtype := DType(value.element_type())) not in _ON_GPU:
            return to_array(value)
        shape = tuple(value.shape())
        address = value.data_ptr() if math.prod(shape) else 0
        return GpuBuffer(self._gpu, address, shape, dtype.numpy, value)

    def _described(self, value: GpuBuffer) -> tuple[object, ...]:
        gpu = self._gpu
        return gpu.kind, gpu.index, int(DType.of(value.dtype)), value.shape, value.address
