"""The functions that every rule file can call."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Final, TypeVar, cast

from xdsl.ir import SSAValue

from ...base import dims
from ...base.dims import Dim, Shape
from ...base.dtypes import DType
from ...dialects.collective.ops import MeshOp
from ...ir.builder import Builder
from ...ir.graph import ReturnOp
from ...ir.op import Op
from ...ir.query import array_of, dims_of, producer, users, weight_of
from ...ir.types import dtype_of, shape_of
from .evaluate import as_value
from .scope import Function

BUILTINS: Final[dict[str, Function]] = {
    name: Function(function, is_builtin=True) for name, function in dims.FUNCTIONS.items()
}
_F = TypeVar("_F", bound=Callable[..., Any])


def _builtin(function: _F) -> _F:
    BUILTINS[function.__name__] = Function(function, is_builtin=True)
    return function


@_builtin
def shape(x: SSAValue) -> Shape | None:
    return shape_of(x)


@_builtin
def rank(x: SSAValue) -> int | None:
    found = shape_of(x)
    return None if found is None else len(found)


@_builtin
def dim(x: SSAValue, axis: int) -> Dim | None:
    found = shape_of(x) or ()
    return found[axis] if -len(found) <= axis < len(found) else None


@_builtin
def dtype(x: SSAValue) -> DType | None:
    return dtype_of(x) or None


@_builtin
def same_shape(a: SSAValue, b: SSAValue) -> bool:
    found = shape_of(a)
    return found is not None and None not in found and found == shape_of(b)


@_builtin
def is_float(x: SSAValue | DType) -> bool:
    return (x if isinstance(x, DType) else dtype_of(x)).is_float


@_builtin
def is_integer(x: SSAValue | DType) -> bool:
    return (x if isinstance(x, DType) else dtype_of(x)).is_integer


@_builtin
def is_static(size: Dim | None) -> bool:
    return isinstance(size, int)


@_builtin
def constant(x: SSAValue | None) -> bool:
    return weight_of(x) is not None


@_builtin
def splat(x: SSAValue | None) -> Any:
    """The one value that every element of a small constant has."""
    array = array_of(x)
    if array is None or not array.size or array.dtype == object or (array != array.flat[0]).any():
        return None
    return array.reshape(-1)[:1].tolist()[0]


@_builtin
def scalar(x: SSAValue | None) -> Any:
    """The value of a constant or size that has one element."""
    if x is None or (found := shape_of(x)) is None or any(size != 1 for size in found):
        return None
    sizes = dims_of(x)
    return sizes[0] if sizes else splat(x)


@_builtin
def elements(x: SSAValue | None) -> tuple[Any, ...] | None:
    """The elements of a small constant, or of a vector of sizes."""
    if (sizes := dims_of(x)) is not None:
        return sizes
    array = array_of(x)
    return None if array is None else tuple(array.reshape(-1).tolist())


@_builtin
def single_use(x: SSAValue) -> bool:
    readers = (use.operation for use in x.uses)
    first = next(readers, None)
    return first is not None and all(reader is first for reader in readers)


@_builtin
def unused(x: SSAValue | None) -> bool:
    return x is None or x.first_use is None


@_builtin
def is_output(x: SSAValue) -> bool:
    return any(isinstance(user, ReturnOp) for user in users(x))


@_builtin
def op_of(x: SSAValue) -> Op | None:
    return producer(x)


@_builtin
def group_size(x: SSAValue) -> int | None:
    """How many ranks take part in the collective that gives `x`."""
    op = producer(x)
    return op.ranks if isinstance(op, MeshOp) else None


@_builtin
def count(items: Sequence[Any]) -> int:
    return len(items)


@_builtin
def product(items: Sequence[Dim | None]) -> Dim | None:
    return dims.product(items)


@_builtin
def sqrt(number: float) -> float | None:
    return math.sqrt(number) if number >= 0 else None


def _like(builder: Builder, value: Any, other: SSAValue | DType) -> SSAValue:
    return as_value(builder, value, other if isinstance(other, DType) else dtype_of(other))


def _cast_to(builder: Builder, x: SSAValue, other: SSAValue | DType) -> SSAValue:
    return builder.cast(x, other if isinstance(other, DType) else dtype_of(cast("Any", other)))


BUILTINS.update(like=Function(_like, builds=True), cast_to=Function(_cast_to, builds=True))
