"""One onnxruntime session, with numpy arrays of every element type going in and out."""

from __future__ import annotations

import ctypes
import math
import re
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, Final, cast

import numpy as np
import onnx
from onnx import helper

from ..base.dtypes import Array, DType, pack, unpack
from ..base.errors import MeshwrightError
from ..base.weights import row_strides
from .model import is_foreign

CPU: Final = "CPUExecutionProvider"
CUDA: Final = "CUDAExecutionProvider"
GPU_INSTALL: Final = (
    "pip uninstall -y onnxruntime onnxruntime-gpu && pip install 'onnxruntime-gpu[cuda,cudnn]'"
)

_FOREIGN_TYPE: Final = re.compile(r"tensor\((bfloat16|float[468]e.*|u?int[24])\)")
_STATUS_PREFIX: Final = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : ")
_SOURCE_POSITION: Final = re.compile(r"(/[\w.+-]+)+\.(cc|h|cpp):\d+ (.*?\)( const)?( \[.*?\])? )?")
_INEXACT: Final = {
    "AttentionFusion": "takes any mask for one of zeros and ones",
    "EmbedLayerNormFusion": "takes any mask for one of zeros and ones",
    "Pad_Fusion": "takes padding with zeros for that of a MaxPool",
    "DivMulFusion": "takes (1 / a) * b for b / a with integers too, and drops the shape of the 1",
    "GatherToSliceFusion": "takes a Range of indices for a Slice, even if it crosses 0",
    "LayerNormFusionL1": "ignores the exponent, and keepdims",
    "LayerNormFusionL2": "ignores the exponent, and keepdims",
    "SimplifiedLayerNormFusion": "ignores keepdims",
    "SkipLayerNormFusion": "ignores the norm's axis",
    "MatmulTransposeFusion": "gives a wrong product of a transposed matrix and a vector",
}
"""The optimisers of onnxruntime that change some results, and how."""


@cache
def _ort() -> Any:
    return import_module("onnxruntime")


@cache
def _load_cuda() -> None:
    """The provider does not by itself find the cuBLAS and cuDNN that pip has installed."""
    with redirect_stdout(sys.stderr):  # Standard output is for the generated text.
        _ort().preload_dlls()


@dataclass(frozen=True)
class SessionSettings:
    """How onnxruntime runs the pieces of a model."""

    provider: str = CPU
    optimize: bool | None = False
    """Allow all graph optimisations, none, or (None) those that keep results but for rounding."""
    threads: int = 0
    """Threads within one op; 0 leaves the choice to onnxruntime."""
    prepack: bool = True
    """Keep a repacked copy of each weight: faster, but the weights then stay in memory."""
    in_order: bool = False
    """Run nodes in the order written and free each value at its last use, as budgets assume."""


@dataclass(frozen=True)
class Packed:
    """A tensor of elements narrower than a byte, which numpy cannot hold without widening it."""

    element: DType
    shape: tuple[int, ...]
    data: Array

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.element.numpy

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def array(self) -> Array:
        return unpack(self.data, self.element, math.prod(self.shape)).reshape(self.shape)


def find_provider(name: str) -> str:
    """The execution provider called `name`, in any case and with or without the suffix."""
    available: list[str] = _ort().get_available_providers()
    for provider in available:
        if name.lower() in (provider.lower(), provider.lower().removesuffix("executionprovider")):
            return provider
    message = f"this onnxruntime has no provider {name}; it has {', '.join(available)}"
    if name.lower().startswith(("cuda", "tensorrt")):
        message += f". For the GPU build, whose files the CPU build overwrites, run: {GPU_INSTALL}"
    raise MeshwrightError(message)


class LoadError(MeshwrightError):
    """onnxruntime refuses a model, whatever its feeds."""


class MissingKernel(LoadError):
    """onnxruntime knows an op, but not for these element types."""


