"""Builds onnxruntime's kernels for integer weights. `onnxruntime.rules` says where."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Final, cast

from xdsl.ir import SSAValue

from ...base.dims import ceil_div, estimate, exact_div
from ...base.dtypes import DType
from ...base.weights import Weight, views
from ...base.weights.packing import PackRows
from ...dialects.quant.ops import DequantizeOp, QuantizeOp
from ...ir.builder import Builder
from ...ir.graph import graph_of
from ...ir.names import name_of
from ...ir.op import Op
from ...ir.query import known_shape, origin_of, producer, weight_of
from ...ir.types import dtype_of, shape_of, tensor
from .arithmetic import F32, number
from .matrices import Matrix, matrix_of, readers

_BLOCKS: Final = (256, 128, 64, 32, 16)
_LONGEST_INTEGER_SUM: Final = (1 << 31) // (255 * 255)
_MIDDLE: Final = 128


def _maker(y: SSAValue) -> Op:
    return cast("Op", y.owner)


def _read_by(op: Op) -> Matrix | None:
    """The matrix of a product with a weight, or of a lookup of rows."""
    if op.kind == "Gather":
        is_lookup = op.attr("axis") in (0, -2) and shape_of(op.operands[1]) is not None
        return matrix_of(op.operands[0], 1) if is_lookup else None
    if op.kind == "Gemm" and (op.attr("transA"), op.attr("alpha"), op.attr("beta")) == (0, 1, 1):
        return matrix_of(op.operands[1], int(bool(op.attr("transB"))))
    return matrix_of(op.operands[1], 0) if op.kind == "MatMul" else None


def _block_of(matrix: Matrix) -> int | None:
    """A longer block, or a whole row, is several of the kernel's with one scale."""
    if (block := matrix.op.block) is not None:
        return next((size for size in _BLOCKS if block % size == 0), None)
    return next((size for size in _BLOCKS[1:] if exact_div(matrix.length, size) is not None), None)


def has_nbits_kernel(y: SSAValue) -> bool:
    """A weight that had other readers too would be stored twice.

    onnxruntime fuses a product of two dequantized 8-bit operands by itself.
    """
    op = _maker(y)
    if (matrix := _read_by(op)) is None or _block_of(matrix) is None:
        return False
    if matrix.op.accuracy_level is not None and op.kind != "Gather":
        return matrix.op.accuracy_level >= 0
    if (graph := graph_of(op)) is not None and graph.memory is not None:
        return False  # The budget has room for a dequantize, and not for a repacked copy.
    if matrix.codes.dtype.bits < 4 or (matrix.zeros and matrix.zeros.dtype.is_float):
        return False

    def fits(reader: Op, value: SSAValue) -> bool:
        is_rounded = isinstance(producer(origin_of(reader.operands[0], "Reshape")), DequantizeOp)
        if reader.kind != "Gather" and is_rounded and matrix.codes.dtype.bits == 8:
            return False
        return _read_by(reader) == matrix and value is reader.operands[reader.kind != "Gather"]

    return all(fits(*each) for each in readers(matrix.op.y))


class _Blocks:
    """A matrix's operands for MatMulNBits and GatherBlockQuantized."""

    def __init__(self, b: Builder, matrix: Matrix, dtype: DType) -> None:
        self.b, self.matrix, self.dtype = b, matrix, dtype
        self.size, self.bits = _block_of(matrix) or 0, matrix.codes.dtype.bits
        self.count = ceil_div(matrix.length, self.size)

    def codes(self) -> SSAValue:
        matrix, width = self.matrix, self.size * self.bits // 8
        packed = views.Reshape(PackRows(matrix.codes, width), (matrix.rows, self.count, width))
        return self.b.constant(packed, name=name_of(matrix.op.q))

    @cached_property
    def scales(self) -> SSAValue:
        """They are stored as they are, and onnxruntime casts and repeats them as it loads.

        Its int8 kernels give zeros unless the scales are constants, even with optimisations off.
        """
        b, matrix, name = self.b, self.matrix, name_of(self.matrix.op.scale)
        if matrix.op.accuracy_level is not None:
            full = self._for_each_block(matrix.scales)
            is_ready = full.dtype is self.dtype
            return b.constant(full if is_ready else views.Cast(full, self.dtype), name=name)
        scales = b.cast(b.constant(matrix.scales, name=name), self.dtype)
        if matrix.op.block in (None, self.size):
            return b.expand(scales, (matrix.rows, self.count))
        given, times = matrix.scales.shape[1], matrix.op.block // self.size
        repeated = b.expand(b.op("Unsqueeze", scales, [2]), (matrix.rows, given, times))
        return b.slice(b.reshape(repeated, (matrix.rows, given * times)), 1, 0, self.count)

    def zeros(self, *unit: int) -> SSAValue | None:
        """`unit` is a last axis of size 1, along which each is then packed alone."""
        matrix = self.matrix
        if (zeros := matrix.zeros) is None:
            return None
        zeros = views.reshaped(self._for_each_block(zeros), (matrix.rows, self.count, *unit))
        name = matrix.op.zero and name_of(matrix.op.zero)
        if zeros.dtype.is_float:
            return self.b.cast(self.b.constant(zeros, name=name), self.dtype)
        return self.b.constant(PackRows(zeros, 1), name=name)

    def _for_each_block(self, parameter: Weight) -> Weight:
        rows, block = self.matrix.rows, self.matrix.op.block
        if parameter.shape[0] != rows:
            parameter = views.Repeat(parameter, 0, estimate(rows), rows)
        if parameter.shape[1] == self.count:
            return parameter
        is_single = block is None or parameter.shape[1] == 1
        times = estimate(self.count) if is_single else (block or 0) // self.size
        return views.Repeat(parameter, 1, times, self.count)


