"""Types, constants and attributes as ONNX messages."""

from __future__ import annotations

from typing import Any, Final, cast

from onnx import AttributeProto, TensorProto, TypeProto, ValueInfoProto

from ..base.dims import Dim, as_symbol, symbols
from ..base.dtypes import DType
from ..base.errors import MeshwrightError
from ..base.weights import Weight
from ..ir.types import ContainerType, TensorType, ValueType
from .names import writable

_FIELDS: Final = {"int": "i", "float": "f", "string": "s", "tensor": "t", "type_proto": "tp"}
_KINDS: Final[tuple[tuple[Any, str], ...]] = (
    (int, "int"),
    (float | int, "float"),
    (str, "string"),
    (Weight, "tensor"),
    (TensorType | ContainerType, "type_proto"),
)


def encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def value_info(name: str, kind: ValueType) -> ValueInfoProto:
    if isinstance(kind, TensorType) and kind.dtype is DType.UNKNOWN:
        return ValueInfoProto(name=name)
    return ValueInfoProto(name=name, type=type_proto(kind))


def type_proto(kind: ValueType) -> TypeProto:
    proto = TypeProto()
    if isinstance(kind, TensorType):
        if kind.dtype is not DType.UNKNOWN:
            _fill_tensor_type(proto.tensor_type, kind)
        return proto
    name, elements = kind.data
    if name == "seq":
        proto.sequence_type.elem_type.CopyFrom(type_proto(elements[0]))
    elif name == "optional":
        proto.optional_type.elem_type.CopyFrom(type_proto(elements[0]))
    elif name == "sparse" and isinstance(elements[0], TensorType):
        _fill_tensor_type(proto.sparse_tensor_type, elements[0])
    elif name == "map" and isinstance(elements[0], TensorType):
        proto.map_type.key_type = elements[0].dtype
        proto.map_type.value_type.CopyFrom(type_proto(elements[1]))
    return proto


def _fill_tensor_type(proto: TypeProto.Tensor | TypeProto.SparseTensor, kind: TensorType) -> None:
    proto.elem_type = kind.dtype
    if kind.shape is not None:
        proto.shape.SetInParent()
        for dim in kind.shape:
            if isinstance(dim, int):
                proto.shape.dim.add(dim_value=dim)
            else:
                proto.shape.dim.add(dim_param=_dim_name(dim))


def _dim_name(dim: Dim | None) -> str | None:
    if dim is None or any(name.startswith("?") for name in symbols(dim)):
        return None
    return writable(as_symbol(dim) or str(dim))


def inline_tensor(weight: Weight, name: str | None = None) -> TensorProto:
    proto = TensorProto(name=name, data_type=weight.dtype, dims=weight.static_shape)
    if weight.dtype is DType.STRING:
        proto.string_data.extend(map(encode, weight.array().reshape(-1).tolist()))
    else:
        proto.raw_data = b"".join(chunk.tobytes() for chunk in weight.chunks())
    return proto


def external_tensor(weight: Weight, name: str, location: str, offset: int) -> TensorProto:
    proto = TensorProto(name=name, data_type=weight.dtype, dims=weight.static_shape)
    proto.data_location = TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", weight.nbytes)):
        proto.external_data.add(key=key, value=str(value))
    return proto


def attribute(name: str, value: Any, kind: str | None = None) -> AttributeProto:
    """`kind` is the schema's, as in `ints`; without one it follows from the value."""
    many = isinstance(value, tuple)
    items = cast("tuple[Any, ...]", value) if many else (value,)
    fitting = (word for cls, word in _KINDS if all(isinstance(item, cls) for item in items))
    element = next(fitting, None) if kind is None else kind.removesuffix("s")
    if element not in _FIELDS:
        raise MeshwrightError(f"ONNX has no attribute type for {name} = {value}")
    convert: Any = {
        "int": int,
        "float": float,
        "string": encode,
        "tensor": inline_tensor,
        "type_proto": type_proto,
    }[element]
    word = element + "s" * many
    fields: dict[str, Any] = (
        {word: [*map(convert, items)]} if many else {_FIELDS[element]: convert(value)}
    )
    return AttributeProto(name=name, type=word.upper(), **fields)
