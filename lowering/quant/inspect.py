"""Facts about constant scales and zero points, found by streaming them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np

from ...base.dims import PerRank
from ...base.dtypes import Array, DType
from ...base.weights import CHUNK_BYTES, Leaf, Weight, boxes
from ...base.weights.quantized import Scales
from ...base.weights.views import Reshape, Take, Transpose
from ...ir.per_rank import for_rank


def _first_per_rank(item: Any) -> PerRank | None:
    if isinstance(item, Weight):
        return None if isinstance(item, Leaf) else _first_per_rank(item.arguments)
    if isinstance(item, tuple):
        return next(filter(None, map(_first_per_rank, cast("tuple[Any, ...]", item))), None)
    return item if isinstance(item, PerRank) else None


def _on_each_rank(weight: Weight) -> Iterator[Weight]:
    dim = _first_per_rank(weight)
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
