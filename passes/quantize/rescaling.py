"""SmoothQuant and AWQ: divide each channel of an activation, and multiply the weights' to match.

Both try several exponents at each site, and keep the one whose roundings lose least. Errors are
taken to be independent, so each costs its square times the size of what it multiplies.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Final

import numpy as np
from xdsl.ir import SSAValue

from ...base.dtypes import Array, DType
from ...base.quant_formats import Format
from ...base.weights import Dense, Weight, with_range
from ...base.weights.quantized import Extreme
from ...base.weights.scaled import Scaled
from ...base.weights.views import Take, reshaped
from ...ir.builder import Builder
from ...ir.names import name_of, set_name
from ...ir.types import dtype_of, stated_dims
from ..analysis.weight_uses import MatmulWeight
from ..calibrate.observers import Statistics
from ..calibrate.sites import Site
from .grid import Grid, as_matrix, whole_box

_SLABS, _SLAB_COLUMNS = 8, 16
"""How many runs of how many columns stand for a weight in the search."""
_FLOOR: Final = 0.1
"""No channel counts as smaller than this share of the median, since other data may use it more."""
_WIDEST: Final = 1024.0

Loss = Callable[[Array], Array]
"""Given divisors, the mean squared error of rounding each channel of the divided activation."""


def find_divisors(
    site: Site, found: Statistics, method: str, strength: float | None, form: Format, loss: Loss
) -> Array:
    """One for each channel. Their reciprocals are exact in the activations' type."""
    if method == "smooth":
        sizes = _relative(found.peaks.max(0))
        against = _relative(np.max([_peaks(weight) for weight in site.weights], 0))
    else:
        sizes, against = _relative(found.magnitudes), np.ones(1)
    dtype = dtype_of(site.inputs[0].value).numpy

    def divisors(exponent: float) -> Array:
        wanted = np.clip(sizes**exponent / against ** (1 - exponent), _FLOOR, _WIDEST)
        return 1 / (1 / wanted).astype(np.float32).astype(dtype).astype(np.float32)

    if strength is not None:
        return divisors(strength)
    squares = found.squares / max(found.counts.sum(), 1)
    samples = [_columns(weight) for weight in site.weights]
    norms = sum(share * np.square(columns).sum(1) for columns, share in samples)

    def error(candidate: Array) -> float:
        lost = sum(s * rounding_errors(c * candidate[:, None], form).sum(1) for c, s in samples)
        return float(np.sum(lost * squares / candidate**2 + loss(candidate) * norms * candidate**2))

    tried = map(divisors, np.linspace(0.05, 0.95, 19).tolist())
    return min((np.ones(site.channels, np.float32), *tried), key=error)


def rounding_errors(matrix: Array, form: Format, peak: float | None = None) -> Array:
    """The squared errors of `[channels, columns]`, within its own ranges or else within `peak`."""
    grid = Grid.of(form, Dense.of([np.abs(matrix).max(initial=0)], DType.F32))
    blocks = grid.blocks(matrix)
    ends = grid.ends_of(blocks) if peak is None else [np.full((1, 1, 1), peak, np.float32)]
    return grid.errors(blocks, ends).reshape(-1, matrix.shape[1])[: len(matrix)]


def _relative(sizes: Array) -> Array:
    return np.maximum(sizes / (np.median(sizes) or sizes.mean() or 1), _FLOOR)


def _peaks(weight: MatmulWeight) -> Array:
    group = tuple(int(axis == weight.axis) for axis in range(len(weight.whole.shape)))
    return Extreme(weight.whole, "amax", group).array().reshape(-1)


def _columns(weight: MatmulWeight) -> tuple[Array, float]:
    """Columns from all over a weight, and for how many each stands."""
    whole, axis, shape = weight.whole, weight.axis, weight.whole.static_shape
    *outer, inner = (index for index in range(len(shape)) if index != axis)

    def slabs() -> Iterator[Array]:
        for slab in range(_SLABS):
            box = whole_box(whole)
            for index in outer:
                box = with_range(box, index, at := slab * shape[index] // _SLABS, at + 1)
            start, stop = (n * shape[inner] // _SLABS for n in (slab, slab + 1))
            if stop > start:
                box = with_range(box, inner, start, min(start + _SLAB_COLUMNS, stop))
                yield as_matrix(whole.read(box), axis)

    columns = np.hstack([*slabs()])
    return columns, math.prod(shape) / columns.size


def rescale(site: Site, divisors: Array) -> list[SSAValue]:
    """Returns the divided activations: each is a Mul of the old one by a constant."""
    for weight in site.weights:
        scaled = Scaled(weight.whole, Dense.of(divisors), weight.axis)
        for op in weight.constants:
            op.set_attr("value", _part_of(scaled, op.weight))
        for op in {*weight.constants, *(op for use in weight.uses for op in use.path)}:
            for result in op.results:
                rename(result)
    divided: list[SSAValue] = []
    for given in site.inputs:
        x, b = given.uses[0].activation, Builder.after(given.uses[0].activation)
        factors = given.own(Dense.of((1 / divisors).astype(dtype_of(x).numpy)))
        shape = (*factors.shape, *[1] * (len(stated_dims(x)) - given.axis - 1))
        name = name_of(x) or "activation"
        divided.append(b.op("Mul", x, b.constant(reshaped(factors, shape), name=f"{name}_factors")))
        set_name(divided[-1], f"{name}_rescaled")
        for use in given.uses:
            use.matmul.set_input(use.activation_index, divided[-1])
    return divided


def rename(value: SSAValue) -> None:
    """A value that has been rescaled no longer means what its name did."""
    if name := name_of(value):
        set_name(value, f"{name}_rescaled")


def _part_of(whole: Weight, like: Weight) -> Weight:
    if not isinstance(like, Take):
        return whole
    return Take(_part_of(whole, like.source), like.axis, like.ranges)
