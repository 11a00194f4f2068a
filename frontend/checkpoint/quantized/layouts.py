"""The ways in which libraries store a quantized matrix of N outputs and K inputs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Final, TypeAlias

import numpy as np

from ....base.dtypes import DType
from ....base.quant_formats import COMPUTE_TYPES
from ....base.weights import Weight, views
from ....base.weights.packing import Bytes, Offset, Recentre, Reinterpret, UnpackFields, UnpackRows
from .dequantized import Dequantized
from .tensors import Tensors

Shape: TypeAlias = tuple[int, ...]

_WORDS: Final = (DType.I32,)
_WORD_BITS: Final = 32
_FP8: Final = (DType.F8E4M3FN, DType.F8E5M2)


class Layout(ABC):
    """Shapes are `[..., N, K]`, where the leading axes number experts."""

    @property
    @abstractmethod
    def marker(self) -> str:
        """The suffix of a tensor that only a weight in this layout has."""

    @abstractmethod
    def shape(self, tensors: Tensors) -> Shape:
        """The shape of the weight that the files hold."""

    @abstractmethod
    def read(self, tensors: Tensors, shape: Shape) -> Dequantized: ...

    def stored(self, tensors: Tensors) -> Weight:
        """The weight as a float checkpoint would have it."""
        return self.read(tensors, self.shape(tensors))


def turned(weight: Weight) -> Weight:
    """With its last two axes swapped."""
    *outer, rows, columns = range(len(weight.shape))
    return views.transposed(weight, (*outer, columns, rows))


def _count(size: int, block: int | None) -> int:
    return -(-size // block) if block else 1


def _words(length: int, bits: int) -> int:
    return _count(length * bits, _WORD_BITS)


def _fields(words: Weight, bits: int, length: int) -> Weight:
    """The unsigned fields in each row of words. ONNX has types of 2, 4 and 8 bits only."""
    to = next(each for each in (DType.U2, DType.U4, DType.U8) if each.bits >= bits)
    rows = Bytes(words)
    return UnpackRows(rows, to, length) if to.bits == bits else UnpackFields(rows, to, length, bits)


def _scale_types(usual: DType) -> tuple[DType, ...]:
    """Exponents may be labelled as bytes."""
    if usual is DType.F8E4M3FN:
        return (usual,)
    return usual, *COMPUTE_TYPES, DType.F8E8M0, *[DType.U8] * (usual is DType.F8E8M0)


def _scales(tensors: Tensors, suffix: str, usual: DType | None, shape: Shape) -> Weight:
    found = tensors.get(suffix, _scale_types(usual or tensors.own_dtype), shape)
    return replace(found, element=DType.F8E8M0) if found.dtype is DType.U8 else found


def _centred(weight: Dequantized, bits: int) -> Dequantized:
    """A weight whose zero points are all in the middle of the range needs none."""
    if weight.codes.dtype.bits == bits:
        return replace(weight, codes=Recentre(weight.codes), zeros=None)
    middle = views.Fill(weight.codes.dtype, weight.scales.static_shape, 1 << bits - 1)
    return replace(weight, zeros=middle)


def _with_zeros(tensors: Tensors, weight: Dequantized, bits: int, symmetric: bool) -> Dequantized:
    """The zero points of a weight that is said to be symmetric are dropped, if that is true."""
    if symmetric and weight.zeros is not None and tensors.files is not None:
        symmetric = bool((weight.zeros.array().view(np.uint8) == 1 << bits - 1).all())
    return _centred(weight, bits) if symmetric else weight


def _has_zeros(tensors: Tensors, symmetric: bool) -> bool:
    """Stored zero points apply, whatever the configuration says. Some releases stored zeros."""
    if not symmetric or not tensors.has("_zero_point", False):
        return not symmetric
    return bool(tensors.file("_zero_point").array().astype(np.float32).any())


def _with_groups(tensors: Tensors, weight: Dequantized, suffix: str, expected: bool) -> Dequantized:
    """Quantizing in the order of activations leaves the inputs of a block scattered."""
    *outer, _, inputs = weight.static_shape
    if not tensors.has(suffix, expected):
        return weight
    if tensors.files is not None:
        numbers, count = tensors.values(suffix, (*outer, inputs)), _count(inputs, weight.block)
        # compressed-tensors fills the tensor with -1 until it has an order.
        if (numbers == np.arange(inputs) // (weight.block or inputs)).all() or numbers.max() == -1:
            return weight
        if not 0 <= numbers.min() <= numbers.max() < count:
            raise tensors.error(suffix, f"must have group numbers from 0 to {count - 1}")
    groups = tensors.get(suffix, (DType.I32, DType.I64), (*outer, 1, inputs))
    return replace(weight, groups=groups) if weight.block else weight


@dataclass(frozen=True)
class Gptq(Layout):
    """Words of consecutive inputs, as `[K * bits / 32, N]`, and zero points packed along N."""

    bits: int
    block: int | None
    symmetric: bool
    is_reordered: bool
    zeros_are_lowered: bool
    """Whether the files have each zero point minus 1, as in the format's first version."""

    @property
    def marker(self) -> str:
        return ".qweight"

    def shape(self, tensors: Tensors) -> Shape:
        *outer, words, outputs = tensors.file(".qweight", 2).dims
        if tensors.has(".g_idx", True):
            return *outer, outputs, tensors.file(".g_idx", 1).dims[-1]
        return *outer, outputs, words * _WORD_BITS // self.bits

    def read(self, tensors: Tensors, shape: Shape) -> Dequantized:
        (*outer, outputs, inputs), bits = shape, self.bits
        blocks = _count(inputs, self.block)
        words = tensors.get(".qweight", _WORDS, (*outer, _words(inputs, bits), outputs))
        scales = tensors.get(".scales", (DType.F16, *COMPUTE_TYPES), (*outer, blocks, outputs))
        zeros = self._zeros(tensors.get(".qzeros", _WORDS, (*outer, blocks, _words(outputs, bits))))
        codes = _fields(turned(words), bits, inputs)
        zeros = views.Take(zeros, len(outer) + 1, ((0, outputs),))
        weight = Dequantized(
            codes, tensors.dtype, len(outer) + 1, self.block, turned(scales), turned(zeros)
        )
        weight = _with_zeros(tensors, weight, bits, self.symmetric)
        return _with_groups(tensors, weight, ".g_idx", self.is_reordered)

    def _zeros(self, words: Weight) -> Weight:
        bits, length = self.bits, words.static_shape[-1] * _WORD_BITS // self.bits
        if not self.zeros_are_lowered:
            return _fields(words, bits, length)
        if _WORD_BITS % bits:
            return Offset(_fields(words, bits, length), 1, bits)
        # GPTQModel subtracts from whole words, so a zero point of 0 borrows from the next one.
        ones = ((1 << _WORD_BITS) - 1) // ((1 << bits) - 1)
        return _fields(Offset(words, ones, _WORD_BITS), bits, length)


