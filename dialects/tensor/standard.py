"""The onnx dialect: every standard ONNX op, generated from its newest schema.

The ops differ from ONNX in one way. Reshape, Expand, ConstantOfShape and Split leave out their
shape or sizes operand when it is proven, and the result types then say what they do.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Final, cast

import onnx
from onnx import AttributeProto, TensorProto, defs, helper, numpy_helper, shape_inference
from xdsl.ir import Dialect, OpTraits, SSAValue
from xdsl.traits import OpTrait, Pure, RecursiveMemoryEffect

from ...base.dims import Dim
from ...base.dtypes import DType
from ...base.errors import MeshwrightError
from ...ir.attributes import ValueAttr, freeze
from ...ir.core_ops import ConstantOp, CustomOp, DimsOp
from ...ir.graph import GraphOp, ReturnOp
from ...ir.notes import NotesAttr
from ...ir.op import Op
from ...ir.query import array_of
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
from ...ir.types import ContainerType, TensorType, ValueType, value_type
from ...ir.validation import CheckedOp
from .protos import attribute, type_from_proto, type_proto

_TENSOR_TYPES: Final = {f"tensor({n.lower()})": DType(v) for n, v in TensorProto.DataType.items()}
_KINDS: Final[dict[str, Kind[Any]]] = {
    kind.name: kind for one in (INT, FLOAT, STRING, TENSOR, TYPE) for kind in (one, one.listed())
}


def infer_with_onnx(op: Op) -> list[ValueType] | None:
    """Ask ONNX's shape inference about an op that has no row in the table.

    None where ONNX cannot tell. It fails on many valid ops, so failure is not an error.
    """
    if op.regions or any(isinstance(v.type, TensorType) and not v.type.dtype for v in op.operands):
        return None
    sizes: dict[str, Dim] = {}

    def remembered(dim: Dim) -> str:
        sizes[str(dim)] = dim
        return str(dim)

    names = ["" if value is None else f"in{i}" for i, value in enumerate(op.inputs)]
    present = {name: v for name, v in zip(names, op.inputs, strict=True) if v is not None}
    types = {name: type_proto(value_type(value), remembered) for name, value in present.items()}
    arrays = {name: array_of(value) for name, value in present.items()}
    data = {name: numpy_helper.from_array(a) for name, a in arrays.items() if a is not None}
    outputs = [f"out{i}" for i in range(len(op.results))]
    specs, node = op.signature().attributes, helper.make_node(op.kind, names, outputs)
    try:
        node.attribute.extend(attribute(k, v, specs[k].kind.name) for k, v in op.attrs.items())
        inferred = shape_inference.infer_node_outputs(defs.get_schema(op.kind), node, types, data)
    except (shape_inference.InferenceError, onnx.checker.ValidationError, MeshwrightError):
        return None
    except (AssertionError, TypeError, ValueError, KeyError, RuntimeError, IndexError):
        return None
    return [type_from_proto(inferred.get(name, onnx.TypeProto()), sizes.get) for name in outputs]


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

    @property
    def windows(self) -> tuple[int, int]:
        """How many keys a query sees before it and after it; -1 for all."""
        return self.attr("left_window_size", -1), self.attr("right_window_size", -1)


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
    [TensorType, ContainerType, ValueAttr, NotesAttr],
)
