"""Conditions on the inputs' shapes, such as `x.shape[1] <= 512`, outside which a model is wrong.

They have Python's syntax, but are interpreted here and never evaluated.
"""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Final

from .dims import FUNCTIONS

Shapes = Mapping[str, Sequence[int]]
_Formula = Callable[[Shapes], Any]

_OPERATORS: Final[Mapping[type, Callable[[Any, Any], Any]]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


@dataclass(frozen=True)
class Condition:
    text: str
    axes: tuple[tuple[str, int], ...]
    """The inputs and axes that it reads."""
    numbers: tuple[int, ...]
    """The integers in it, near which it is likely to start holding."""
    _formula: _Formula

    def value(self, shapes: Shapes) -> Any:
        return self._formula(shapes)

    def holds(self, shapes: Shapes) -> bool:
        try:
            return bool(self._formula(shapes))
        except ZeroDivisionError:
            return False


def read_condition(text: str) -> Condition | None:
    """None if the text is not a condition."""
    return _read(text, as_test=True)


def read_size(text: str) -> Condition | None:
    """One side of a condition, whose `value` is a size. None if the text is not that."""
    return _read(text, as_test=False)


@lru_cache(maxsize=1 << 10)
def _read(text: str, *, as_test: bool) -> Condition | None:
    axes: dict[tuple[str, int], None] = {}
    numbers: list[int] = []

    def formula(node: ast.expr) -> _Formula:
        match node:
            case ast.Constant(int() as number):
                numbers.append(number)
                return lambda _: number
            case ast.Subscript(ast.Attribute(ast.Name(name), "shape"), ast.Constant(int() as axis)):
                axes[name, axis] = None
                return lambda shapes: shapes[name][axis]
            case ast.UnaryOp(ast.USub(), inner):
                return applied(operator.neg, inner)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return applied(_OPERATORS[type(op)], left, right)
            case ast.Call(ast.Name(name), [left, right], []):
                return applied(FUNCTIONS[name], left, right)
            case ast.BoolOp(ast.Or(), alternatives):
                parts = [*map(formula, alternatives)]
                return lambda shapes: any(part(shapes) for part in parts)
            case _:
                raise ValueError

    def applied(function: Callable[..., Any], *operands: ast.expr) -> _Formula:
        parts = [*map(formula, operands)]
        return lambda shapes: function(*(part(shapes) for part in parts))

    try:
        tree = ast.parse(text, mode="eval").body
        whole = formula(tree)
    except (SyntaxError, ValueError, KeyError, RecursionError, MemoryError):
        return None
    is_test = isinstance(tree, ast.Compare | ast.BoolOp)
    return Condition(text, tuple(axes), tuple(numbers), whole) if is_test == as_test else None


def condition_fault(text: str, ranks: Mapping[str, int]) -> str | None:
    """Why the text is not a condition on inputs that have these numbers of axes, if it is not."""
    if (condition := read_condition(text)) is None:
        return f'"{text[:80]}" is not a condition such as "x.shape[1] <= 512"'
    for name, axis in condition.axes:
        if axis >= ranks.get(name, 0):
            return f'"{text}" reads axis {axis} of {name}, which the inputs lack'
    return None
