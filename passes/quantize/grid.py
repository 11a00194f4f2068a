"""The values that a format can give to a weight, and arithmetic on matrices of its columns.

A *column* is the elements that are contracted for one result. Methods see a weight as f32 matrices
of `[channels, columns]`, a few columns at a time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Final

import numpy as np

from ...base.dtypes import Array, DType
from ...base.quant_formats import LIMITS, Format, Scheme
from ...base.weights import Box, Dense, Weight, box_shape, with_range
from ...base.weights.quantized import Extreme, Scales
from ...base.weights.scratch import Scratch
from ...base.weights.views import Concat

PIECE_ELEMENTS: Final = 1 << 23


@dataclass(frozen=True)
class Grid:
    """How ranges become scales. `upper` is the scale of the whole tensor, if the format has one."""

    format: Format
    scale_type: DType
    upper: Weight | None

    @staticmethod
    def of(form: Format, weight: Weight) -> Grid:
        upper = None
        if form.scheme is Scheme.TWO_LEVELS:
            amax = Extreme(weight, "amax", (0,) * len(weight.shape))
            upper = Scales("tensor", (amax,), form.element, DType.F32)
        return Grid(form, form.scale_type or weight.dtype, upper)

    @property
    def ends(self) -> tuple[str, ...]:
        """The kinds of `Extreme` that describe a range."""
        return ("max", "min") if self.format.scheme is Scheme.RANGE else ("amax",)

    def parameters(self, ends: tuple[Weight, ...]) -> tuple[Weight, tuple[Weight, ...]]:
        """The scales, and the zero points if there are any."""
        types = self.format.element, self.scale_type
        if self.upper is not None:
            return Scales("relative", (*ends, self.upper), *types), ()
        if self.format.scheme is Scheme.RANGE:
            return Scales("range", ends, *types), (Scales("zero", ends, *types),)
        return Scales("symmetric", ends, *types), ()

    def blocks(self, matrix: Array) -> Array:
        """The matrix as `[blocks, block, columns]`, padded with zeros."""
        size = min(self.format.block or len(matrix), len(matrix))
        padded = np.pad(matrix, [(0, -len(matrix) % size), (0, 0)])
        return padded.reshape(-1, size, matrix.shape[1])

    def ends_of(self, blocks: Array) -> list[Array]:
        high, low = blocks.max(1, keepdims=True), blocks.min(1, keepdims=True)
        return [high, low] if len(self.ends) == 2 else [np.maximum(high, -low)]

    def errors(self, blocks: Array, ends: Sequence[Array]) -> Array:
        """The square of what each element loses by rounding within these ranges."""
        shape, rank = ends[0].shape, 1 if self.upper is None else len(self.upper.shape)
        flat = tuple(Dense.of(end.reshape(-1, *[1] * (rank - 1))) for end in ends)
        scales, zeros = self.parameters(flat)
        step, *zero = (w.array().astype(np.float32).reshape(shape) for w in (scales, *zeros))
        step = step if self.upper is None else step * self.upper.array().item()
        lost = snapped(blocks, step, zero[0] if zero else None, self.format.element)
        lost *= step
        lost -= blocks
        return np.square(lost, out=lost)


def snapped(values: Array, step: Array, zero: Array | None, to: DType) -> Array:
    """The nearest codes, less their zero points, as f32."""
    codes: Array = values / step
    low, high = LIMITS[to]
    np.maximum(codes, low if zero is None else low - zero, out=codes)
    np.minimum(codes, high if zero is None else high - zero, out=codes)
    return np.rint(codes, out=codes) if to.is_integer else codes.astype(to.numpy).astype(np.float32)


def as_matrix(values: Array, axis: int) -> Array:
    moved = np.moveaxis(values, axis, 0)
    return np.ascontiguousarray(moved, np.float32).reshape(len(moved), -1)


def by_columns(
    box: Box, axis: int, scratch: Scratch, compute: Callable[[Box], Sequence[Array]]
) -> tuple[Weight, ...]:
    """Weights whose columns `compute` gives, for parts of `box` that lie within one matrix."""
    shape = box_shape(box)
    *outer, inner = (index for index in range(len(shape)) if index != axis)
    cut, step = inner, max(PIECE_ELEMENTS // shape[axis], 1)
    if stacked := [index for index in outer if shape[index] > 1]:
        cut, step = stacked[0], 1
    if shape[cut] <= step:
        others = shape[:axis] + shape[axis + 1 :]
        arrays = (matrix.reshape(len(matrix), *others) for matrix in compute(box))
        return tuple(scratch.store(np.moveaxis(array, 0, axis)) for array in arrays)
    step = math.ceil(shape[cut] / math.ceil(shape[cut] / step))
    start, stop = box[cut]
    spans = ((at, min(at + step, stop)) for at in range(start, stop, step))
    parts = [by_columns(with_range(box, cut, *span), axis, scratch, compute) for span in spans]
    return tuple(Concat(each, cut) for each in zip(*parts, strict=True))


def whole_box(weight: Weight) -> Box:
    return tuple((0, size) for size in weight.static_shape)
