"""The quant dialect: the ops that spell every format and every kind of scale.

`quantize` and `dequantize` apply scales; `scale` and `quantize_blocks` compute them from data.
Narrow tensors have their logical type and shape (`u4[96, 8]`): packing belongs to files.
"""

from __future__ import annotations

from typing import Final

from xdsl.ir import Dialect, SSAValue
from xdsl.irdl import operand_def, opt_operand_def, opt_result_def, result_def

from ...base.dtypes import DType
from ...base.quant_formats import COMPUTE_TYPES, LIMITS
from ...ir.definition import DialectOp, op_definition, optional, required
from ...ir.signature import INT, Kind
from ...ir.types import dtype_of

MAX_BLOCK: Final = (1 << 31) - 1

_DTYPE: Final = Kind[DType](
    "int", lambda value: isinstance(value, DType), expected="an element type, such as i8"
)


class QuantOp(DialectOp):
    """An op of the quant dialect."""

    def check_blocks(self, axis: int | None, block: int | None) -> None:
        if block is not None and (type(block) is not int or block < 1):
            raise self.error(f"block must be a positive integer, not {block}")
        if block is not None and block > MAX_BLOCK:
            raise self.error(f"block must be at most {MAX_BLOCK}, not {block}")
        if block is not None and axis is None:
            raise self.error("block needs an axis")

    def check_target(self, to: DType) -> None:
        if to not in LIMITS:
            raise self.error(f"cannot quantize to {to}; use one of {list(LIMITS)}")

    def check_dequantize(self, q: SSAValue, zero: SSAValue | None, to: DType | None) -> None:
        stored = dtype_of(q)
        if stored not in (*LIMITS, DType.I32, DType.UNKNOWN):
            raise self.error(f"{stored} is not a quantized type")
        if to not in (None, *COMPUTE_TYPES):
            raise self.error(f"to must be one of {list(COMPUTE_TYPES)}")
        allowed = (stored, DType.UNKNOWN, *COMPUTE_TYPES)
        if stored and zero is not None and dtype_of(zero) not in allowed:
            raise self.error(f"the zero point is {dtype_of(zero)}, but the data is {stored}")


class ScalingOp(QuantOp):
    """A quantize or a dequantize. Each declares its own first operand."""

    scale = operand_def()
    zero = opt_operand_def()
    axis = optional(INT)
    block = optional(INT)


@op_definition
class QuantizeOp(ScalingOp):
    """Divides by the scale, rounds to even, adds the zero point and saturates.

        %q = quant.quantize %x, %scale {to = i4, axis = 0, block = 32} : i4[96, 8]

    Without `axis` the scale broadcasts against `x`. With it the scale is a vector along that axis.
    With `block` too it has the shape of `x`, but one element for each block along the axis; the
    last block may be short. The zero point has the scale's shape. `saturate = 0` lets 8-bit floats
    overflow, and `precision` is ONNX's number for the type in which to divide.
    """

    name = "mw_quant.quantize"
    x = operand_def()
    q = result_def()
    to = required(_DTYPE)
    saturate = optional(INT, 1)
    precision = optional(INT)

    def check(self) -> None:
        self.check_blocks(self.axis, self.block)
        self.check_target(self.to)
        if self.zero is not None and dtype_of(self.zero) not in (self.to, DType.UNKNOWN):
            raise self.error(f"the zero point is {dtype_of(self.zero)}, but to is {self.to}")


@op_definition
class DequantizeOp(ScalingOp):
    """Subtracts the zero point and multiplies by the scale.

        %w = quant.dequantize %q, %scale {axis = 0, block = 32} : f32[96, 8]

    `axis` and `block` are as for `quant.quantize`. The result has the type `to`, else the scale's,
    else (for 8-bit scales) f32. `accuracy_level` asks that a MatMul by the result be written as
    onnxruntime's MatMulNBits, with that attribute.
    """

    name = "mw_quant.dequantize"
    q = operand_def()
    y = result_def()
    to = optional(_DTYPE)
    accuracy_level = optional(INT)

    def check(self) -> None:
        self.check_blocks(self.axis, self.block)
        self.check_dequantize(self.q, self.zero, self.to)


