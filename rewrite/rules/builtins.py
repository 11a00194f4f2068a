"""The functions that every rule file can call."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Final, TypeVar

from xdsl.ir import SSAValue

from ...base import dims
from ...base.dims import Dim
from ...base.dtypes import DType
from ...dialects.collective.ops import MeshOp
from ...ir.builder import Builder
from ...ir.graph import ReturnOp
from ...ir.query import array_of, dims_of, producer, users, weight_of
from ...ir.types import dtype_of, shape_of
from .evaluate import as_value
from .scope import RuleFunction

_BORROWED: Final[dict[str, Callable[..., Any]]] = {
    **dims.FUNCTIONS,
    "count": len,
    "op_of": producer,
    "product": dims.product,
    "shape": shape_of,
}
BUILTINS: Final = {name: RuleFunction(each, is_builtin=True) for name, each in _BORROWED.items()}
_F = TypeVar("_F", bound=Callable[..., Any])


def _builtin(function: _F) -> _F:
    BUILTINS[function.__name__] = RuleFunction(function, is_builtin=True)
    return function


@_builtin
def rank(x: SSAValue) -> int | None:
    """The number of axes."""
    shape = shape_of(x)
    return None if shape is None else len(shape)


@_builtin
def dim(x: SSAValue, axis: int) -> Dim | None:
    """The size of one axis."""
    shape = shape_of(x)
    return shape[axis] if shape and -len(shape) <= axis < len(shape) else None


@_builtin
def dtype(x: SSAValue) -> DType | None:
    """The element type."""
    return dtype_of(x) or None


@_builtin
def same_shape(a: SSAValue, b: SSAValue) -> bool:
    """Whether both shapes are known and equal."""
    shape = shape_of(a)
    return shape is not None and None not in shape and shape == shape_of(b)


def _element_type(x: SSAValue | DType) -> DType:
    return x if isinstance(x, DType) else dtype_of(x)


@_builtin
def is_float(x: SSAValue | DType) -> bool:
    """Whether a value or an element type is a float."""
    return _element_type(x).is_float


@_builtin
def is_integer(x: SSAValue | DType) -> bool:
    """Whether a value or an element type is an integer."""
    return _element_type(x).is_integer


@_builtin
def is_static(size: Dim | None) -> bool:
    """Whether a dim is a number."""
    return isinstance(size, int)


@_builtin
def constant(x: SSAValue | None) -> bool:
    """Whether `x` is a constant of any size."""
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
    if x is None or (shape := shape_of(x)) is None or any(size != 1 for size in shape):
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
    """Whether exactly one op reads `x`."""
    readers = (use.operation for use in x.uses)
    first = next(readers, None)
    return first is not None and all(reader is first for reader in readers)


@_builtin
def unused(x: SSAValue | None) -> bool:
    """Whether nothing reads `x`."""
    return x is None or x.first_use is None


@_builtin
def is_output(x: SSAValue) -> bool:
    """Whether `x` is returned."""
    return any(isinstance(user, ReturnOp) for user in users(x))


@_builtin
def group_size(x: SSAValue) -> int | None:
    """How many ranks take part in the collective that gives `x`."""
    op = producer(x)
    return op.ranks if isinstance(op, MeshOp) else None


@_builtin
def sqrt(number: float) -> float | None:
    """The square root of a number."""
    return math.sqrt(number) if number >= 0 else None


def _like(builder: Builder, value: Any, other: SSAValue | DType) -> SSAValue:
    """A constant with the element type of `other`, which is a value or a type."""
    return as_value(builder, value, _element_type(other))


def _cast_to(builder: Builder, x: SSAValue, other: SSAValue | DType) -> SSAValue:
    """`x` with the element type of `other`, cast only if that is needed."""
    return builder.cast(x, _element_type(other))


BUILTINS.update(like=RuleFunction(_like, builds=True), cast_to=RuleFunction(_cast_to, builds=True))
