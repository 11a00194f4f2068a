"""The onnx dialect: every standard ONNX op, generated from its newest schema.

The ops differ from ONNX in one way. Reshape, Expand, ConstantOfShape and Split leave out their
shape or sizes operand when it is proven, and the result types then say what they do.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Final, cast

from onnx import AttributeProto, TensorProto, defs, helper
from xdsl.ir import Dialect, OpTraits, SSAValue
from xdsl.traits import OpTrait, Pure, RecursiveMemoryEffect

from ...base.dtypes import DType
from ...ir.attributes import ValueAttr, freeze
from ...ir.core_ops import ConstantOp, CustomOp, DimsOp
from ...ir.graph import GraphOp, ReturnOp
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
from ...ir.traits import Commutative, MovesData, OperandInTypes, ShapeInType, Stochastic
from ...ir.types import ContainerType, TensorType, ValueType
from ...ir.validation import CheckedOp
from .onnx_inference import infer_with_onnx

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


class OnnxOp(CheckedOp):
    """A standard ONNX op."""

    @classmethod
    def describe(cls) -> Signature:
        implied = cls.get_trait(OperandInTypes)
        return from_schema(defs.get_schema(cls.kind), implied and implied.index)

    def fallback_types(self) -> list[ValueType] | None:
        return infer_with_onnx(self)


class AttentionOp(OnnxOp):
    """ONNX's Attention, with its operands by name. Those that are left out are None."""

    query = cast("SSAValue", property(lambda op: op.operands[0]))
    key = cast("SSAValue", property(lambda op: op.operands[1]))
    value = cast("SSAValue", property(lambda op: op.operands[2]))
    mask = cast("SSAValue | None", property(lambda op: op.input(3)))
    past_key = cast("SSAValue | None", property(lambda op: op.input(4)))
    past_value = cast("SSAValue | None", property(lambda op: op.input(5)))
    key_lengths = cast("SSAValue | None", property(lambda op: op.input(6)))


class SplitOp(OnnxOp):
    """ONNX's Split, which here takes quantized types too, so that it can sink through them."""

    @classmethod
    def describe(cls) -> Signature:
        signature = super().describe()
        (data, sizes), [pieces] = signature.operands, signature.results
        dtypes = frozenset(each for each in DType if each.is_narrow or each in (data.dtypes or ()))
        data, pieces = replace(data, dtypes=dtypes), replace(pieces, dtypes=dtypes)
        return replace(signature, operands=(data, sizes), results=(pieces,))


_CLASSES: Final = {"Attention": AttentionOp, "Split": SplitOp}

_TRAITS: Final[dict[OpTrait, str]] = {
    Stochastic(): """Bernoulli Dropout Multinomial RandomNormal RandomNormalLike RandomUniform
        RandomUniformLike""",
    MovesData(): """DepthToSpace Expand Flatten Gather GatherElements GatherND Identity Reshape
        Slice SpaceToDepth Split Squeeze Tile Transpose Unsqueeze""",
    Commutative(): "Add And BitwiseAnd BitwiseOr BitwiseXor Equal Max Mean Min Mul Or Sum Xor",
    MovesData(None): "Concat",
    ShapeInType(0): "ConstantOfShape",
    ShapeInType(1): "Expand Reshape",
    OperandInTypes(1): "Split",
}


def _define(schema: defs.OpSchema) -> type[OnnxOp]:
    kind = schema.name
    traits = [trait for trait, kinds in _TRAITS.items() if kind in kinds.split()]
    if any(each.type == defs.OpSchema.AttrType.GRAPH for each in schema.attributes.values()):
        traits.append(RecursiveMemoryEffect())
    elif Stochastic() not in traits:
        traits.append(Pure())
    cls = _CLASSES.get(kind) or cast("type[OnnxOp]", type(kind, (OnnxOp,), {}))
    cls.name, cls.kind, cls.traits = f"onnx.{kind}", kind, OpTraits(lambda: tuple(traits))
    return cls


_SCHEMAS: Final = [
    schema
    for schema in defs.get_all_schemas()
    if not schema.domain and not schema.deprecated and schema.name != ConstantOp.kind
]

ONNX: Final = Dialect(
    "onnx",
    [GraphOp, ReturnOp, ConstantOp, CustomOp, DimsOp, *map(_define, _SCHEMAS)],
    [TensorType, ContainerType, ValueAttr],
)
