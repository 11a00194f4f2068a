"""Lazy views that quantize a weight while it is read.

A `group` gives, for each axis, how many consecutive elements share a scale; 0 is the whole axis.
Statistics, scales and zero points keep the weight's rank, with one element for each group.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Final

import numpy as np

from .. import quant_reference as reference
from ..dims import Dim, ceil_div
from ..dtypes import Array, DType
from ..errors import MeshwrightError
from ..quant_formats import LIMITS
from . import Box, Weight, box_index, box_shape, boxes
from .views import Converted, View

_TOO_LARGE: Final = 1e38
"""Nearer to the largest f32 or bf16, a range or a dequantized code could overflow."""
_PIECE: Final = 1 << 19
"""How many elements are widened to f32 at a time."""


def grouped_shape(shape: tuple[Dim, ...], group: tuple[int, ...]) -> tuple[Dim, ...]:
    if len(group) != len(shape) or not all(type(n) is int and n >= 0 for n in group):
        raise MeshwrightError(f"{list(group)} does not give a group size for each of {list(shape)}")
    return tuple(ceil_div(dim, n) if n else 1 for dim, n in zip(shape, group, strict=True))


def _groups_in(box: Box, group: tuple[int, ...]) -> Box:
    spans = zip(box, group, strict=True)
    return tuple((start // n, -(-stop // n)) if n else (0, 1) for (start, stop), n in spans)


def _moved(inner: Box, outer: Box, sign: int = 1) -> Box:
    """`inner` moved by the corner of `outer`."""
    spans = zip(inner, outer, strict=True)
    return tuple((a + sign * start, b + sign * start) for (a, b), (start, _) in spans)


@dataclass(frozen=True)
class Extreme(View):
    """The `max`, `min` or `amax` (largest magnitude) of each group, as f32."""

    kind = "extreme"
    of: str
    group: tuple[int, ...]

    def __post_init__(self) -> None:
        grouped_shape(self.source.shape, self.group)
        if self.of not in ("max", "min", "amax"):
            raise MeshwrightError('extreme: expected "max", "min" or "amax"')

    @property
    def dtype(self) -> DType:
        return DType.F32

    @property
    def shape(self) -> tuple[Dim, ...]:
        return grouped_shape(self.source.shape, self.group)

    def read(self, box: Box) -> Array:
        return self._everything[box_index(box)] if 0 in self.group else self._compute(box)

    @cached_property
    def _everything(self) -> Array:
        """A statistic over whole axes is small and costs a pass over the weight, so it is kept."""
        return self._compute(tuple((0, n) for n in self.static_shape))

    def _compute(self, box: Box) -> Array:
        sizes = zip(box, self.group, self.source.static_shape, strict=True)
        covered = tuple((a * n, min(b * n, size)) if n else (0, size) for (a, b), n, size in sizes)
        combine = np.minimum if self.of == "min" else np.maximum
        result = np.full(box_shape(box), np.inf if self.of == "min" else -np.inf, np.float32)
        for part in boxes(box_shape(covered), _PIECE):
            piece = _moved(part, covered)
            values = self.source.read(piece).astype(np.float32, copy=False)
            values = np.abs(values) if self.of == "amax" else values
            for axis, ((start, _), n) in enumerate(zip(piece, self.group, strict=True)):
                values = _reduce_from(values, axis, start, n, combine)
            target = result[box_index(_moved(_groups_in(piece, self.group), box, -1))]
            combine(target, values, out=target)
        if math.prod(box_shape(covered)):
            check_representable(result, self.source)
        return result


def check_representable(extremes: Array, weight: Weight) -> None:
    if not (np.abs(extremes) < _TOO_LARGE).all():
        raise MeshwrightError(
            f"a weight of shape {list(weight.shape)} holds NaN or infinity, or a number "
            "above 1e38, which no scale can represent; leave it out with quantize{exclude=...}"
        )


def _reduce_from(values: Array, axis: int, start: int, size: int, combine: np.ufunc) -> Array:
    """Reduce groups of `size` along an axis that begins at position `start` of the weight."""
    if size == 0:
        return combine.reduce(values, axis, keepdims=True)
    if size == 1:
        return values
    parts = [part for part in np.split(values, [-start % size], axis) if part.shape[axis]]
    return np.concatenate([reference.reduce_blocks(p, axis, size, combine) for p in parts], axis)


_FORMULAS: Final[Mapping[str, tuple[int, Callable[..., Array]]]] = {
    "symmetric": (1, reference.symmetric_scale),
    "tensor": (1, reference.tensor_scale),
    "range": (2, reference.range_scale),
    "zero": (2, reference.zero_point),
    "relative": (2, reference.relative_scale),
}


@dataclass(frozen=True)
class Scales(Weight):
    """Positive scales (or, for the formula `zero`, zero points) for quantizing to `to`.

    The formulas are those of `reference`. An operand after the first may be a single element.
    """

    kind = "scales"
    formula: str
    operands: tuple[Weight, ...]
    to: DType
    scale_type: DType

    def __post_init__(self) -> None:
        if self.formula not in _FORMULAS or _FORMULAS[self.formula][0] != len(self.operands):
            known = ", ".join(f'"{name}" of {count}' for name, (count, _) in _FORMULAS.items())
            raise MeshwrightError(f"scales: the formulas and their operand counts are {known}")
        _check_parameters("scales", self.operands, self.shape, self.to)

    @property
    def dtype(self) -> DType:
        return self.to if self.formula == "zero" else self.scale_type

    @property
    def shape(self) -> tuple[Dim, ...]:
        return self.operands[0].shape

    def read(self, box: Box) -> Array:
        arrays = [_read_parameter(operand, box) for operand in self.operands]
        return _FORMULAS[self.formula][1](*arrays, self.to, self.scale_type)


def _check_parameters(
    kind: str, parameters: tuple[Weight, ...], shape: tuple[Dim, ...], to: DType
) -> None:
    if to not in LIMITS:
        raise MeshwrightError(f"{kind}: {to} is not a quantized type")
    if any(p.shape not in (shape, (1,) * len(shape)) for p in parameters):
        raise MeshwrightError(f"{kind}: expected operands of shape {list(shape)}, or all ones")


def _read_parameter(weight: Weight, box: Box) -> Array:
    if set(weight.shape) <= {1}:
        return np.broadcast_to(weight.array(), box_shape(box))
    return weight.read(box)


@dataclass(frozen=True)
class Quantized(Converted):
    """The source quantized by the product of `scales`, with the zero point in `zeros` if any."""

    kind = "quantized"
    group: tuple[int, ...]
    scales: tuple[Weight, ...]
    zeros: tuple[Weight, ...]

    def __post_init__(self) -> None:
        shape = grouped_shape(self.source.shape, self.group)
        _check_parameters("quantized", (*self.scales, *self.zeros), shape, self.to)
        if not self.scales or len(self.zeros) > 1:
            raise MeshwrightError("quantized: needs a scale, and takes at most one zero point")

    def read(self, box: Box) -> Array:
        result = np.empty(box_shape(box), self.to.numpy)
        for part in boxes(result.shape, _PIECE):
            piece = _moved(part, box)
            values = reference.quantize(
                self.source.read(piece), *self.parameters(piece), to=self.to
            )
            result.view(f"V{result.itemsize}")[box_index(part)] = values.view(f"V{values.itemsize}")
        return result

    def parameters(self, box: Box) -> tuple[Array, Array | None]:
        """The scales and zero points in f32, to broadcast against the elements in `box`."""
        return self._spread(self.scales, box), self._spread(self.zeros, box) if self.zeros else None

    def _spread(self, factors: tuple[Weight, ...], box: Box) -> Array:
        """The product of `factors`, in a shape that broadcasts against the elements in `box`."""
        groups = _groups_in(box, self.group)
        values: Array = np.ones((), np.float32)
        for factor in factors:
            values = values * _read_parameter(factor, groups).astype(np.float32)
        for axis, ((start, stop), n) in enumerate(zip(box, self.group, strict=True)):
            if n > 1:
                values = values.take(np.arange(start, stop) // n - start // n, axis)
        return values
