"""Compiles the patterns that match values and the ops that define them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Final, cast

import numpy as np
from xdsl.ir import OpResult, SSAValue

from ...ir.op import Op
from ...ir.signature import Signature, parameter_at
from ...ir.traits import Commutative
from ...ir.types import dtype_of, shape_of
from . import syntax as s
from .attempt import Attempt, Matcher, both, either, guard, match_all, sequence, settle, variable
from .builtins import elements, scalar
from .data import attributes_pattern, axes_pattern, axis_rank, data_pattern
from .evaluate import Bindings, Expressions
from .scope import Scope, any_of

_MAX_RECURSION: Final = 48


class Patterns:
    """Compiles the match side of one file."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.bodies: dict[str, Matcher] = {}
        for name, pattern in scope.patterns.items():
            known = _matched_names(pattern.body).union(pattern.parameters)
            if not pattern.body.variables <= known:
                raise s.unbound(pattern.body, known)
            if missing := [p for p in pattern.parameters if p not in pattern.body.variables]:
                raise pattern.error(f"the parameter {missing[0]} is not used")
            self.root_kinds(pattern.body, (name,))
            self.bodies[name] = self.value(pattern.body)

    def root_kinds(self, node: s.Node, inside: tuple[str, ...] = ()) -> frozenset[str] | None:
        """The kinds of op that can define a value which `node` matches; None is any."""
        if isinstance(node, s.Typed | s.Bind | s.Guarded):
            return self.root_kinds(node.inner, inside)
        if isinstance(node, s.Choice):
            return any_of([self.root_kinds(option, inside) for option in node.options])
        if not isinstance(node, s.Call) or node.callee in self.scope.functions:
            return None
        if node.callee in inside:
            raise node.error(f"{node.callee} uses itself without matching an op first")
        if pattern := self.scope.patterns.get(node.callee):
            return self.root_kinds(pattern.body, (*inside, node.callee))
        return self.scope.kinds(node.callee, node)

    def value(self, node: s.Node) -> Matcher:
        """Matches an SSA value, or None for an omitted operand."""
        match node:
            case s.Name():
                return variable(node) if node.optional or node.pack else _present(node)
            case s.Typed():
                return both(self.value(node.inner), self.type(node))
            case s.Bind():
                return both(self.value(node.inner), variable(node.name))
            case s.Choice():
                return either([self.value(option) for option in node.options])
            case s.Guarded():
                return both(self.value(node.inner), guard(self.scope, node.condition))
            case s.Call() if node.callee in self.scope.patterns:
                return self._named(node)
            case s.Call() if node.callee in self.scope.functions:
                return self._predicate(node)
            case s.Call():
                return _first_result(node, self.op(node))
            case _:
                return self._constant(node)

    def type(self, node: s.Typed) -> Matcher:
        dtype = node.dtype and data_pattern(self.scope, node.dtype, is_dim=True)
        shape = node.shape and data_pattern(self.scope, node.shape)
        matchers = [matcher for matcher in (dtype, shape) if matcher]
        if s.is_pack(node):
            raise node.error("a pack has no type; write it where the name stands for one item")

        def match(value: Any, bindings: Bindings, attempt: Attempt) -> Iterable[Bindings]:
            if value is None:
                return (bindings,)
            if not isinstance(value, SSAValue):
                return attempt.miss(node, bindings, "{} is not a value", value)
            value = cast("SSAValue", value)
            parts = [dtype_of(value) or None] * bool(dtype) + [shape_of(value)] * bool(shape)
            if None in parts:
                return attempt.miss(node, bindings, "the type of {} is not known", value)
            return match_all(matchers, parts, bindings, attempt)

        return match

    def _predicate(self, call: s.Call) -> Matcher:
        """`test(x, ...)` matches `x`, and then calls `test` on the value."""
        if not call.arguments:
            raise call.error(f"{call.callee} needs the value that it tests")
        subject = s.Name(call.place, f"{call.callee}.{call.place.line}.{call.place.column}")
        test = s.Call(call.place, call.callee, (subject, *call.arguments[1:]), call.keywords, None)
        inner, check = self.value(call.arguments[0]), guard(self.scope, test)

        def match(value: Any, bindings: Bindings, attempt: Attempt) -> Iterable[Bindings]:
            if value is None:
                attempt.miss(call, bindings, "the operand is omitted")
                return
            for way in check(value, {**bindings, subject.name: value}, attempt):
                yield from inner(value, way, attempt)

        return match

    def _constant(self, node: s.Node) -> Matcher:
        """A list matches the elements of a constant vector, a number those of a scalar."""
        data = data_pattern(self.scope, node)
        number: Any = node.value if isinstance(node, s.Constant) else None

        def match(value: Any, bindings: Bindings, attempt: Attempt) -> Iterable[Bindings]:
            if not isinstance(value, SSAValue):
                return data(value, bindings, attempt)
            value = cast("SSAValue", value)
            if isinstance(node, s.ListOf):
                shape = shape_of(value)
                held = elements(value) if shape is None or len(shape) <= 1 else None
            else:
                held = scalar(value)
            if held is None:
                return attempt.miss(node, bindings, "{} is not a constant of this form", value)
            if isinstance(number, float) and dtype_of(value).is_float:
                with np.errstate(over="ignore"):
                    stored = float(np.asarray(number).astype(dtype_of(value).numpy))
                if stored == held:
                    return (bindings,)
                return attempt.miss(node, bindings, "found {} where {} is needed", held, number)
            return data(held, bindings, attempt)

        return match

    def _named(self, call: s.Call) -> Matcher:
        """The body matches with variables of its own; then each parameter meets its argument."""
        pattern = self.scope.patterns[call.callee]
        parameters = pattern.parameters
        if len(call.arguments) != len(parameters) or call.keywords or call.rest:
            raise call.error(f"write {call.callee}({', '.join(parameters)})")
        # A name may stand for a value or for data, and for an operand that is omitted.
        arguments = [
            variable(node) if isinstance(node, s.Name) else self.value(node)
            for node in call.arguments
        ]
        plain = [
            (parameter, argument.name)
            for parameter, argument in zip(parameters, call.arguments, strict=True)
            if isinstance(argument, s.Name)
        ]
        # A parameter that only conditions read cannot be found by matching, so it is passed in.
        passed = {
            parameter: Expressions(self.scope).compile(argument)
            for parameter, argument in zip(parameters, call.arguments, strict=True)
            if parameter not in _matched_names(pattern.body) and not isinstance(argument, s.Name)
        }

        def match(value: Any, bindings: Bindings, attempt: Attempt) -> Iterable[Bindings]:
            if attempt.depth >= _MAX_RECURSION:
                return
            given = {inner: bindings[outer] for inner, outer in plain if outer in bindings}
            given.update({name: evaluate(bindings) for name, evaluate in passed.items()})
            attempt.depth, attempt.base = attempt.depth + 1, attempt.base + len(bindings) + 1
            body = self.bodies[call.callee](value, given, attempt)
            ways = [done for way in body for done in settle(way, attempt)]
            attempt.depth, attempt.base = attempt.depth - 1, attempt.base - len(bindings) - 1
            for way in ways:
                yield from match_all(arguments, [*map(way.get, parameters)], bindings, attempt)

        return match

    def op(self, call: s.Call) -> Matcher:
        """Matches an op itself, whatever its results."""
        signature, kinds = self.scope.check_op(call), self.scope.kinds(call.callee, call)
        is_class = call.callee in self.scope.classes
        axes = _axes_operand(signature, call)
        matchers = [
            axes_pattern(self.scope, cast("s.ListOf", node)) if index == axes else self.value(node)
            for index, node in enumerate(call.arguments)
        ]
        operands = sequence(call, call.arguments, matchers, padded=True)
        attributes = attributes_pattern(self.scope, call)

        def match(op: Op, bindings: Bindings, attempt: Attempt) -> Iterable[Bindings]:
            kind = op.kind
            if (kinds is not None and kind not in kinds) or (is_class and op.regions):
                attempt.miss(call, bindings, "found {} where {} is needed", kind, call.callee)
                return
            if is_class:
                if (bound := bindings.get(call.callee, kind)) != kind:
                    attempt.miss(call, bindings, "found {} where {} is needed", kind, bound)
                    return
                bindings = {**bindings, call.callee: kind}
            if attempt.explains:
                bindings = {**bindings, f"#{id(call)}": None}  # A matched op counts as progress.
            inputs: list[Any] = op.inputs
            if axes is not None and axes < len(inputs):
                written = elements(inputs[axes])
                inputs[axes] = written and [(axis, axis_rank(op)) for axis in written]
            swaps = len(inputs) == 2 and op.has_trait(Commutative) and inputs[0] is not inputs[1]
            for way in attributes(op, bindings, attempt):
                yield from operands(inputs, way, attempt)
                if swaps:
                    yield from operands(inputs[::-1], way, attempt)

        return match