@dataclass(frozen=True)
class Awq(Layout):
    """Words of eight outputs, as `[K, N / 8]`: first the even ones, and then the odd ones."""

    block: int | None
    symmetric: bool

    @property
    def marker(self) -> str:
        return ".qweight"

    def shape(self, tensors: Tensors) -> Shape:
        *outer, inputs, words = tensors.file(".qweight", 2).dims
        return *outer, words * 8, inputs

    def read(self, tensors: Tensors, shape: Shape) -> Dequantized:
        *outer, outputs, inputs = shape
        blocks, words = _count(inputs, self.block), outputs // 8

        def unpacked(suffix: str, rows: int) -> Weight:
            # Transposing whole words first is much faster than transposing their fields.
            columns = turned(tensors.get(suffix, _WORDS, (*outer, rows, words)))
            fields = views.Reshape(_fields(columns, 4, rows * 8), (*outer, words, rows, 2, 4))
            *kept, row, parity, pair = range(len(fields.shape))
            ordered = views.Transpose(fields, (*kept, pair, parity, row))
            return views.Reshape(ordered, (*outer, outputs, rows))

        codes, zeros = unpacked(".qweight", inputs), unpacked(".qzeros", blocks)
        scales = tensors.get(".scales", (DType.F16, *COMPUTE_TYPES), (*outer, blocks, outputs))
        weight = Dequantized(
            codes, tensors.dtype, len(outer) + 1, self.block, turned(scales), zeros
        )
        return _with_zeros(tensors, weight, 4, self.symmetric)


@dataclass(frozen=True)
class Tile:
    """How many outputs and inputs share a scale. None is all of them."""

    rows: int | None = None
    block: int | None = None

    def counts(self, shape: Shape) -> Shape:
        return *shape[:-2], _count(shape[-2], self.rows), _count(shape[-1], self.block)

    def by_row(self, parameter: Weight, shape: Shape) -> Weight:
        """ONNX's blocks lie along one axis, so each row gets the scales of its tiles."""
        if self.rows is None or self.rows == 1:
            return parameter
        return views.Repeat(parameter, len(shape) - 2, self.rows, shape[-2])


