"""Gives the symbolic dims sample sizes, and computes what a rank's graph derives from them."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Mapping
from functools import partial, reduce
from typing import Any, Final

import numpy as np

from ...base.dtypes import Array, DType
from .values import UNKNOWN

MOST_ELEMENTS: Final = 1 << 16
"""Longer vectors are not computed."""

_FORMULAS: Final[Mapping[object, Callable[[int, int], int]]] = {
    ast.Add: lambda a, b: a + b,
    ast.Sub: lambda a, b: a - b,
    ast.Mult: lambda a, b: a * b,
    ast.FloorDiv: lambda a, b: a // b,
    "floordiv": lambda a, b: a // b,
    "ceildiv": lambda a, b: -(-a // b),
    "min": min,
    "max": max,
    "broadcast": lambda a, b: b if a == 1 else a,
}


class Mismatch(Exception):
    """Two sizes must be equal, and the samples have made them differ."""

    def __init__(self, *sizes: int) -> None:
        self.sizes = sizes


class Samples:
    """A size for each symbol of the inputs, taken from `supply` when it is first met."""

    def __init__(self, supply: Iterator[int], fixed: Mapping[str, int]) -> None:
        self._supply, self.sizes = supply, dict(fixed)

    def of(self, dim: int | str | None, *, is_input: bool = False) -> int:
        if not isinstance(dim, str):
            return UNKNOWN if dim is None else dim
        try:
            if dim not in self.sizes:
                return self._value(ast.parse(dim.strip(), mode="eval").body, is_input)
        except (SyntaxError, LookupError, ValueError, TypeError, ZeroDivisionError, RecursionError):
            if not is_input:
                return UNKNOWN
        return self._symbol(dim, is_input)

    def _symbol(self, name: str, is_input: bool) -> int:
        if is_input and name not in self.sizes:
            self.sizes[name] = next(self._supply)
        return self.sizes[name]

    def _value(self, node: ast.expr, is_input: bool) -> int:
        match node:
            case ast.Name(id=name):
                return self._symbol(name, is_input)
            case ast.Constant(value=int(number)):
                return number
            case ast.BinOp():
                function, operands = type(node.op), [node.left, node.right]
            case ast.UnaryOp(op=ast.USub()):
                return -self._value(node.operand, is_input)
            case ast.Call(func=ast.Name(id=function), args=operands):
                pass
            case _:
                raise ValueError
        return _FORMULAS[function](*(self._value(each, is_input) for each in operands))


def sliced(length: int, start: int, end: int, stride: int) -> range:
    """The positions that ONNX's Slice picks."""
    start, end = (bound + length * (bound < 0) for bound in (start, end))
    if stride > 0:
        return range(min(max(start, 0), length), min(max(end, 0), length), stride)
    return range(min(max(start, 0), length - 1), min(max(end, -1), length - 1), stride)


def _slice(x: Array, starts: Array, ends: Array, _: Any = None, strides: Any = (1,)) -> Array:
    return x[[*sliced(len(x), int(starts[0]), int(ends[0]), int(strides[0]))]]


def _divide(a: Array, b: Array) -> Array:
    if not np.all(b):
        raise ZeroDivisionError
    return a / b if a.dtype.kind == "f" else np.sign(a) * np.sign(b) * (abs(a) // abs(b))


def _limited(count: Any) -> Any:
    if np.any(count > MOST_ELEMENTS):
        raise ValueError
    return count


def _range(start: Array, stop: Array, stride: Array) -> Array:
    _limited(abs(stop - start))
    return np.arange(start.item(), stop.item(), stride.item(), dtype=start.dtype)


def _expand(x: Array, shape: Array) -> Array:
    [length] = _limited(shape)
    return x * np.ones(length, x.dtype)


def _squeeze(x: Array, *_: Array) -> Array:
    return x.reshape(())


def _unsqueeze(x: Array, axes: Array) -> Array:
    return np.expand_dims(x, tuple(axes))


def _product(x: Array, *_: Array) -> Array:
    return np.asarray(np.prod(x))


def _fold(function: np.ufunc, *operands: Array) -> Array:
    return reduce(function, operands)


def _concat(*vectors: Array) -> Array:
    return np.concatenate(vectors)


_FUNCTIONS: Final[dict[str, Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Ceil": np.ceil,
    "Div": _divide,
    "Equal": np.equal,
    "Expand": _expand,
    "Floor": np.floor,
    "Gather": np.take,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Identity": np.asarray,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": partial(_fold, np.maximum),
    "Min": partial(_fold, np.minimum),
    "Mod": np.mod,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Range": _range,
    "Reshape": np.reshape,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Sub": np.subtract,
    "Unsqueeze": _unsqueeze,
    "Where": np.where,
    "Concat": _concat,
    "Cast": np.asarray,
    "ReduceProd": _product,
}
COMPUTED: Final = frozenset({*_FUNCTIONS, "Shape", "Size"})


def compute(kind: str, attributes: Mapping[str, Any], operands: list[Array]) -> Array | None:
    """The result of an op on scalars and vectors, if that is a scalar or a vector too."""
    try:
        with np.errstate(all="ignore"):
            result = np.asarray(_FUNCTIONS[kind](*operands))
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return None
    if kind == "Cast":
        result = result.astype(DType(attributes["to"]).numpy)
    elif kind == "ReduceProd" and attributes.get("keepdims", 1):
        result = result.reshape([1] * operands[0].ndim)
    return result if result.ndim <= 1 else None
