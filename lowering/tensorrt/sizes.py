"""The sizes that TensorRT must know when it builds, and what it can compute the others from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Final

from xdsl.ir import SSAValue

from ...base.dims import symbols
from ...base.dtypes import DType
from ...ir.graph import GraphOp
from ...ir.names import name_of
from ...ir.op import Op
from ...ir.query import producer
from ...ir.traits import Elementwise, MovesData
from ...ir.types import dtype_of, shape_of, type_of

_ALL: Final = slice(None)
_LAST: Final = slice(-1, None)
_STATIC_DIMS: Final[Mapping[str, Mapping[str, slice]]] = {
    "ConstantOfShape": {"input": _ALL},
    "Conv": {"X": slice(1, 2), "W": _ALL},
    "ConvTranspose": {"X": slice(1, 2), "W": _ALL},
    "Expand": {"shape": _ALL},
    "NonMaxSuppression": {"boxes": _LAST},
    "Reshape": {"shape": _ALL},
    "RoiAlign": {"rois": _LAST},
    "RotaryEmbedding": {"X": _LAST},
}
_SIZE_OPERANDS: Final[Mapping[str, Sequence[int]]] = {
    **dict.fromkeys(("Expand", "Pad", "Reshape", "Split", "Tile", "TopK"), (1,)),
    "ConstantOfShape": (0,),
    "Loop": (0,),
    "Range": (0, 1, 2),
    "Resize": (2, 3),
    "Slice": (1, 2, 4),
}


def size_fault(op: Op) -> str | None:
    """Why TensorRT could not work out the shapes of the op's results."""
    for name, axes in _STATIC_DIMS.get(op.kind, {}).items():
        value = op.input(name)
        sizes = ((value and shape_of(value)) or ())[axes]
        if symbol := next((n for n in sizes if n is not None and symbols(n)), None):
            return f"TensorRT needs the size {symbol} of {name} to be static"
    if op.kind == "Loop" and not has_scan_outputs(op):
        return None
    for index in _SIZE_OPERANDS.get(op.kind, ()):
        if (value := op.input(index)) is not None and (port := _other_than_integers(value)):
            origin = f"the {dtype_of(port)} input {name_of(port)}"
            return f"TensorRT computes sizes from i32 and i64 inputs only, and not from {origin}"
    return None


def has_scan_outputs(loop: Op) -> bool:
    return len(loop.results) > len(loop.inputs[2:])


def _other_than_integers(size: SSAValue) -> SSAValue | None:
    """An input of floats or booleans that TensorRT would have to read on the host.

    It does that for whatever reaches a size through simple ops on tensors of static shapes.
    """
    pending, seen = [size], {size}
    while pending:
        value = pending.pop()
        if not isinstance(type_of(value).size, int):
            continue
        if (op := producer(value)) is None:
            is_port = isinstance(value.owner.parent_op(), GraphOp)
            if is_port and dtype_of(value) not in (DType.I32, DType.I64):
                return value
        elif op.has_trait(Elementwise) or op.has_trait(MovesData) or op.kind.startswith("Reduce"):
            pending += (operand for operand in op.operands if operand not in seen)
            seen.update(op.operands)
    return None
