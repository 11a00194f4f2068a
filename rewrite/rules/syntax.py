"""The syntax tree of a rule file."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ...base.errors import MeshwrightError, Place


@dataclass
class Node:
    place: Place

    @property
    def children(self) -> tuple[Node, ...]:
        return ()

    def walk(self) -> Iterator[Node]:
        yield self
        for child in self.children:
            yield from child.walk()

    @property
    def variables(self) -> set[str]:
        return {node.name for node in self.walk() if isinstance(node, Name)} - {"_"}

    def error(self, message: str) -> MeshwrightError:
        return MeshwrightError(message, self.place)


@dataclass
class Name(Node):
    """`x`, `x?`, `xs...` or `_`."""

    name: str
    optional: bool = False
    pack: bool = False


@dataclass
class Constant(Node):
    """A number, a string, an element type or `none`."""

    value: Any


@dataclass
class ListOf(Node):
    items: tuple[Node, ...]

    @property
    def children(self) -> tuple[Node, ...]:
        return self.items


@dataclass
class Call(Node):
    """An op, an op class, a pattern or a function, with `**rest` for the remaining attributes."""

    callee: str
    arguments: tuple[Node, ...]
    keywords: dict[str, Node]
    rest: Name | None

    @property
    def children(self) -> tuple[Node, ...]:
        return (*self.arguments, *self.keywords.values(), *filter(None, [self.rest]))


@dataclass
class Typed(Node):
    """`inner: dtype[shape]`."""

    inner: Node
    dtype: Node | None
    shape: ListOf | None

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.inner, *filter(None, [self.dtype, self.shape]))


@dataclass
class Bind(Node):
    """`name @ inner`."""

    name: Name
    inner: Node

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.name, self.inner)


@dataclass
class Choice(Node):
    options: tuple[Node, ...]

    @property
    def children(self) -> tuple[Node, ...]:
        return self.options


@dataclass
class Guarded(Node):
    """`inner where condition`."""

    inner: Node
    condition: Node

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.inner, self.condition)


@dataclass
class Operator(Node):
    symbol: str
    operands: tuple[Node, ...]

    @property
    def children(self) -> tuple[Node, ...]:
        return self.operands


@dataclass
class Statement(Node):
    """`targets = value;`, or with no targets `where value;`."""

    targets: tuple[Node, ...]
    value: Node

    @property
    def children(self) -> tuple[Node, ...]:
        return (*self.targets, self.value)


@dataclass
class Definition(Node):
    name: str


@dataclass
class RuleText(Definition):
    match: tuple[Statement, ...]
    replacement: tuple[Statement, ...]

    @property
    def children(self) -> tuple[Node, ...]:
        return (*self.match, *self.replacement)


@dataclass
class PatternText(Definition):
    parameters: tuple[str, ...]
    body: Node


@dataclass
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
