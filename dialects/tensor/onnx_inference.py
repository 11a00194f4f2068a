"""Asks ONNX's shape inference about an op that has no row in the table."""

from __future__ import annotations

from typing import Any

import onnx
from onnx import defs, helper, numpy_helper, shape_inference

from ...base.dims import Dim, Expr
from ...base.dtypes import DType
from ...base.weights import Weight
from ...ir.op import Op
from ...ir.query import array_of
from ...ir.types import UNKNOWN, TensorType, ValueType, container, tensor, value_type


def infer_with_onnx(op: Op) -> list[ValueType] | None:
    """None where ONNX cannot tell. It also fails on unknown types, so failure is not an error."""
    if op.regions:
        return None
    sizes: dict[str, Dim] = {}
    names = ["" if value is None else f"in{i}" for i, value in enumerate(op.inputs)]
    present = {name: v for name, v in zip(names, op.inputs, strict=True) if v is not None}
    types = {name: _to_proto(value_type(value), sizes) for name, value in present.items()}
    arrays = {name: array_of(value) for name, value in present.items()}
    data = {name: numpy_helper.from_array(a) for name, a in arrays.items() if a is not None}
    outputs = [f"out{i}" for i in range(len(op.results))]
    try:
        schema = defs.get_schema(op.kind)
        node = helper.make_node(op.kind, names, outputs)
        for name, value in op.attrs.items():
            kind: Any = schema.attributes[name].type
            node.attribute.append(helper.make_attribute(name, _plain(value), attr_type=kind.value))
        inferred = shape_inference.infer_node_outputs(schema, node, types, data)
    except (shape_inference.InferenceError, onnx.checker.ValidationError):
        return None
    except (AssertionError, TypeError, ValueError, KeyError, RuntimeError, IndexError):
        return None
    return [_from_proto(inferred[name], sizes) if name in inferred else UNKNOWN for name in outputs]


def _plain(value: Any) -> Any:
    if isinstance(value, Weight):
        return numpy_helper.from_array(value.array())
    return _to_proto(value, {}) if isinstance(value, TensorType) else value


def _to_proto(kind: ValueType, sizes: dict[str, Dim]) -> onnx.TypeProto:
    if isinstance(kind, TensorType):
        if kind.shape is None:
            return helper.make_tensor_type_proto(kind.dtype, None)
        sizes.update({str(dim): dim for dim in kind.shape if isinstance(dim, Expr)})
        shape = [str(dim) if isinstance(dim, Expr) else dim for dim in kind.shape]
        return helper.make_tensor_type_proto(kind.dtype, shape)
    wrap = {"seq": helper.make_sequence_type_proto, "optional": helper.make_optional_type_proto}
    name, elements = kind.data
    return wrap[name](_to_proto(elements[0], sizes)) if name in wrap else onnx.TypeProto()


def _from_proto(proto: onnx.TypeProto, sizes: dict[str, Dim]) -> ValueType:
    if proto.HasField("sequence_type"):
        return container("seq", _from_proto(proto.sequence_type.elem_type, sizes))
    if proto.HasField("optional_type"):
        return container("optional", _from_proto(proto.optional_type.elem_type, sizes))
    info = proto.tensor_type
    shape = [
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else sizes.get(d.dim_param)
        for d in info.shape.dim
    ]
    return tensor(DType(info.elem_type), shape if info.HasField("shape") else None)
