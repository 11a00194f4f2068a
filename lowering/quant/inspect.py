"""Facts about constant scales and zero points, found by streaming them."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from ...base.dtypes import Array, DType
from ...base.weights import CHUNK_BYTES, Weight, boxes
from ...base.weights.quantized import Scales
from ...base.weights.views import Reshape, Take, Transpose
from ...ir.per_rank import first_per_rank, for_rank


def _on_each_rank(weight: Weight) -> Iterator[Weight]:
    dim = first_per_rank(weight)
    if dim is None:
        yield weight
        return
    for index in range(len(dim.values)):
        yield from _on_each_rank(for_rank(weight, {dim.axis: index}))


def _holds_everywhere(weight: Weight, test: Callable[[Array], Array]) -> bool:
    return all(
        test(part.read(box).astype(np.float32)).all()
        for part in _on_each_rank(weight)
        for box in boxes(part.static_shape, CHUNK_BYTES // 4)
    )


def is_zero(weight: Weight) -> bool:
    return _holds_everywhere(weight, lambda values: values == 0)


def is_positive(weight: Weight) -> bool:
    origin = weight
    while isinstance(origin, Reshape | Take | Transpose):
        origin = origin.source
    if weight.dtype is DType.F8E8M0 or (isinstance(origin, Scales) and origin.formula != "zero"):
        return True
    return _holds_everywhere(weight, lambda values: values > 0)