def _matched_names(node: s.Node) -> set[str]:
    """The variables of a pattern, apart from those that only its conditions read."""
    if isinstance(node, s.Name):
        return {node.name}
    parts = (node.inner,) if isinstance(node, s.Guarded) else node.children
    return set[str]().union(*map(_matched_names, parts))


def _axes_operand(signature: Signature | None, call: s.Call) -> int | None:
    """The position of an `axes` operand that is written as a list."""
    for index, node in enumerate(call.arguments):
        parameter = signature and parameter_at(signature.operands, index)
        if parameter and parameter.name == "axes" and isinstance(node, s.ListOf):
            return index
    return None


def _present(node: s.Name) -> Matcher:
    bind = variable(node)

    def match(value: Any, bindings: Bindings, attempt: Attempt) -> Iterable[Bindings]:
        if value is None:
            return attempt.miss(node, bindings, "{0} is omitted; {0}? would allow that", node.name)
        return bind(value, bindings, attempt)

    return match


def _first_result(call: s.Call, op: Matcher) -> Matcher:
    def match(value: Any, bindings: Bindings, attempt: Attempt) -> Iterable[Bindings]:
        if isinstance(value, OpResult) and value.index == 0:
            return op(value.op, bindings, attempt)
        return attempt.miss(call, bindings, "{} is not the result of {}", value, call.callee)

    return match