class OrtSession:
    """`model` is a file, or a message whose external weights lie in `folder`."""

    def __init__(
        self,
        model: onnx.ModelProto | Path,
        folder: Path,
        settings: SessionSettings,
        provider_options: Mapping[str, str] | None = None,
    ) -> None:
        source = str(model) if isinstance(model, Path) else model.SerializeToString()
        providers = list(({settings.provider: dict(provider_options or {})} | {CPU: {}}).items())
        skipped = _INEXACT if settings.optimize is None else ()
        options = _options(settings, None if isinstance(model, Path) else folder)
        if settings.provider == CUDA:
            _load_cuda()
        try:
            self.session = _ort().InferenceSession(
                source, options, providers, enable_fallback=0, disabled_optimizers=set(skipped)
            )
        except Exception as error:  # onnxruntime's exceptions share no narrower base.
            kind = MissingKernel if "NOT_IMPLEMENTED" in str(error) else LoadError
            raise kind(f"onnxruntime cannot load the model: {_reason(error)}") from None
        self.provider = settings.provider
        if settings.provider not in self.session.get_providers():
            raise MeshwrightError(f"{settings.provider} did not start; check its libraries")
        self._types: dict[str, str] = {out.name: out.type for out in self.session.get_outputs()}
        self._foreign = any(map(_FOREIGN_TYPE.fullmatch, self._types.values()))

    def container_types(self) -> dict[str, onnx.TypeProto]:
        """The types of the results that are not tensors, which their values may not show."""
        kinds = self._types.items()
        return {name: _parse_type(t) for name, t in kinds if t.startswith(("seq", "optional"))}

    def run(
        self, feeds: Mapping[str, Any], into: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        try:
            return self._run_bound(feeds, into) if into else self._run(feeds)
        except Exception as error:
            raise MeshwrightError(f"onnxruntime failed: {_reason(error)}") from None

    def _run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        names = list(self._types)
        values = {name: to_value(v, self._foreign) for name, v in feeds.items() if v is not None}
        if self._foreign:
            results = map(to_array, self.session.run_with_ort_values(names, values))
        else:
            results = self.session.run(names, values)
        return dict(zip(names, results, strict=True))

    def _run_bound(self, feeds: Mapping[str, Any], into: Mapping[str, Any]) -> dict[str, Any]:
        # For an output that is also an input, onnxruntime returns memory that it does not own.
        given = {**{name: feeds[name] for name in self._types if name in feeds}, **into}
        binding, names = self.session.io_binding(), [n for n in self._types if n not in given]
        bound = [self._bind_input(binding, name, value) for name, value in feeds.items()]
        bound += [self._bind_output(binding, name, into.get(name)) for name in (*names, *into)]
        self.session.run_with_iobinding(binding)
        return dict(zip(names, map(self._result, binding.get_outputs()), strict=False)) | given

    def _bind_input(self, binding: Any, name: str, value: Any) -> object:
        """Return what must stay alive during the run."""
        binding.bind_ortvalue_input(name, wrapped := to_value(value))
        return wrapped

    def _bind_output(self, binding: Any, name: str, value: Any) -> object:
        """Without a `value` to write to, onnxruntime makes one."""
        if value is None:
            return binding.bind_output(name)
        binding.bind_ortvalue_output(name, wrapped := to_value(value))
        return wrapped

    def _result(self, value: Any) -> Any:
        return to_array(value)


def _options(settings: SessionSettings, folder: Path | None) -> Any:
    options = _ort().SessionOptions()
    if settings.optimize is False:
        options.graph_optimization_level = _ort().GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = settings.threads
    # Every session would keep its own freed memory for the next run.
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.log_severity_level = 4
    if settings.in_order:
        options.execution_order = _ort().ExecutionOrder.PRIORITY_BASED
        options.enable_mem_reuse = False
    # Sessions take turns, so threads spin between ops only, and not beside a loading thread.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", str(1 - settings.in_order))
    if settings.optimize is None:  # Its fusion of a dequantize and a MatMul would round the input.
        options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    options.add_session_config_entry("session.disable_prepacking", str(int(not settings.prepack)))
    if folder is not None:
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, str(folder.absolute()))
    return options


def _reason(error: Exception) -> str:
    return " ".join(_SOURCE_POSITION.sub("", _STATUS_PREFIX.sub("", str(error))).split())


def _parse_type(text: str) -> onnx.TypeProto:
    kind, _, inner = text[:-1].partition("(")
    if kind == "tensor":
        return helper.make_tensor_type_proto(onnx.TensorProto.DataType.Value(inner.upper()), None)
    if kind == "seq":
        return helper.make_sequence_type_proto(_parse_type(inner))
    if kind == "optional":
        return helper.make_optional_type_proto(_parse_type(inner))
    return onnx.TypeProto()


def to_value(value: Any, wrap: bool = True) -> Any:
    """What onnxruntime takes for `value`. Unless told to `wrap`, that may be an array."""
    if isinstance(value, Packed):
        # onnxruntime takes only the address and the shape from this view, and reads it as packed.
        view = np.lib.stride_tricks.as_strided(value.data, value.shape, row_strides(value.shape))
        return _ort().OrtValue.ortvalue_from_numpy_with_onnx_type(view, int(value.element))
    if not isinstance(value, np.ndarray):
        return value
    array: Array = np.asarray(cast("Array", value), order="C")
    if not is_foreign(array.dtype):
        return _ort().OrtValue.ortvalue_from_numpy(array) if wrap else array
    dtype = DType.of(array.dtype)
    if dtype.bits < 8:
        return to_value(Packed(dtype, array.shape, pack(array)), wrap)
    bits = array.view(f"u{array.itemsize}")
    return _ort().OrtValue.ortvalue_from_numpy_with_onnx_type(bits, int(dtype))


def to_array(value: Any) -> Array:
    dtype = DType(value.element_type())
    shape: list[int] = value.shape()
    if not is_foreign(dtype.numpy):
        return value.numpy()
    size: int = value.tensor_size_in_bytes()
    data = np.empty(size, np.uint8)
    ctypes.memmove(data.ctypes.data, int(value.data_ptr()), size)
    return unpack(data, dtype, math.prod(shape)).reshape(shape)
