"""Stand-ins for the ops that onnxruntime lacks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, TypeAlias, TypeVar

import onnx

from ...base.dtypes import Array, DType

Kernel: TypeAlias = Callable[..., Array | Sequence[Array]]
"""Called as `kernel(attributes, *operands)`; an omitted operand is None."""

Condition: TypeAlias = Callable[[onnx.NodeProto, Mapping[str, DType]], bool]
"""Is given the element types that the file states. Results of other kernels are `UNKNOWN`."""

Expansion: TypeAlias = Callable[[onnx.NodeProto], Sequence[onnx.NodeProto] | None]

K = TypeVar("K", bound=Callable[..., Any])


_REFERENCES: Final[dict[str, tuple[Kernel, Condition | None]]] = {}
_EXPANSIONS: Final[dict[str, Expansion]] = {}


def reference(*op_types: str, when: Condition | None = None) -> Callable[[K], K]:
    """Register a numpy kernel. As in TensorRT, the op's name decides and its domain does not.

    `when` limits it to some nodes, for an op that onnxruntime has for other types.
    """

    def register(kernel: K) -> K:
        _REFERENCES.update(dict.fromkeys(op_types, (kernel, when)))
        return kernel

    return register


def expansion(op_type: str) -> Callable[[Expansion], Expansion]:
    """Register a function that spells a node in other nodes, or returns None to leave it."""

    def register(function: Expansion) -> Expansion:
        _EXPANSIONS[op_type] = function
        return function

    return register


def find_kernel(node: onnx.NodeProto, dtypes: Mapping[str, DType]) -> Kernel | None:
    kernel, when = _REFERENCES.get(node.op_type, (None, None))
    return kernel if when is None or when(node, dtypes) else None


def expand(node: onnx.NodeProto) -> Sequence[onnx.NodeProto] | None:
    return _EXPANSIONS[node.op_type](node) if node.op_type in _EXPANSIONS else None
