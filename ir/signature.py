"""What operands, results and attributes an op takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Final

from onnx import AttributeProto, TensorProto, defs, helper

from ..base.dtypes import DType
from .values import freeze


@dataclass(frozen=True)
class Parameter:
    """An operand or result. Parameters with one `variable` have one element type."""

    name: str
    optional: bool = False
    variadic: bool = False
    variable: str | None = None
    dtypes: frozenset[DType] | None = None


@dataclass(frozen=True)
class AttributeSpec:
    """`kind` is ONNX's name for the attribute's type in lower case (`int`, `floats`), or `any`."""

    kind: str = "any"
    default: Any = None
    required: bool = False


@dataclass(frozen=True)
class Signature:
    operands: tuple[Parameter, ...]
    results: tuple[Parameter, ...]
    attributes: Mapping[str, AttributeSpec] = field(default_factory=dict[str, AttributeSpec])
    open: bool = False
    """Whether attributes other than those listed are allowed."""

    @staticmethod
    def parse(operands: str, results: str, attributes: Mapping[str, AttributeSpec]) -> Signature:
        """From words such as `x bias? rest...`."""

        def parameters(words: str) -> tuple[Parameter, ...]:
            return tuple(
                Parameter(word.rstrip("?."), word.endswith("?"), word.endswith("..."))
                for word in words.split()
            )

        return Signature(parameters(operands), parameters(results), attributes)


def parameter_at(parameters: Sequence[Parameter], index: int) -> Parameter | None:
    if index < len(parameters):
        return parameters[index]
    return parameters[-1] if parameters and parameters[-1].variadic else None


_TENSOR_TYPES: Final = {f"tensor({n.lower()})": DType(v) for n, v in TensorProto.DataType.items()}

SHAPE_OPERANDS: Final = {"Reshape": 1, "Expand": 1, "ConstantOfShape": 0}
"""Operands that the IR leaves out when the result's type says the same."""


def from_schema(schema: defs.OpSchema) -> Signature:
    option = defs.OpSchema.FormalParameterOption

    def parameter(formal: defs.OpSchema.FormalParameter, optional: bool = False) -> Parameter:
        # Split sinking carries a Split through quantization; lowering widens one that is left.
        narrow = schema.name == "Split" and formal.type_str == "T"
        return Parameter(
            formal.name,
            optional or formal.option == option.Optional,
            formal.option == option.Variadic,
            formal.type_str if formal.is_homogeneous else None,
            frozenset(_TENSOR_TYPES[name] for name in formal.types if name in _TENSOR_TYPES)
            | {dtype for dtype in (DType if narrow else ()) if dtype.is_narrow},
        )

    def attribute(spec: defs.OpSchema.Attribute) -> AttributeSpec:
        default: Any = None
        if spec.default_value.type != AttributeProto.UNDEFINED:
            default = helper.get_attribute_value(spec.default_value)
        if spec.default_value.type == AttributeProto.STRING:
            default = default.decode()
        elif spec.default_value.type == AttributeProto.STRINGS:
            default = [word.decode() for word in default]
        kind: Any = spec.type
        return AttributeSpec(kind.name.lower(), freeze(default), spec.required)

    implied = SHAPE_OPERANDS.get(schema.name)
    return Signature(
        tuple(parameter(formal, i == implied) for i, formal in enumerate(schema.inputs)),
        tuple(map(parameter, schema.outputs)),
        {name: attribute(spec) for name, spec in sorted(schema.attributes.items())},
    )
