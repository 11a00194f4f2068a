"""Types, constants and attributes as ONNX messages, and types read back from those."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Final, cast

from onnx import AttributeProto, TensorProto, TensorShapeProto, TypeProto, ValueInfoProto, helper

from ...base.dims import Dim, Expr, as_symbol, symbols
from ...base.dtypes import DType
from ...base.errors import MeshwrightError
from ...base.strings import writable
from ...base.weights import Weight
from ...ir.types import UNKNOWN, TensorType, ValueType, container, tensor


def encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def value_info(name: str, kind: ValueType) -> ValueInfoProto:
    if isinstance(kind, TensorType) and kind.dtype is DType.UNKNOWN:
        return ValueInfoProto(name=name)
    return ValueInfoProto(name=name, type=type_proto(kind))


def _dim_name(dim: Dim) -> str | None:
    is_anonymous = any(name.startswith("?") for name in symbols(dim))
    return None if is_anonymous else writable(as_symbol(dim) or str(dim))


def type_proto(kind: ValueType, dim_name: Callable[[Dim], str | None] = _dim_name) -> TypeProto:
    proto = TypeProto()
    if isinstance(kind, TensorType):
        dims = [dim_name(dim) if isinstance(dim, Expr) else dim for dim in kind.shape or ()]
        shape = None if kind.shape is None else dims
        return helper.make_tensor_type_proto(kind.dtype, shape) if kind.dtype else proto
    name, elements = kind.data
    inner = [type_proto(element, dim_name) for element in elements]
    if name == "seq":
        return helper.make_sequence_type_proto(inner[0])
    if name == "optional":
        return helper.make_optional_type_proto(inner[0])
    if name == "sparse":
        proto.sparse_tensor_type.MergeFromString(inner[0].tensor_type.SerializeToString())
    elif name == "map":
        return helper.make_map_type_proto(inner[0].tensor_type.elem_type, inner[1])
    return proto


def element_type(number: int) -> DType:
    try:
        return DType(number)
    except ValueError:
        raise MeshwrightError(f"element type {number} is not one that ONNX defines") from None


def type_from_proto(proto: TypeProto, named_dim: Callable[[str], Dim | None]) -> ValueType:
    """The inverse of `type_proto`. `named_dim` is asked about each dim that is not a number."""

    def dim(written: TensorShapeProto.Dimension) -> Dim | None:
        if written.HasField("dim_value"):
            return written.dim_value if written.dim_value >= 0 else None
        return named_dim(written.dim_param)

    match proto.WhichOneof("value"):
        case "tensor_type" | "sparse_tensor_type" as field:
            info = getattr(proto, field)
            shape = map(dim, info.shape.dim) if info.HasField("shape") else None
            kind = tensor(element_type(info.elem_type), shape)
            return kind if field == "tensor_type" else container("sparse", kind)
        case "sequence_type":
            return container("seq", type_from_proto(proto.sequence_type.elem_type, named_dim))
        case "optional_type":
            return container("optional", type_from_proto(proto.optional_type.elem_type, named_dim))
        case "map_type":
            key = tensor(element_type(proto.map_type.key_type), ())
            return container("map", key, type_from_proto(proto.map_type.value_type, named_dim))
        case _:
            return UNKNOWN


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


_ATTRIBUTE_KINDS: Final[dict[str, tuple[Any, str, Callable[[Any], Any]]]] = {
    "int": (int, "i", int),
    "float": (float | int, "f", float),
    "string": (str, "s", encode),
    "tensor": (Weight, "t", inline_tensor),
    "type_proto": (ValueType, "tp", type_proto),
}
"""For each: the class of its values, the field that holds a single one, and the conversion."""


def attribute(name: str, value: Any, kind: str | None = None) -> AttributeProto:
    """`kind` is the schema's, as in `ints`; without one it follows from the value."""
    many = isinstance(value, tuple)
    items = cast("tuple[Any, ...]", value) if many else (value,)
    kinds = _ATTRIBUTE_KINDS.items()
    fitting = (word for word, (cls, _, _) in kinds if all(isinstance(item, cls) for item in items))
    element = next(fitting, None) if kind is None else kind.removesuffix("s")
    if element not in _ATTRIBUTE_KINDS:
        raise MeshwrightError(f"ONNX has no attribute type for {name} = {value}")
    (_, field, convert), word = _ATTRIBUTE_KINDS[element], element + "s" * many
    fields: dict[str, Any] = {word: [*map(convert, items)]} if many else {field: convert(value)}
    return AttributeProto(name=name, type=word.upper(), **fields)
