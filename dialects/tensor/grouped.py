"""Ops of our own that stand for several standard ones. Lowering takes them apart again."""

from __future__ import annotations

from dataclasses import replace
from typing import Final

from xdsl.ir import Dialect
from xdsl.irdl import operand_def, opt_prop_def, result_def, var_operand_def

from ...base.dtypes import DType
from ...ir.definition import DialectOp, op_definition, optional, required
from ...ir.signature import DIMS, INT, INTS, Parameter, Signature
from ...ir.types import dtype_of, shape_of


class GroupedOp(DialectOp):
    """An op that treats consecutive groups along `axis` of `x` each with its own operand."""

    y = result_def()
    sizes = required(DIMS)
    axis = optional(INT, 0)

    def check(self) -> None:
        if not self.sizes or any(isinstance(size, int) and size < 0 for size in self.sizes):
            raise self.error("sizes needs at least one group, and no negative size")
        self.check_dtypes(*map(dtype_of, self.operands[:2]))

    def check_dtypes(self, first: DType, second: DType) -> None:
        if first and second and first != second:
            raise self.error(f"the operands have the element types {first} and {second}")


@op_definition
class GroupedMatMulOp(GroupedOp):
    """Multiplies each group of rows by its own matrix.

        %y = tensor.grouped_matmul %x, %w {sizes = [3, 0, 5]} : f32[8, 32]

    `x` is `[..., K]` and `w` is `[groups, K, N]`. `sizes` cuts `x` along `axis`, which is any but
    the last; they may be symbolic. Quantized weights are a `quant.dequantize` of stacked data.
    """

    name = "mw_tensor.grouped_matmul"
    x = operand_def()
    w = operand_def()


@op_definition
class GroupedMatMulIntegerOp(GroupedOp):
    """As `tensor.grouped_matmul`, with the arithmetic of ONNX's MatMulInteger.

        %y = tensor.grouped_matmul_integer %x, %w {sizes = [3, 0, 5]} : i32[8, 32]

    `x_zero` is a scalar. `w_zeros` is `[groups, N]` or `[groups, 1]`.
    """

    name = "mw_tensor.grouped_matmul_integer"
    x = operand_def()
    w = operand_def()
    # IRDL's way to tell two optional operands apart is a property that stored text does not have.
    zeros = var_operand_def()
    absent = opt_prop_def(INTS)

    @classmethod
    def describe(cls) -> Signature:
        signature = super().describe()
        zeros = (Parameter("x_zero", optional=True), Parameter("w_zeros", optional=True))
        return replace(signature, operands=(*signature.operands[:2], *zeros))

    def check_dtypes(self, first: DType, second: DType) -> None:
        if not {first, second} <= {DType.I8, DType.U8, DType.UNKNOWN}:
            raise self.error("needs operands of type i8 or u8")


@op_definition
class GroupedBiasOp(GroupedOp):
    """Adds its own vector to each group of rows.

        %y = tensor.grouped_bias %x, %bias {sizes = [3, 0, 5]} : f32[8, 32]

    `x` is `[..., N]` and `bias` is `[groups, N]`; `sizes` and `axis` are as for
    `tensor.grouped_matmul`. It is an op of its own so that an all-reduce can come between the two.
    """

    name = "mw_tensor.grouped_bias"
    x = operand_def()
    bias = operand_def()


@op_definition
class RoutedMatMulOp(DialectOp):
    """Multiplies each row by the matrix of its own expert.

        %y = tensor.routed_matmul %x, %w, %experts : f32[R, 32]

    `x` is `[rows, K]`, `w` is `[experts, K, N]`, and `experts` has an integer for each row. A row
    whose number is negative or too large has no expert: it costs nothing, and its result is zeros.
    """

    name = "mw_tensor.routed_matmul"
    x = operand_def()
    w = operand_def()
    experts = operand_def()
    y = result_def()

    def check(self) -> None:
        x, w, experts = map(dtype_of, self.operands)
        if x is not w or not x.is_float or experts not in (DType.I32, DType.I64):
            raise self.error("needs rows and matrices of one float type, and experts of i32 or i64")
        if None in (shape_of(self.w) or (None,)):
            raise self.error(f"needs every dim of its matrices, which are {self.w.type}")


TENSOR: Final = Dialect(
    "mw_tensor", [GroupedMatMulOp, GroupedMatMulIntegerOp, GroupedBiasOp, RoutedMatMulOp]
)
