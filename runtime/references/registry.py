"""Stand-ins for the ops that onnxruntime lacks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, TypeAlias, TypeVar, cast

import numpy as np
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
        return _checked(kind, {i: dtypes.get(name) for i, name in enumerate(node.output) if name})
    kernel, when = _REFERENCES.get(node.op_type, (None, None))
    return kernel if when is None or when(node, dtypes) else None


def _checked(kind: str, stated: Mapping[int, DType | None]) -> Kernel:
    """A plugin's kernel, whose mistakes would otherwise show at some later node, or not at all.

    `stated` has the element type of each result that is used, by its position.
    """
    ops = with_plugins().ops
    kernel = ops.guarded(kind, ops[kind].kernel)

    def run(attributes: Mapping[str, Any], *operands: Any) -> list[Array]:
        returned: Any = kernel(attributes, *map(_read_only, operands))
        several = cast("Sequence[Any]", returned if isinstance(returned, Sequence) else [returned])
        for index, dtype in stated.items():
            if index >= len(several) or several[index] is None:
                raise ops.error(kind, f"has a kernel that gives no result {index}")
            given = np.asarray(several[index]).dtype
            if dtype not in (None, DType.UNKNOWN, DType.STRING) and given != dtype.numpy:
                raise ops.error(kind, f"has a kernel that gives {given} for {dtype}")
        return [np.require(result, requirements="W") for result in several]

    return run


def _read_only(operand: Any) -> Any:
    """Other nodes and ranks may read the same array."""
    view: Any = operand
    if hasattr(operand, "flags"):
        view = operand.view()
        view.flags.writeable = False
    return view
