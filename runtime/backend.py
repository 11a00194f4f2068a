"""What runs the pieces of a model, and where their tensors lie."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
import onnx

from ..base.dtypes import Array
from .session import OrtSession, SessionSettings


class Buffer(ABC):
    """A tensor that is not a plain array, such as one in a GPU's memory."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @abstractmethod
    def array(self) -> Array:
        """A copy on the host."""


Tensor: TypeAlias = Array | Buffer


def on_host(value: Any) -> Any:
    return value.array() if isinstance(value, Buffer) else value


class Program(Protocol):
    """A piece of a model that is ready to run."""

    def run(self, feeds: Mapping[str, Any], into: Mapping[str, Any]) -> dict[str, Any]:
        """All results by name. Those in `into` are written to the tensors that it has for them."""
        ...

    def container_types(self) -> dict[str, onnx.TypeProto]:
        """The types of the results that are not tensors."""
        ...


class Backend(Protocol):
    def open(
        self, model: onnx.ModelProto | Path, folder: Path, settings: SessionSettings
    ) -> Program: ...

    def place(self, value: Any) -> Any:
        """Put a value that many runs will read where programs read it quickest."""
        ...

    def lengthen(self, tensor: Tensor, kept: int, length: int) -> Tensor:
        """A new tensor with `length` places on axis 2 of 4: the first `kept`, and then zeros."""
        ...


class HostBackend:
    """onnxruntime, with numpy arrays between the pieces. On a CPU those are not copied."""

    def open(
        self, model: onnx.ModelProto | Path, folder: Path, settings: SessionSettings
    ) -> Program:
        return OrtSession(model, folder, settings)

    def place(self, value: Any) -> Any:
        return value

    def lengthen(self, tensor: Tensor, kept: int, length: int) -> Tensor:
        batch, heads, _, width = tensor.shape
        longer = np.zeros((batch, heads, length, width), tensor.dtype)
        longer[:, :, :kept] = on_host(tensor)[:, :, :kept]
        return longer
