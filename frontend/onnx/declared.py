"""The types and names that a model declares."""

from __future__ import annotations

from typing import Final

from onnx import TensorShapeProto, TypeProto

from ...base import dims
from ...base.dims import Dim
from ...base.dtypes import DType
from ...base.errors import MeshwrightError
from ...ir.types import UNKNOWN, ValueType, container, tensor

_ANONYMOUS: Final = frozenset({"", "None", "none", "-1", "*"})


def text(word: str | bytes) -> str:
    """protobuf hands over a string that is not UTF-8 as bytes."""
    return word if isinstance(word, str) else word.decode(errors="surrogateescape")


def element_type(number: int) -> DType:
    try:
        return DType(number)
    except ValueError:
        raise MeshwrightError(f"element type {number} is not one that ONNX defines") from None


def declared_type(proto: TypeProto) -> ValueType:
    """Each named dim is one symbol, even if its name is a formula. Other dims are None."""
    match proto.WhichOneof("value"):
        case "tensor_type" | "sparse_tensor_type" as field:
            info = getattr(proto, field)
            shape = map(_dim, info.shape.dim) if info.HasField("shape") else None
            kind = tensor(element_type(info.elem_type), shape)
            return kind if field == "tensor_type" else container("sparse", kind)
        case "sequence_type":
            return container("seq", declared_type(proto.sequence_type.elem_type))
        case "optional_type":
            return container("optional", declared_type(proto.optional_type.elem_type))
        case "map_type":
            key = tensor(element_type(proto.map_type.key_type), ())
            return container("map", key, declared_type(proto.map_type.value_type))
        case _:
            return UNKNOWN


def _dim(dim: TensorShapeProto.Dimension) -> Dim | None:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    name = text(dim.dim_param)
    return None if name in _ANONYMOUS or name[0] == "?" else dims.symbol(name)
