"""The syntax tree of a rule file."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any, cast

from msgspec import Struct
from msgspec.structs import astuple

from ...base.errors import MeshwrightError, Place


class Node(Struct, dict=True):
    place: Place

    @cached_property
    def children(self) -> tuple[Node, ...]:
        """The nodes in this one's fields, in the order of the text."""
        parts: list[Any] = []
        for field in astuple(self):
            kind = type(cast("object", field))
            parts += field.values() if kind is dict else field if kind is tuple else [field]
        return tuple(part for part in parts if isinstance(part, Node))

    def walk(self) -> Iterator[Node]:
        yield self
        for child in self.children:
            yield from child.walk()

    @property
    def variables(self) -> set[str]:
        return {node.name for node in self.walk() if isinstance(node, Name)} - {"_"}

    def error(self, message: str) -> MeshwrightError:
        return MeshwrightError(message, self.place)


class Name(Node):
    """`x`, `x?`, `xs...` or `_`."""

    name: str
    optional: bool = False
    pack: bool = False


class Constant(Node):
    """A number, a string, an element type or `none`."""

    value: Any


class ListOf(Node):
    items: tuple[Node, ...]


class Call(Node):
    """An op, an op class, a pattern or a function, with `**rest` for the remaining attributes."""

    callee: str
    arguments: tuple[Node, ...]
    keywords: dict[str, Node]
    rest: Name | None


class Typed(Node):
    """`inner: dtype[shape]`."""

    inner: Node
    dtype: Node | None
    shape: ListOf | None


class Bind(Node):
    """`name @ inner`."""

    name: Name
    inner: Node


class Choice(Node):
    options: tuple[Node, ...]


class Guarded(Node):
    """`inner where condition`."""

    inner: Node
    condition: Node


class Operator(Node):
    symbol: str
    operands: tuple[Node, ...]


class Statement(Node):
    """`targets = value;`, or with no targets `where value;`."""

    targets: tuple[Node, ...]
    value: Node


class Definition(Node):
    name: str


class RuleText(Definition):
    match: tuple[Statement, ...]
    replacement: tuple[Statement, ...]


class PatternText(Definition):
    parameters: tuple[str, ...]
    body: Node


class OpClassText(Definition):
    members: tuple[Name, ...]


def untyped(node: Node) -> Node:
    return untyped(node.inner) if isinstance(node, Typed) else node


def is_pack(node: Node) -> bool:
    inner = untyped(node)
    return isinstance(inner, Name) and inner.pack


def unbound(node: Node, bound: set[str]) -> MeshwrightError:
    names = (part for part in node.walk() if isinstance(part, Name))
    name = next(name for name in names if name.name not in bound and name.name != "_")
    return name.error(f"{name.name} is not bound by anything that the rule matches")
