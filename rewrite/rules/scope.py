"""What the names in a rule file stand for: ops, op classes, patterns and Python functions."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...base.wording import did_you_mean
from ...ir.lookup import dialect_ops, find_op
from ...ir.signature import Signature, parameter_at
from ...ir.traits import Elementwise, Unary
from .syntax import Call, Definition, Node, OpClassText, PatternText, RuleText, is_pack


@dataclass(frozen=True)
class RuleFunction:
    call: Callable[..., Any]
    builds: bool = False
    """Whether it takes a `Builder` first, and so may only be used after `=>`."""
    is_builtin: bool = False
    """Whether None means that the result is unknown, as against an omitted operand."""


def any_of(options: Sequence[frozenset[str] | None]) -> frozenset[str] | None:
    """The union of sets of op kinds, where None is every kind."""
    return None if None in options else frozenset[str]().union(*filter(None, options))


class Scope:
    """The definitions of one file."""

    def __init__(self, definitions: Iterable[Definition], functions: Mapping[str, RuleFunction]):
        self.functions = functions
        self.classes: dict[str, frozenset[str] | None] = {"AnyOp": None}
        """The op classes: the three that every file has, and its own."""
        for trait in (Unary, Elementwise):
            members = (cls.kind for cls in dialect_ops("onnx") if cls.has_trait(trait))
            self.classes[trait.__name__] = frozenset(members)
        self.patterns: dict[str, PatternText] = {}
        self.rules: dict[str, RuleText] = {}
        for item in definitions:
            if isinstance(item, RuleText):
                if self.rules.setdefault(item.name, item) is not item:
                    raise item.error(f"there is already a rule named {item.name}")
            elif item.name in self.patterns or item.name in self.classes or item.name in functions:
                raise item.error(f"{item.name} is already defined")
            elif find_op(item.name) is not None:
                raise item.error(f"{item.name} is the name of an op; choose another")
            elif isinstance(item, PatternText):
                self.patterns[item.name] = item
            elif isinstance(item, OpClassText):
                self.classes[item.name] = any_of([self.kinds(n.name, n) for n in item.members])

    def is_op(self, node: Node) -> bool:
        """Whether `node` is a call of an op or an op class."""
        if not isinstance(node, Call):
            return False
        return node.callee not in self.patterns and node.callee not in self.functions

    def kinds(self, name: str, node: Node) -> frozenset[str] | None:
        """The kinds of op that a name stands for; None is all."""
        if name in self.classes:
            return self.classes[name]
        if "::" in name:
            return frozenset({name})
        cls = find_op(name)
        if cls is None or name in ("onnx.graph", "onnx.custom", "graph", "custom"):
            ops = (cls.kind for cls in dialect_ops())
            hint = did_you_mean(name, [*ops, *self.classes, *self.patterns, *self.functions])
            raise node.error(f"{name} is not an op, an op class, a pattern or a function{hint}")
        return frozenset({cls.kind})

    def check_op(self, call: Call) -> Signature | None:
        """Check the operands and attributes of an op. An op class has no one signature."""
        self.kinds(call.callee, call)
        cls = None if call.callee in self.classes else find_op(call.callee)
        if cls is None:
            return None
        signature, name = cls.signature(), call.callee
        for key, value in call.keywords.items():
            if key not in signature.attributes and not signature.open:
                known = ", ".join(signature.attributes) or "none"
                raise value.error(f'{name} has no attribute "{key}" (it has: {known})')
        for key, spec in signature.attributes.items():
            if spec.required and key not in call.keywords and call.rest is None:
                raise call.error(f"{name} always has the attribute {key}; write {key}=... or **_")
        count = sum(not is_pack(argument) for argument in call.arguments)
        if count and parameter_at(signature.operands, count - 1) is None:
            raise call.error(f"{name} takes at most {len(signature.operands)} operands")
        missing = [p.name for p in signature.operands[count:] if not (p.optional or p.variadic)]
        if missing and count == len(call.arguments):
            raise call.error(f"{name} needs its operand {missing[0]}")
        return signature

    def check_function(self, call: Call) -> RuleFunction:
        function = self.functions[call.callee]
        if call.rest is None and not any(map(is_pack, call.arguments)):
            arguments = [None] * (len(call.arguments) + function.builds)
            try:
                inspect.signature(function.call).bind(*arguments, **call.keywords)
            except TypeError as error:
                raise call.error(f"{call.callee}: {error}") from None
        return function
