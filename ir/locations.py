"""Where an op comes from, as an MLIR location.

A location is an `Origin`. That of an op that was read from text is `callsite(ORIGIN at POSITION)`,
so that messages point into the text while the origin can still be printed.
"""

from __future__ import annotations

from typing import cast

from msgspec import Struct
from xdsl.dialects.builtin import (
    CallSiteLoc,
    FileLineColLoc,
    IntAttr,
    LocationAttr,
    NameLoc,
    NoneAttr,
    StringAttr,
    UnknownLoc,
)

from ..base.strings import quote


class Origin(Struct, frozen=True, omit_defaults=True):
    """A node of the source model, and the line that made it."""

    node: str = ""
    output: str = ""
    """What stands for an ONNX node that has no name."""
    file: str = ""
    line: int = 0
    column: int = 0

    def completed(self, other: Origin) -> Origin:
        """With the node or the line of `other`, if this has none."""
        name, at = self if self.node or self.output else other, self if self.file else other
        return Origin(name.node, name.output, at.file, at.line, at.column)

    def location(self) -> LocationAttr:
        inner = NameLoc(StringAttr(self.output), NoneAttr()) if self.output else None
        if self.file and inner is None:
            inner = FileLineColLoc(StringAttr(self.file), IntAttr(self.line), IntAttr(self.column))
        if self.node or self.output:
            return NameLoc(StringAttr(self.node), inner or NoneAttr())
        return inner or UnknownLoc()

    def __str__(self) -> str:
        """What MLIR writes inside `loc(...)`, or nothing if nothing is known."""
        inner = f"{quote(self.file)}:{self.line}:{self.column}" if self.file else ""
        inner = quote(self.output) if self.output else inner
        if self.node or self.output:
            return quote(self.node) + (f"({inner})" if inner else "")
        return inner


def origin_of(location: object) -> Origin:
    """An op that knows no line of the source has its line in the text that it was read from."""
    if isinstance(location, CallSiteLoc):
        return origin_of(location.callee).completed(origin_of(location.caller))
    if isinstance(location, FileLineColLoc):
        file, line, column = location.filename.data, location.line.data, location.column.data
        return Origin(file=file, line=line, column=column)
    if isinstance(location, NameLoc):
        return named(location.desc.data, origin_of(location.location))
    return Origin()


def named(name: str, inner: Origin) -> Origin:
    """The meaning of `"name"(inner)`."""
    return Origin(name, "" if name else inner.node).completed(inner)


def without_position(location: LocationAttr) -> LocationAttr:
    """The same origin, for an op whose messages are to name no line."""
    return CallSiteLoc(_origin_part(location), UnknownLoc())


def _origin_part(location: LocationAttr) -> LocationAttr:
    has_position = isinstance(location, CallSiteLoc)
    return cast("LocationAttr", location.callee) if has_position else location


def node_of(location: LocationAttr) -> str | None:
    origin = _origin_part(location)
    return (origin.desc.data or None) if isinstance(origin, NameLoc) else None


def with_node(location: LocationAttr, name: str) -> LocationAttr:
    if isinstance(location, CallSiteLoc):
        return CallSiteLoc(with_node(_origin_part(location), name), location.caller)
    return Origin(name).completed(origin_of(location)).location()


def position_of(location: LocationAttr) -> FileLineColLoc | None:
    """The line that messages name: that of the text if there is one, and else of the source."""
    at = location.caller if isinstance(location, CallSiteLoc) else location
    at = at.location if isinstance(at, NameLoc) else at
    return at if isinstance(at, FileLineColLoc) else None
