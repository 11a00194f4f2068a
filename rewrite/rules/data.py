"""Compiles the patterns that match data: attributes, axes, dims, shapes and element types."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Final

from ...base import dims
from ...base.dims import Expr
from ...ir.declined import Declined
from ...ir.op import Op
from ...ir.types import shape_of
from . import syntax as s
from .attempt import Attempt, Matcher, Pending, both, either, guard, match_all, sequence, variable
from .evaluate import Bindings, Expressions
from .operators import equal
from .scope import Scope

_AXIS_ATTRIBUTES: Final = frozenset({"axis", "split_axis", "concat_axis"})


def data_pattern(scope: Scope, node: s.Node, is_dim: bool = False) -> Matcher:
    match node:
        case s.Name():
            return variable(node, is_dim)
        case s.ListOf():
            items = [data_pattern(scope, item, is_dim=True) for item in node.items]
            return sequence(node, node.items, items)
        case s.Choice():
            return either([data_pattern(scope, option, is_dim) for option in node.options])
        case s.Bind():
            return both(variable(node.name, is_dim), data_pattern(scope, node.inner, is_dim))
        case s.Guarded():
            return both(data_pattern(scope, node.inner, is_dim), guard(scope, node.condition))
        case _:
            return _equation(scope, node)


def _equation(scope: Scope, node: s.Node) -> Matcher:
    """Matches a computed value, solving for one variable if it is the only one unbound."""
    evaluate, needs = Expressions(scope).compile(node), node.variables
    solvable = all(isinstance(part, s.Operator | s.Name | s.Constant) for part in node.walk())
    wants_none = isinstance(node, s.Constant) and node.value is None

    def solve(name: str, subject: Any, bindings: Bindings) -> Bindings | None:
        offset, at_one = (evaluate({**bindings, name: trial}) for trial in (0, 1))
        if not all(isinstance(item, int | Expr) for item in (subject, offset, at_one)):
            return None
        solution = dims.exact_div(subject - offset, at_one - offset)
        if solution is None or not dims.is_nonnegative(solution):
            return None
        return {**bindings, name: solution}

    def match(subject: Any, bindings: Bindings, attempt: Attempt) -> Iterable[Bindings]:
        def run(bindings: Bindings, attempt: Attempt, final: bool) -> Iterable[Bindings] | None:
            unbound = [name for name in needs if name not in bindings]
            solved: Bindings | None = bindings
            if unbound:
                solved = None
                if len(unbound) == 1 and solvable:
                    solved = solve(unbound[0], subject, bindings)
                if solved is None and not final:
                    return None
            if len(unbound) > 1:
                text = "{} are all unknown, and only one name can be solved for"
                return attempt.miss(node, bindings, text, sorted(unbound))
            if solved is None:
                return attempt.miss(node, bindings, "no {} gives {}", min(unbound), subject)
            try:
                expected = evaluate(solved)
            except Declined as reason:
                return attempt.miss(node, bindings, "{}", reason)
            if (expected is not None or wants_none) and equal(expected, subject):
                return (solved,)
            return attempt.miss(node, bindings, "found {} where {} is needed", subject, expected)

        return Pending(node, run).start(bindings, attempt)

    return match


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
    """Matches an op's attributes, in their normal form."""
    keys = list(call.keywords)
    matchers = [
        _axis(scope, node) if key in _AXIS_ATTRIBUTES else data_pattern(scope, node)
        for key, node in call.keywords.items()
    ]
    if call.rest is not None:
        matchers.append(variable(call.rest))

    def match(op: Op, bindings: Bindings, attempt: Attempt) -> Iterable[Bindings]:
        if not matchers and not op.attributes:
            return (bindings,)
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
