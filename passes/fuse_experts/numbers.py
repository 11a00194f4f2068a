"""What a few ops give for known numbers."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Final

import numpy as np
from xdsl.ir import SSAValue

from ...base.dims import Dim
from ...base.dtypes import Array
from ...dialects.tensor.fold.evaluate import UFUNCS
from ...dialects.tensor.routing import REGROUPINGS
from ...ir.op import Op
from ...ir.query import array_of, dims_of, origin_of, path_to, producer
from ...ir.types import dtype_of

_LIMIT: Final = 1 << 16
_KEEP_ZERO: Final = frozenset(
    {"Celu", "Elu", "Erf", "Gelu", "HardSwish", "LeakyRelu", "Mish", "Relu", "Selu", "Softsign"}
    | {"Swish", "Tanh"}
)


def small_array(value: SSAValue) -> Array | None:
    """The elements of a constant or a static Range that may have one for each expert."""
    if (cast := producer(value, "Cast")) is not None:
        return None if (array := small_array(cast.operands[0])) is None else computed(cast, [array])
    if (steps := producer(value, "Range")) is None:
        return array_of(value, _LIMIT)
    bounds = [bound for each in map(dims_of, steps.operands) for bound in each or ()]
    is_static = len(bounds) == 3 and all(isinstance(bound, int) for bound in bounds)
    return np.array(range(*map(int, map(str, bounds)))) if is_static else None


def counts_up(value: SSAValue, size: Dim) -> bool:
    """Whether the elements of `value` are 0, 1 and so on, `size` in all."""
    value = origin_of(value, *REGROUPINGS, "Cast")
    if (steps := producer(value, "Range")) is not None:
        return [dims_of(bound) for bound in steps.operands] == [(0,), (size,), (1,)]
    array = small_array(value)
    return array is not None and array.size == size and (array.ravel() == range(array.size)).all()


def uniform(value: SSAValue) -> Array | None:
    """The one number that all elements of `value` are."""
    kinds = (*REGROUPINGS, "Cast", "Expand", "Tile", "Transpose")
    source = origin_of(value, *kinds)
    if (fill := producer(source, "ConstantOfShape")) is not None:
        array = (
            np.zeros(1, np.float32) if fill.attr("value") is None else fill.attr("value").array()
        )
    else:
        array = array_of(source, _LIMIT)
    if array is None or not array.size or array.dtype == object or (array != array.flat[0]).any():
        return None
    number = array.reshape(-1)[:1].reshape(())
    for op in path_to(value, *kinds):
        number = computed(op, [number]) if op.kind == "Cast" and number is not None else number
    return number


def computed(op: Op, arrays: Sequence[Array]) -> Array | None:
    """The result of an elementwise op, where it is known here."""
    kind, dtype, first = op.kind, dtype_of(op.results[0]), arrays[0]
    with np.errstate(all="ignore"):
        if kind in ("Cast", "Identity") or (kind in _KEEP_ZERO and not first.any()):
            result = first
        elif kind in ("Sigmoid", "Exp") and (first == -np.inf).all():
            result = np.zeros_like(first)
        elif kind == "Where":
            result = np.where(*arrays)
        elif kind == "Clip":
            bounds = zip((np.maximum, np.minimum), op.inputs[1:], strict=False)
            limits = [limit for limit, bound in bounds if bound is not None]
            result = first
            for limit, bound in zip(limits, arrays[1:], strict=True):
                result = limit(result, bound)
        elif kind in ("Min", "Max"):
            result = functools.reduce(UFUNCS[kind], arrays)
        elif kind in UFUNCS and (dtype.is_float or kind not in ("Div", "Pow")):
            result = UFUNCS[kind](*arrays)
        else:
            return None
        return np.asarray(result).astype(dtype.numpy)
