"""What the elements of scales and zero points are known to be, on every rank."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
from xdsl.ir import SSAValue

from ...base.dtypes import Array, DType
from ...base.weights import CHUNK_BYTES, Weight, boxes
from ...base.weights.named import has_values
from ...base.weights.quantized import Scales
from ...base.weights.views import Repeat, Reshape, Take, Transpose
from ...ir.per_rank import first_per_rank, for_rank
from ...ir.query import origin_of, producer, weight_of


def bare_parameter(parameter: SSAValue) -> SSAValue:
    """A scale or zero point before the casts and changes of shape that exporters leave on it."""
    return origin_of(parameter, "Cast", "Expand", "Reshape", "Unsqueeze")


def on_each_rank(weight: Weight) -> Iterator[Weight]:
    """Nothing in a dry run, which has no values and so plans for the usual ones."""
    if not has_values(weight):
        return
    dim = first_per_rank(weight)
    if dim is None:
        yield weight
        return
    for index in range(len(dim.values)):
        yield from on_each_rank(for_rank(weight, {dim.axis: index}))


def _holds_everywhere(weight: Weight, test: Callable[[Array], Array]) -> bool:
    """Whether every element passes `test` on every rank. The weight is read piece by piece."""
    return all(
        test(part.read(box).astype(np.float32)).all()
        for part in on_each_rank(weight)
        for box in boxes(part.static_shape, CHUNK_BYTES // 4)
    )


def all_zero(value: SSAValue) -> bool:
    value = bare_parameter(value)
    fill = producer(value, "ConstantOfShape")
    if (weight := fill.attr("value") if fill else weight_of(value)) is None:
        return fill is not None  # Its default value is 0.
    return has_values(weight) and _holds_everywhere(weight, lambda values: values == 0)


def positive(value: SSAValue) -> bool:
    if (weight := weight_of(value)) is None:
        return False
    origin = weight
    while isinstance(origin, Repeat | Reshape | Take | Transpose):
        origin = origin.source
    if weight.dtype is DType.F8E8M0 or (isinstance(origin, Scales) and origin.formula != "zero"):
        return True
    return _holds_everywhere(weight, lambda values: values > 0)