@op_definition
class DequantizeGroupsOp(QuantOp):
    """Dequantizes blocks whose elements are scattered along `axis`, as GPTQ's `g_idx` has them.

        %w = quant.dequantize_groups %q, %scale, %groups {to = f32, axis = 1, block = 32} : f32[8, 96]

    The scale and the zero point have the shape of `q`, but one element for each group along the
    axis. `groups` broadcasts against `q`, and numbers each element's group. `block` is the usual
    size of a group: lowering sorts a matrix that has all of each group into plain blocks.
    """  # noqa: E501

    name = "mw_quant.dequantize_groups"
    q = operand_def()
    scale = operand_def()
    groups = operand_def()
    zero = opt_operand_def()
    y = result_def()
    to = required(_DTYPE)
    axis = required(INT)
    block = required(INT)
    accuracy_level = optional(INT)

    def check(self) -> None:
        self.check_blocks(self.axis, self.block)
        self.check_dequantize(self.q, self.zero, self.to)
        if dtype_of(self.groups) not in (DType.I32, DType.I64):
            raise self.error(f"groups must be i32 or i64, not {dtype_of(self.groups)}")


@op_definition
class ScaleOp(QuantOp):
    """The scale that fits a range of values into the type `to`, element by element.

        %scale = quant.scale %amax {to = f8e4m3fn} : f32[]
        %scale, %zero = quant.scale %max, %min {to = u8} : f32[], u8[]

    One operand is a largest magnitude. Two are a range, which is widened to hold 0. A scale of 0
    becomes 1. With `scale_type` the result is the upper of two levels: it scales block scales of
    that type. The operands come from ordinary reductions, which sharding combines across ranks.

    An f16 scale is rounded up where it is subnormal, and is made a little smaller where the range
    comes so near 65504 that an end could dequantize to infinity.
    """

    name = "mw_quant.scale"
    high = operand_def()
    low = opt_operand_def()
    scale = result_def()
    zero = opt_result_def()
    to = required(_DTYPE)
    scale_type = optional(_DTYPE)

    def check(self) -> None:
        self.check_target(self.to)
        if (self.zero is None) != (self.low is None):
            raise self.error("gives a zero point if, and only if, it is given a minimum")
        if self.low is not None and (self.to.is_float or self.scale_type):
            raise self.error("a zero point needs an integer type and a single level of scales")
        if self.scale_type not in (None, DType.F8E4M3FN):
            raise self.error("scale_type must be f8e4m3fn, or be left out")


@op_definition
class QuantizeBlocksOp(QuantOp):
    """Quantizes each block along `axis` with a scale taken from its largest magnitude.

        %q, %scales = quant.quantize_blocks %x
            {to = f8e4m3fn, axis = 1, block = 32, scale_type = f8e8m0} : f8e4m3fn[M, 64], f8e8m0[M, 2]

    f8e8m0 scales (MX) are rounded up to a power of two. f8e4m3fn scales (NVFP4) are in units of
    the scalar `tensor_scale`, and are dequantized by it before use.
    """  # noqa: E501

    name = "mw_quant.quantize_blocks"
    x = operand_def()
    tensor_scale = opt_operand_def()
    q = result_def()
    scales = result_def()
    to = required(_DTYPE)
    axis = required(INT)
    block = required(INT)
    scale_type = required(_DTYPE)

    def check(self) -> None:
        self.check_blocks(self.axis, self.block)
        self.check_target(self.to)
        kinds = (*COMPUTE_TYPES, DType.F8E8M0, DType.F8E4M3FN)
        if self.scale_type not in kinds:
            raise self.error(f"scale_type must be one of {list(kinds)}")
        if (self.scale_type is DType.F8E4M3FN) != (self.tensor_scale is not None):
            raise self.error("takes a tensor scale if, and only if, scale_type is f8e4m3fn")
        if LIMITS[self.to][0] == 0:
            raise self.error(f"is symmetric, so it cannot give {self.to}")


QUANT: Final = Dialect(
    "mw_quant", [QuantizeOp, DequantizeOp, DequantizeGroupsOp, ScaleOp, QuantizeBlocksOp]
)
