"""Finds the stored integer matrix behind a float value, in the form that kernels take."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from xdsl.ir import SSAValue

from ...base.dims import Dim
from ...base.dtypes import DType
from ...base.quant_formats import COMPUTE_TYPES, SIGNED, UNSIGNED
from ...base.weights import Weight, views
from ...base.weights.packing import UnpackRows, recentre
from ...dialects.quant.ops import DequantizeOp
from ...dialects.tensor.factors.layout import permutation
from ...ir.op import Op
from ...ir.query import origin_of, path_to, producer, users, weight_of
from ...ir.types import dtype_of, shape_of


@dataclass(frozen=True)
class Matrix:
    """Unsigned codes `[N, K]`, whose blocks lie along K. The parameters broadcast to the blocks."""

    op: DequantizeOp
    codes: Weight
    scales: Weight
    zeros: Weight | None
    """None is the middle of the range."""

    @property
    def rows(self) -> Dim:
        return self.codes.shape[0]

    @property
    def length(self) -> Dim:
        return self.codes.shape[1]

    def halves(self) -> tuple[Matrix, Matrix]:
        """Two 4-bit matrices, such that this 8-bit one is 16 times the first plus the second."""
        high, low = (_nibbles(self.codes, index) for index in (1, 0))
        if self.zeros is None:
            zeros = None, views.Fill(DType.U4, (1, 1), 0)
        else:
            zeros = _nibbles(self.zeros, 1), _nibbles(self.zeros, 0)
        return replace(self, codes=high, zeros=zeros[0]), replace(self, codes=low, zeros=zeros[1])


def _nibbles(weight: Weight, index: int) -> Weight:
    rows, length = weight.shape
    pairs = views.Reshape(UnpackRows(weight, DType.U4, length * 2), (rows, length, 2))
    return views.Reshape(views.Take(pairs, 2, ((index, index + 1),)), weight.shape)


def matrix_of(value: SSAValue, axis: int) -> Matrix | None:
    """The matrix that `value` dequantizes, perhaps transposed, if `axis` of the value can be K."""
    op = producer(origin_of(value, "Transpose"))
    if not isinstance(op, DequantizeOp) or len(shape_of(value) or ()) != 2:
        return None
    for turn in reversed(path_to(value, "Transpose")):
        axis = permutation(turn)[axis]
    codes, scales, *zeros = weights = [weight_of(operand) for operand in op.operands]
    if codes is None or scales is None or None in weights or scales.dtype not in COMPUTE_TYPES:
        return None
    if codes.dtype not in (*SIGNED, *UNSIGNED):
        return None
    along = None if op.axis is None else op.axis % 2
    if op.block is not None and along != axis:
        return None

    def by_row(weight: Weight) -> Weight:
        if weight.dtype in UNSIGNED:
            weight = recentre(weight)
        if len(weight.shape) < 2:
            size = weight.shape[0] if weight.shape else 1
            weight = views.Reshape(weight, (size, 1) if along == 0 else (1, size))
        return views.transposed(weight, (1 - axis, axis))

    given = next((by_row(zero) for zero in zeros if zero is not None), None)
    if given is None and codes.dtype in SIGNED:
        given = views.Fill(codes.dtype, (1, 1), 0)
    matrix = Matrix(op, by_row(codes), by_row(scales), given)
    # MatMulNBits takes float zero points of its own type, for unsigned codes.
    is_float = given is not None and given.dtype.is_float
    if is_float and not (codes.dtype in SIGNED and dtype_of(op.operands[2]) is scales.dtype):
        return None
    parameters = filter(None, (matrix.scales, matrix.zeros))
    return matrix if op.block or all(each.shape[1] == 1 for each in parameters) else None


def readers(value: SSAValue) -> Iterator[tuple[Op, SSAValue]]:
    """The ops that read a value or a transpose of it, each with the one that it reads."""
    for user in users(value):
        yield from readers(user.results[0]) if user.kind == "Transpose" else [(user, value)]
