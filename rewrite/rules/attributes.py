"""Compiles the patterns that match attributes and axes, in their normal form."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Final

from ...ir.op import Op
from ...ir.types import shape_of
from . import syntax as s
from .attempt import Attempt, Matcher
from .data import data_pattern, either, match_all, sequence, variable
from .evaluate import Bindings
from .operators import equal
from .scope import Scope

_AXIS_ATTRIBUTES: Final = frozenset({"axis", "split_axis", "concat_axis"})


def axes_pattern(scope: Scope, node: s.ListOf) -> Matcher:
    return sequence(node, node.items, [_axis(scope, item) for item in node.items])


def _axis(scope: Scope, node: s.Node) -> Matcher:
    """Matches `(axis, rank)`. Names are bound counting from the front; -1 is the last axis."""
    if isinstance(node, s.Choice):
        return either([_axis(scope, option) for option in node.options])
    inner = data_pattern(scope, node)
    backwards = isinstance(node, s.Constant) and type(node.value) is int and node.value < 0

    def counted(axis: Any, rank: int | None) -> Any:
        if rank is None or not isinstance(axis, int):
            return axis
        return axis + rank * (axis < 0) - rank * backwards

    def match(subject: Any, bindings: Bindings, attempt: Attempt) -> Iterable[Bindings]:
        axes = tuple(counted(*pair) for pair in subject) if s.is_pack(node) else counted(*subject)
        return inner(axes, bindings, attempt)

    return match


def attributes_pattern(scope: Scope, call: s.Call) -> Matcher:
    keys = list(call.keywords)
    matchers = [
        _axis(scope, node) if key in _AXIS_ATTRIBUTES else data_pattern(scope, node)
        for key, node in call.keywords.items()
    ]
    if call.rest is not None:
        matchers.append(variable(call.rest))

    def match(op: Op, bindings: Bindings, attempt: Attempt) -> Iterable[Bindings]:
        named = [_attribute(op, key) for key in keys]
        others = _other_attributes(op, keys) if op.attributes else {}
        if call.rest is None and others and _is_default_axis(op):
            others.pop("axis", None)
        if call.rest is None and others:
            text = "{} has the attribute {}, which the rule does not mention"
            return attempt.miss(call, bindings, text, op.kind, next(iter(others)))
        return match_all(matchers, [*named, others], bindings, attempt)

    return match


def axis_rank(op: Op) -> int | None:
    """The rank that the op's axes count in."""
    counted = op.results if op.kind in ("Unsqueeze", "OneHot") else op.operands
    shape = shape_of(counted[0]) if counted else None
    return None if shape is None else len(shape)


def _attribute(op: Op, key: str) -> Any:
    value = op.attr(key)
    if key in _AXIS_ATTRIBUTES:
        return value, axis_rank(op)
    if key == "perm" and value is None and (rank := axis_rank(op)) is not None:
        return tuple(reversed(range(rank)))
    return value


def _is_default_axis(op: Op) -> bool:
    """Whether `axis` is its default, counted from either end."""
    spec, rank = op.signature().attributes.get("axis"), axis_rank(op)
    default, axis = spec and spec.default, op.attr("axis")
    if not (rank and isinstance(default, int) and isinstance(axis, int)):
        return False
    return axis + rank * (axis < 0) == default + rank * (default < 0)


def _other_attributes(op: Op, named: Sequence[str]) -> dict[str, Any]:
    """The attributes that are not `named` and not at their defaults."""
    specs = op.signature().attributes
    return {
        key: value
        for key, value in op.attrs.items()
        if key not in named and not (key in specs and equal(specs[key].default, value))
    }
