"""The ops that every dialect needs: constants, sizes, and ops from outside the standard."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self, cast

from xdsl.ir import Attribute
from xdsl.irdl import (
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
    var_region_def,
    var_result_def,
)
from xdsl.traits import Pure

from ..base.dtypes import DType
from .attributes import ValueAttr
from .definition import DialectOp, op_definition, required
from .inference import HasResultTypes
from .lookup import op_class
from .op import Op
from .signature import DIMS, INTS, STRING, STRINGS, TENSOR, Signature
from .types import ValueType, dtype_of, tensor, value_type


def _constant_type(op: Op) -> list[ValueType]:
    return [tensor(op.attr("value").dtype, op.attr("value").shape)]


@op_definition
class ConstantOp(DialectOp):
    """A weight or a small constant.

        %w = onnx.Constant file("model.onnx.data", 4096) : f32[128, 384]
        %axes = onnx.Constant [0, 2] : i64[2]

    The result has the value's element type and shape.
    """

    name = "onnx.Constant"
    y = result_def()
    weight = required(TENSOR, name="value")
    traits = traits_def(Pure(), HasResultTypes(_constant_type))


def _dims_type(op: Op) -> list[ValueType]:
    count, declared = len(op.attr("values")), value_type(op.results[0])
    dtype = DType.I32 if dtype_of(op.results[0]) is DType.I32 else DType.I64
    return [declared if declared == tensor(dtype, []) and count == 1 else tensor(dtype, [count])]


@op_definition
class DimsOp(DialectOp):
    """Sizes as an integer scalar or vector.

        %shape = onnx.dims {values = [B, S + P]} : i64[2]

    Symbols keep their global meaning however the tensors that have them are divided.
    """

    name = "onnx.dims"
    y = result_def()
    values = required(DIMS)
    traits = traits_def(Pure(), HasResultTypes(_dims_type))


@op_definition
class CustomOp(DialectOp):
    """An op outside the standard, written back as it was read.

        %y = onnx.custom "com.microsoft::BiasGelu" %x, %bias : f32[B, 384]

    Its operands are needed whole unless the op table has a row for it.
    """

    name = "onnx.custom"
    arguments = var_operand_def()
    outputs = var_result_def()
    bodies = var_region_def()
    stored_kind = prop_def(STRING, prop_name="kind")
    absent = opt_prop_def(INTS)
    region_names = opt_prop_def(STRINGS, prop_name="regions")

    @classmethod
    def describe(cls) -> Signature:
        return replace(super().describe(), open=True)

    @classmethod
    def make(cls, *parts: Any, **named: Any) -> Self:
        op = super().make(*parts, **named)
        op.properties["kind"] = ValueAttr(cls.kind)
        return op

    @classmethod
    def create(cls, *, properties: Mapping[str, Attribute] = {}, **parts: Any) -> Self:
        """Each kind has its own subclass, which the generic form names in a property."""
        kind = getattr(properties.get("kind"), "data", None)
        if cls is CustomOp and isinstance(kind, str) and "::" in kind:
            return cast("Self", op_class(kind).create(properties=properties, **parts))
        return super().create(properties=properties, **parts)

    def check(self) -> None:
        if type(self) is CustomOp:
            raise self.error('the property "kind" must be "domain::Name"')