def _in_blocks(b: Builder, op: Op, build: Callable[[_Blocks], SSAValue]) -> SSAValue:
    """For 8 bits the CPU kernel rounds activations, or else is ten times slower than floats.

    So such a weight goes through the 4-bit kernel twice, unless an accuracy level is asked for.
    """
    matrix, to = _read_by(op), dtype_of(op.results[0])
    assert matrix is not None
    is_asked = matrix.op.accuracy_level is not None
    if matrix.codes.dtype.bits == 8 and not is_asked:
        high, low = (_Blocks(b, half, F32) for half in matrix.halves())
        low.scales = high.scales
        return b.cast(b.op("Add", b.times(build(high), 16), build(low)), to)
    is_native = to is matrix.scales.dtype and to is not DType.BF16
    return b.cast(build(_Blocks(b, matrix, to if is_native else F32)), to)


def matmul_nbits(b: Builder, y: SSAValue) -> SSAValue:
    op = _maker(y)

    def build(blocks: _Blocks) -> SSAValue:
        matrix, x = blocks.matrix, b.cast(op.operands[0], blocks.dtype)
        attributes = {"K": matrix.length, "N": matrix.rows, "bits": blocks.bits}
        attributes |= {"block_size": blocks.size, "accuracy_level": matrix.op.accuracy_level or 0}
        inputs = [x, blocks.codes(), blocks.scales, blocks.zeros()]
        kind = tensor(blocks.dtype, shape_of(op.results[0]))
        return b.create("com.microsoft::MatMulNBits", inputs, attributes, [kind]).results[0]

    y = _in_blocks(b, op, build)
    return y if op.input(2) is None else b.op("Add", y, op.input(2))


def gather_blocks(b: Builder, y: SSAValue) -> SSAValue:
    """The table has MatMulNBits' shape, so a tied embedding is stored once."""
    op = _maker(y)
    indices = op.operands[1]

    def build(blocks: _Blocks) -> SSAValue:
        inputs = [blocks.codes(), indices, b.op("Unsqueeze", blocks.scales, [2]), blocks.zeros(1)]
        attributes = {"bits": blocks.bits, "block_size": blocks.size, "quantize_axis": 2}
        outer, width = known_shape(indices), blocks.count * blocks.size
        kind = tensor(blocks.dtype, (*outer, blocks.count, blocks.size))
        [rows] = b.create("com.microsoft::GatherBlockQuantized", inputs, attributes, [kind]).results
        return b.slice(b.reshape(rows, (*outer, width)), len(outer), 0, blocks.matrix.length)

    return _in_blocks(b, op, build)


def has_integer_kernel(y: SSAValue) -> bool:
    """Whether int8 activations with a dynamic scale for each row, or one, meet 8-bit columns."""

    def fits(reader: Op) -> bool:
        x = producer(reader.operands[0])
        if reader.kind != "MatMul" or not isinstance(x, DequantizeOp) or _read_by(reader) != matrix:
            return False
        source, scales = producer(x.q), shape_of(x.scale)
        is_by_row = x.axis is None and scales is not None and scales[-1:] in ((), (1,))
        is_plain = isinstance(source, QuantizeOp) and source.to is DType.I8 and x.zero is None
        return is_plain and is_by_row and weight_of(x.scale) is None and len(known_shape(x.y)) > 1

    matrix = _read_by(_maker(y))
    if matrix is None or matrix.op.block or matrix.codes.dtype is not DType.U8 or matrix.zeros:
        return False
    is_short = estimate(matrix.length) <= _LONGEST_INTEGER_SUM
    return is_short and all(fits(reader) for reader, _ in readers(matrix.op.y))


def matmul_integer(b: Builder, y: SSAValue) -> SSAValue:
    """Both sides are unsigned, since a signed one saturates on processors without VNNI."""
    op = _maker(y)
    matrix, rounded = _read_by(op), producer(op.operands[0])
    assert matrix is not None and rounded is not None
    q, scale = rounded.operands
    codes = b.op("quant.dequantize", q, number(b, 1))
    x = b.cast(b.op("Add", codes, number(b, _MIDDLE)), DType.U8)
    w = b.constant(views.transposed(matrix.codes, (1, 0)), name=name_of(matrix.op.q))
    middle = b.constant(_MIDDLE, DType.U8)
    sums = b.cast(b.op("MatMulInteger", x, w, middle, middle), F32)
    columns = views.reshaped(matrix.scales, matrix.scales.shape[:1])
    steps = b.cast(b.constant(columns, name=name_of(matrix.op.scale)), F32)
    y = b.op("Mul", b.op("Mul", sums, steps), b.cast(scale, F32))
    return b.cast(y, dtype_of(op.results[0]))
