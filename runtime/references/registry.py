"""Stand-ins for the ops that onnxruntime lacks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, TypeAlias, TypeVar

import onnx

from ...base.dtypes import Array, DType
from ...base.plugins import with_plugins

Kernel: TypeAlias = Callable[..., Array | Sequence[Array]]
"""Called as `kernel(attributes, *operands)`; an omitted operand is None."""

Condition: TypeAlias = Callable[[onnx.NodeProto, Mapping[str, DType]], bool]
"""Is given the element types that the file states. Results of other kernels are `UNKNOWN`."""

K = TypeVar("K", bound=Callable[..., Any])

_REFERENCES: Final[dict[str, tuple[Kernel, Condition | None]]] = {}


def reference(*op_types: str, when: Condition | None = None) -> Callable[[K], K]:
    """Register a numpy kernel. As in TensorRT, the op's name decides and its domain does not.

    `when` limits it to some nodes, for an op that onnxruntime has for other types.
    """

    def register(kernel: K) -> K:
        _REFERENCES.update(dict.fromkeys(op_types, (kernel, when)))
        return kernel

    return register


def find_kernel(node: onnx.NodeProto, dtypes: Mapping[str, DType]) -> Kernel | None:
    ops, kind = with_plugins().ops, f"{node.domain}::{node.op_type}"
    if kind in ops and ops[kind].kernel is not None:
        return ops.guarded(kind, ops[kind].kernel)
    kernel, when = _REFERENCES.get(node.op_type, (None, None))
    return kernel if when is None or when(node, dtypes) else None
