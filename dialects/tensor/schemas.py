"""Reads a signature from one of ONNX's schemas."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Final, cast

from onnx import AttributeProto, TensorProto, defs, helper

from ...base.dtypes import DType
from ...ir.attributes import freeze
from ...ir.signature import (
    ANY,
    FLOAT,
    INT,
    STRING,
    TENSOR,
    TYPE,
    AttributeSpec,
    Kind,
    Parameter,
    Signature,
)

_TENSOR_TYPES: Final = {f"tensor({n.lower()})": DType(v) for n, v in TensorProto.DataType.items()}
_KINDS: Final[dict[str, Kind[Any]]] = {
    kind.name: kind for one in (INT, FLOAT, STRING, TENSOR, TYPE) for kind in (one, one.listed())
}


def from_schema(schema: defs.OpSchema, implied: int | None = None) -> Signature:
    """The operand at the index `implied` becomes optional."""
    option = defs.OpSchema.FormalParameterOption

    def parameter(formal: defs.OpSchema.FormalParameter, optional: bool = False) -> Parameter:
        return Parameter(
            formal.name,
            optional or formal.option == option.Optional,
            formal.option == option.Variadic,
            formal.type_str if formal.is_homogeneous else None,
            frozenset(_TENSOR_TYPES[name] for name in formal.types if name in _TENSOR_TYPES),
        )

    def attribute(spec: defs.OpSchema.Attribute) -> AttributeSpec:
        default: Any = None
        if spec.default_value.type != AttributeProto.UNDEFINED:
            default = helper.get_attribute_value(spec.default_value)
        if spec.default_value.type == AttributeProto.STRING:
            default = default.decode()
        elif spec.default_value.type == AttributeProto.STRINGS:
            default = [word.decode() for word in default]
        name = cast("Any", spec.type).name.lower()
        return AttributeSpec(
            _KINDS.get(name) or replace(ANY, name=name), freeze(default), spec.required
        )

    return Signature(
        tuple(parameter(formal, i == implied) for i, formal in enumerate(schema.inputs)),
        tuple(map(parameter, schema.outputs)),
        {name: attribute(spec) for name, spec in sorted(schema.attributes.items())},
    )
