"""The tensor dialect: every standard ONNX op, generated from its newest schema.

The ops differ from ONNX in one way. Reshape, Expand, ConstantOfShape and Split leave out their
shape or sizes operand when it is proven, and the result types then say what they do.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Final, cast

from onnx import defs
from xdsl.ir import OpResult, Region, SSAValue

from ...base.dims import Dim
from ...base.dtypes import Array, DType
from ...base.errors import MeshwrightError
from ...base.weights import Weight
from ...ir.op import OPS, Op, define_op, find_op
from ...ir.signature import AttributeSpec, Signature, from_schema
from ...ir.types import ValueType, shape_of, type_of
from ...ir.values import ValueAttr, depends_on_rank

SMALL_CONSTANT_BYTES: Final = 1024
"""Constants up to this size may be read while compiling."""


class OnnxOp(Op):
    """A standard ONNX op."""

    @classmethod
    def describe(cls) -> Signature:
        return from_schema(defs.get_schema(cls.name.removeprefix("onnx.")))


class ConstantOp(Op):
    """A weight or a small constant.

        %w = onnx.Constant file("model.onnx.data", 4096) : f32[128, 384]
        %axes = onnx.Constant [0, 2] : i64[2]

    The result has the value's element type and shape.
    """

    name = "onnx.Constant"

    @classmethod
    def describe(cls) -> Signature:
        return Signature.parse("", "y", {"value": AttributeSpec("tensor", required=True)})

    @property
    def weight(self) -> Weight:
        return self.attr("value")


class CustomOp(Op):
    """An op outside the standard, written back as it was read.

        %y = onnx.custom "com.microsoft::BiasGelu" %x, %bias : f32[B, 384]

    Its operands are needed whole unless the op table has a row for it.
    """

    name = "onnx.custom"

    @classmethod
    def describe(cls) -> Signature:
        words = Signature.parse("inputs...", "outputs...", {})
        return Signature(words.operands, words.results, open=True)

    @property
    def kind(self) -> str:
        return self.prop("kind", "::")


DimsOp: Final = define_op(
    "onnx.dims",
    """Sizes as an integer scalar or vector.

        %shape = onnx.dims {values = [B, S + P]} : i64[2]

    Symbols keep their global meaning however the tensors that have them are divided.
    """,
    "",
    "y",
    values=AttributeSpec("dims", required=True),
)

OPS.update({op.name: op for op in (ConstantOp, CustomOp)})
for _schema in defs.get_all_schemas():
    if not _schema.domain and not _schema.deprecated and f"onnx.{_schema.name}" not in OPS:
        _members = {"name": f"onnx.{_schema.name}"}
        OPS[_members["name"]] = type(_schema.name, (OnnxOp,), _members)


def create_op(
    kind: str,
    inputs: Sequence[SSAValue | None],
    types: Sequence[ValueType],
    attributes: Mapping[str, Any] | None = None,
    regions: Mapping[str, Region] | None = None,
) -> Op:
    """A new op of any kind, in no block."""
    cls = find_op(kind)
    if cls is None:
        raise KeyError(f"no op named {kind}")
    op = cls.make(inputs, types, attributes, regions)
    if cls is CustomOp:
        op.properties["kind"] = ValueAttr(kind)
    return op


def producer(value: SSAValue | None, *kinds: str) -> Op | None:
    """The op that defines `value`, if there is one and it is of one of `kinds` (if given)."""
    if isinstance(value, OpResult) and isinstance(op := value.op, Op):
        return op if not kinds or op.kind in kinds else None
    return None


def users(value: SSAValue) -> list[Op]:
    """Each op that reads `value`, once."""
    return list(dict.fromkeys(cast("Op", use.operation) for use in value.uses))


def weight_of(value: SSAValue | None) -> Weight | None:
    op = producer(value)
    return op.weight if isinstance(op, ConstantOp) else None


def array_of(value: SSAValue | None, limit: int = SMALL_CONSTANT_BYTES) -> Array | None:
    """The elements of a constant of at most `limit` bytes that is the same on every rank."""
    weight = weight_of(value)
    if weight is None or weight.nbytes > limit or depends_on_rank(weight):
        return None
    try:
        return weight.array()
    except MeshwrightError:
        # A dry run may lack the weights' file. It can do without values, but not without sizes.
        if weight.dtype.is_integer:
            raise
        return None


def dims_of(value: SSAValue | None) -> tuple[Dim, ...] | None:
    """The elements of an integer scalar or vector that is constant or made of sizes."""
    op = producer(value)
    if op is None or value is None:
        return None
    if op.name == DimsOp.name:
        return op.attr("values")
    if type_of(value).dtype not in (DType.I64, DType.I32) or len(shape_of(value) or ()) > 1:
        return None
    array = array_of(value, 64 * SMALL_CONSTANT_BYTES)
    return None if array is None else tuple(array.reshape(-1).tolist())


def ints_of(value: SSAValue | None) -> tuple[int, ...] | None:
    """As `dims_of`, if every element is static."""
    found = dims_of(value)
    if found is None or not all(isinstance(dim, int) for dim in found):
        return None
    return cast("tuple[int, ...]", found)
