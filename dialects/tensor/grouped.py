"""Ops of our own that stand for several standard ones. Lowering takes them apart again."""

from __future__ import annotations

from typing import Final

from ...base.dtypes import DType
from ...ir.op import Op, define_op
from ...ir.signature import AttributeSpec
from ...ir.types import dtype_of


class GroupedOp(Op):
    """An op that treats consecutive groups along `axis` of `x` each with its own operand."""

    def check(self) -> None:
        sizes = self.attr("sizes")
        if not sizes or any(isinstance(size, int) and size < 0 for size in sizes):
            raise self.error("sizes needs at least one group, and no negative size")
        first, second = map(dtype_of, self.operands[:2])
        if self.name == GroupedMatMulIntegerOp.name:
            if not {first, second} <= {DType.I8, DType.U8, DType.UNKNOWN}:
                raise self.error("needs operands of type i8 or u8")
        elif first and second and first != second:
            raise self.error(f"the operands have the element types {first} and {second}")


_SIZES: Final = AttributeSpec("dims", required=True)
_AXIS: Final = AttributeSpec("int", 0)

GroupedMatMulOp: Final = define_op(
    "tensor.grouped_matmul",
    """Multiplies each group of rows by its own matrix.

        %y = tensor.grouped_matmul %x, %w {sizes = [3, 0, 5]} : f32[8, 32]

    `x` is `[..., K]` and `w` is `[groups, K, N]`. `sizes` cuts `x` along `axis`, which is any but
    the last; they may be symbolic. Quantized weights are a `quant.dequantize` of stacked data.
    """,
    "x w",
    "y",
    base=GroupedOp,
    sizes=_SIZES,
    axis=_AXIS,
)

GroupedMatMulIntegerOp: Final = define_op(
    "tensor.grouped_matmul_integer",
    """As `tensor.grouped_matmul`, with the arithmetic of ONNX's MatMulInteger.

        %y = tensor.grouped_matmul_integer %x, %w {sizes = [3, 0, 5]} : i32[8, 32]

    `x_zero` is a scalar. `w_zeros` is `[groups, N]` or `[groups, 1]`.
    """,
    "x w x_zero? w_zeros?",
    "y",
    base=GroupedOp,
    sizes=_SIZES,
    axis=_AXIS,
)

GroupedBiasOp: Final = define_op(
    "tensor.grouped_bias",
    """Adds its own vector to each group of rows.

        %y = tensor.grouped_bias %x, %bias {sizes = [3, 0, 5]} : f32[8, 32]

    `x` is `[..., N]` and `bias` is `[groups, N]`; `sizes` and `axis` are as for
    `tensor.grouped_matmul`. It is an op of its own so that an all-reduce can come between the two.
    """,
    "x bias",
    "y",
    base=GroupedOp,
    sizes=_SIZES,
    axis=_AXIS,
)
