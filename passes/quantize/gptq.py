"""GPTQ: rounds one channel at a time, and lets the later ones make up for its error.

With H the sums of products of the inputs and H = L Lᵀ, errors e in a column cost |Lᵀ e|². Row k of
Lᵀ e has only the channels from k on, so going backwards each channel can round to whatever brings
its row nearest to zero. That is GPTQ's result, and needs no inverse. The largest channels go first,
but scales are fixed beforehand, so blocks stay consecutive and divide as any others do.
"""

from __future__ import annotations

from typing import Final

import numpy as np

from ...base import quant_reference as reference
from ...base.dtypes import Array, DType
from ...base.weights import Box, Weight, box_shape
from ...base.weights.quantized import Quantized
from ...base.weights.scratch import Scratch
from .grid import as_matrix, by_columns, snapped, whole_box

_DAMPING: Final = 0.01
_DOUBT: Final = 1.0
_PANEL: Final = 128
_STRIP: Final = 16


class Compensation:
    """For the weights of one site. `products` and `counts` have an entry for each expert."""

    def __init__(self, products: Array, counts: Array, divisors: Array) -> None:
        """The activations will be divided by `divisors`."""
        self._products, self._counts, self._divisors = products, counts, divisors
        self._last: tuple[int | None, Array, Array] | None = None

    def codes(self, nearest: Quantized, axis: int, scratch: Scratch) -> Weight:
        """Better codes than those of `nearest`, for the same scales."""
        shape = nearest.static_shape
        is_by_expert = len(shape) == 3 and axis > 0 and shape[0] == len(self._counts) > 1

        def compute(box: Box) -> list[Array]:
            order, factor = self._factor(box[0][0] if is_by_expert else None)
            scale, zero = nearest.parameters(box)

            def ordered(values: Array) -> Array:
                return as_matrix(np.broadcast_to(values, box_shape(box)), axis)[order]

            zeros = None if zero is None else ordered(zero)
            values = ordered(nearest.source.read(box))
            _round(values, ordered(scale), zeros, factor, nearest.to)
            codes = reference.quantize(values, np.ones(1, np.float32), zeros, to=nearest.to)
            return [codes.view(np.uint8)[np.argsort(order)].view(codes.dtype)]

        return by_columns(whole_box(nearest), axis, scratch, compute)[0]

    def _factor(self, expert: int | None) -> tuple[Array, Array]:
        """The channels from smallest to largest, and L for that order, with a diagonal of ones."""
        if self._last is None or self._last[0] != expert:
            own = slice(None) if expert is None else slice(expert, expert + 1)
            products, count = self._products[own], int(self._counts[own].sum())
            products = products[0] if len(products) == 1 else products.sum(0)
            roots = np.sqrt(damped(products.diagonal(), count)).astype(np.float32)
            order = np.argsort(roots / self._divisors, kind="stable")
            matrix = products[np.ix_(order, order)]
            matrix /= roots[order]
            matrix /= roots[order, None]
            np.fill_diagonal(matrix, 1)
            _factorise(matrix)
            matrix *= (roots / self._divisors)[order, None]
            matrix /= matrix.diagonal().copy()
            self._last = expert, order, matrix
        return self._last[1:]


def damped(diagonal: Array, rows: int) -> Array:
    """The diagonal of H, raised most where few rows may show correlations by chance.

    Each entry is raised by a share of itself. A share of the mean, which is usual, drowns the
    ordinary channels of a model that has a few huge ones.
    """
    sizes = diagonal.astype(np.float64)
    floor = _DAMPING * (np.median(sizes) or sizes.mean() or 1)
    return sizes * (1 + _DAMPING + _DOUBT * len(sizes) / max(rows, 1)) + floor


def _factorise(matrix: Array) -> None:
    """Cholesky's L, in the lower triangle. numpy's own would make three copies in f64."""
    for start in range(0, len(matrix), _PANEL):
        stop = start + _PANEL
        panel = matrix[start:, start:stop]
        panel -= matrix[start:, :start] @ matrix[start:stop, :start].T
        corner = np.linalg.cholesky(panel[:_PANEL].astype(np.float64))
        panel[:] = panel @ np.linalg.inv(corner).T.astype(np.float32)


def _round(values: Array, steps: Array, zeros: Array | None, factor: Array, to: DType) -> None:
    """Replace `values` by their codes, less the zero points.

    Errors are passed on in panels and strips, so that nearly all the work is in matrix products.
    """
    aims, errors = values.copy(), np.empty_like(values)
    for high in range(len(values), 0, -_PANEL):
        low = max(high - _PANEL, 0)
        aims[low:high] += factor[high:, low:high].T @ errors[high:]
        for stop in range(high, low, -_STRIP):
            start = max(stop - _STRIP, low)
            aims[start:stop] += factor[stop:high, start:stop].T @ errors[stop:high]
            for k in reversed(range(start, stop)):
                aim = aims[k] + factor[k + 1 : stop, k] @ errors[k + 1 : stop]
                codes = snapped(aim, steps[k], None if zeros is None else zeros[k], to)
                errors[k] = values[k] - codes * steps[k]
                values[k] = codes
