"""The quant dialect: four ops that spell every format and every kind of scale.

`quantize` and `dequantize` apply scales; `scale` and `quantize_blocks` compute them from data.
Narrow tensors have their logical type and shape (`u4[96, 8]`): packing belongs to files.
"""

from __future__ import annotations

from typing import Final

from ...base.dtypes import DType
from ...base.quant_formats import COMPUTE_TYPES, LIMITS
from ...ir.op import Op, define_op
from ...ir.signature import AttributeSpec
from ...ir.types import dtype_of


class QuantOp(Op):
    """An op of the quant dialect."""

    def check(self) -> None:
        for name in ("to", "scale_type"):
            if not isinstance(self.attr(name, DType.F32), DType):
                raise self.error(f"{name} must be an element type, such as i8")
        block = self.attr("block")
        if block is not None and (type(block) is not int or block < 1):
            raise self.error(f"block must be a positive integer, not {block}")
        if block is not None and self.attr("axis") is None:
            raise self.error("block needs an axis")
        if self.kind != "quant.dequantize" and self.attr("to") not in LIMITS:
            raise self.error(f"cannot quantize to {self.attr('to')}; use one of {list(LIMITS)}")


class _Quantize(QuantOp):
    def check(self) -> None:
        super().check()
        zero = self.input(2)
        if zero is not None and dtype_of(zero) not in (self.attr("to"), DType.UNKNOWN):
            raise self.error(f"the zero point is {dtype_of(zero)}, but to is {self.attr('to')}")


class _Dequantize(QuantOp):
    def check(self) -> None:
        super().check()
        stored, zero = dtype_of(self.operands[0]), self.input(2)
        if stored not in (*LIMITS, DType.I32, DType.UNKNOWN):
            raise self.error(f"{stored} is not a quantized type")
        if self.attr("to", DType.F32) not in COMPUTE_TYPES:
            raise self.error(f"to must be one of {list(COMPUTE_TYPES)}")
        allowed = (stored, DType.UNKNOWN, *COMPUTE_TYPES)
        if stored and zero is not None and dtype_of(zero) not in allowed:
            raise self.error(f"the zero point is {dtype_of(zero)}, but the data is {stored}")


class _Scale(QuantOp):
    def check(self) -> None:
        super().check()
        if len(self.results) != len(self.operands):
            raise self.error("gives a zero point if, and only if, it is given a minimum")
        if len(self.operands) == 2 and (self.attr("to").is_float or self.attr("scale_type")):
            raise self.error("a zero point needs an integer type and a single level of scales")
        if self.attr("scale_type", DType.F8E4M3FN) is not DType.F8E4M3FN:
            raise self.error("scale_type must be f8e4m3fn, or be left out")


class _QuantizeBlocks(QuantOp):
    def check(self) -> None:
        super().check()
        kinds = (*COMPUTE_TYPES, DType.F8E8M0, DType.F8E4M3FN)
        if self.attr("scale_type") not in kinds:
            raise self.error(f"scale_type must be one of {list(kinds)}")
        if (self.attr("scale_type") is DType.F8E4M3FN) != (self.input(1) is not None):
            raise self.error("takes a tensor scale if, and only if, scale_type is f8e4m3fn")
        if LIMITS[self.attr("to")][0] == 0:
            raise self.error(f"is symmetric, so it cannot give {self.attr('to')}")


_TO: Final = AttributeSpec(required=True)

QuantizeOp: Final = define_op(
    "quant.quantize",
    """Divides by the scale, rounds to even, adds the zero point and saturates.

        %q = quant.quantize %x, %scale {to = i4, axis = 0, block = 32} : i4[96, 8]

    Without `axis` the scale broadcasts against `x`. With it the scale is a vector along that axis.
    With `block` too it has the shape of `x`, but one element for each block along the axis; the
    last block may be short. The zero point has the scale's shape. `saturate = 0` lets 8-bit floats
    overflow, and `precision` is ONNX's number for the type in which to divide.
    """,
    "x scale zero?",
    "q",
    base=_Quantize,
    to=_TO,
    axis=AttributeSpec("int"),
    block=AttributeSpec("int"),
    saturate=AttributeSpec("int", 1),
    precision=AttributeSpec("int"),
)

DequantizeOp: Final = define_op(
    "quant.dequantize",
    """Subtracts the zero point and multiplies by the scale.

        %w = quant.dequantize %q, %scale {axis = 0, block = 32} : f32[96, 8]

    `axis` and `block` are as for `quant.quantize`. The result has the type `to`, else the scale's,
    else (for 8-bit scales) f32. `accuracy_level` asks that a MatMul by the result be written as
    onnxruntime's MatMulNBits, with that attribute.
    """,
    "q scale zero?",
    "y",
    base=_Dequantize,
    to=AttributeSpec(),
    axis=AttributeSpec("int"),
    block=AttributeSpec("int"),
    accuracy_level=AttributeSpec("int"),
)

ScaleOp: Final = define_op(
    "quant.scale",
    """The scale that fits a range of values into the type `to`, element by element.

        %scale = quant.scale %amax {to = f8e4m3fn} : f32[]
        %scale, %zero = quant.scale %max, %min {to = u8} : f32[], u8[]

    One operand is a largest magnitude. Two are a range, which is widened to hold 0. A scale of 0
    becomes 1. With `scale_type` the result is the upper of two levels: it scales block scales of
    that type. The operands come from ordinary reductions, which sharding combines across ranks.
    """,
    "high low?",
    "scale zero?",
    base=_Scale,
    to=_TO,
    scale_type=AttributeSpec(),
)

QuantizeBlocksOp: Final = define_op(
    "quant.quantize_blocks",
    """Quantizes each block along `axis` with a scale taken from its largest magnitude.

        %q, %scales = quant.quantize_blocks %x
            {to = f8e4m3fn, axis = 1, block = 32, scale_type = f8e8m0} : f8e4m3fn[M, 64], f8e8m0[M, 2]

    f8e8m0 scales (MX) are rounded up to a power of two. f8e4m3fn scales (NVFP4) are in units of
    the scalar `tensor_scale`, and are dequantized by it before use.
    """,  # noqa: E501
    "x tensor_scale?",
    "q scales",
    base=_QuantizeBlocks,
    to=_TO,
    axis=AttributeSpec("int", required=True),
    block=AttributeSpec("int", required=True),
    scale_type=_TO,
)
