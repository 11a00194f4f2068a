"""Asks ONNX's shape inference about an op that has no row in the table."""

from __future__ import annotations

import onnx
from onnx import defs, helper, numpy_helper, shape_inference

from ...base.dims import Dim
from ...base.errors import MeshwrightError
from ...ir.op import Op
from ...ir.query import array_of
from ...ir.types import TensorType, ValueType, value_type
from .protos import attribute, type_from_proto, type_proto


def infer_with_onnx(op: Op) -> list[ValueType] | None:
    """None where ONNX cannot tell. It fails on many valid ops, so failure is not an error."""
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