@dataclass(frozen=True)
class PackedIntegers(Layout):
    """Words of consecutive inputs, as `[N, K * bits / 32]`, each plus half its range."""

    bits: int
    tile: Tile
    symmetric: bool
    is_reordered: bool

    @property
    def marker(self) -> str:
        return "_packed"

    def shape(self, tensors: Tensors) -> Shape:
        return tuple(tensors.values("_shape", [len(tensors.file("_packed", 2).dims)]).tolist())

    def read(self, tensors: Tensors, shape: Shape) -> Dequantized:
        (*outer, outputs, inputs), bits, tile = shape, self.bits, self.tile
        words = tensors.get("_packed", _WORDS, (*outer, outputs, _words(inputs, bits)))
        scales = tile.by_row(_scales(tensors, "_scale", None, tile.counts(shape)), shape)
        codes = _fields(words, bits, inputs)
        weight = Dequantized(codes, tensors.dtype, len(outer) + 1, tile.block, scales)
        in_bytes = (
            tensors.has("_zero_point", False) and tensors.file("_zero_point").dtype is DType.I8
        )
        if not _has_zeros(tensors, self.symmetric):
            weight = _centred(weight, bits)
        elif tile.rows == 1 and not in_bytes:
            dims = (*outer, _words(outputs, bits), _count(inputs, tile.block))
            zeros = _fields(turned(tensors.get("_zero_point", _WORDS, dims)), bits, outputs)
            weight = replace(weight, zeros=turned(zeros))
        else:  # Only zero points for each row are packed, and early releases packed none.
            signed = tensors.get("_zero_point", (DType.I8,), tile.counts(shape))
            raised = views.Cast(Offset(signed, 1 << bits - 1, 8), codes.dtype)
            weight = replace(weight, zeros=tile.by_row(raised, shape))
        return _with_groups(tensors, weight, "_g_idx", self.is_reordered)


@dataclass(frozen=True)
class ScaledBytes(Layout):
    """int8 or FP8 elements under the weight's own name, and scales beside them."""

    element: DType
    tile: Tile
    scale_suffix: str = "_scale"
    scale_type: DType | None = None
    """The usual type of the scales, if that is not the checkpoint's."""
    symmetric: bool = True
    is_reordered: bool = False

    @property
    def marker(self) -> str:
        return self.scale_suffix

    def shape(self, tensors: Tensors) -> Shape:
        return tensors.file("", 2).dims

    def read(self, tensors: Tensors, shape: Shape) -> Dequantized:
        tile = self.tile
        codes = tensors.get("", _FP8 if self.element.is_float else (self.element,), shape)
        scales = _scales(tensors, self.scale_suffix, self.scale_type, tile.counts(shape))
        weight = Dequantized(
            codes, tensors.dtype, len(shape) - 1, tile.block, tile.by_row(scales, shape)
        )
        if _has_zeros(tensors, self.symmetric):
            zeros = tensors.get("_zero_point", (codes.dtype,), tile.counts(shape))
            weight = replace(weight, zeros=tile.by_row(zeros, shape))
        return _with_groups(tensors, weight, "_g_idx", self.is_reordered)


def _fp4(rows: Weight) -> Weight:
    return Reinterpret(UnpackRows(rows, DType.U4, rows.shape[-1] * 2), DType.F4E2M1)


@dataclass(frozen=True)
class PackedFloats(Layout):
    """Two FP4 inputs in a byte, as `[N, K / 2]`: MXFP4, or with a scale for the tensor NVFP4."""

    suffix: str
    block: int
    upper_suffix: str | None = None
    upper_divides: bool = False

    @property
    def marker(self) -> str:
        return self.suffix or "_scale"

    def shape(self, tensors: Tensors) -> Shape:
        *outer, width = tensors.file(self.suffix, 2).dims
        return *outer, width * 2

    def read(self, tensors: Tensors, shape: Shape) -> Dequantized:
        codes = _fp4(tensors.get(self.suffix, (DType.U8,), (*shape[:-1], shape[-1] // 2)))
        scale_type = DType.F8E4M3FN if self.upper_suffix else DType.F8E8M0
        scales = _scales(tensors, "_scale", scale_type, Tile(1, self.block).counts(shape))
        weight = Dequantized(codes, tensors.dtype, len(shape) - 1, self.block, scales)
        if self.upper_suffix is None:
            return weight
        upper = tensors.get(self.upper_suffix, (DType.F32,), Tile().counts(shape))
        return replace(weight, upper=views.Reciprocal(upper) if self.upper_divides else upper)


@dataclass(frozen=True)
class ExpertBlocks(Layout):
    """MXFP4 as `[experts, N, K / 32, 16]`, for a parameter that is `[experts, K, N]`."""

    @property
    def marker(self) -> str:
        return "_blocks"

    def shape(self, tensors: Tensors) -> Shape:
        *outer, blocks, _ = tensors.file("_blocks", 3).dims
        return *outer, blocks * 32

    def read(self, tensors: Tensors, shape: Shape) -> Dequantized:
        *outer, inputs = shape
        blocks = tensors.get("_blocks", (DType.U8,), (*outer, inputs // 32, 16))
        scales = _scales(tensors, "_scales", DType.F8E8M0, (*outer, inputs // 32))
        codes = _fp4(replace(blocks, dims=(*outer, inputs // 2)))
        return Dequantized(codes, tensors.dtype, len(outer), 32, scales)

    def stored(self, tensors: Tensors) -> Weight:
        return turned(super().stored(tensors))
