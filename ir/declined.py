"""The one way to say that a rewrite cannot be done, and why."""

from __future__ import annotations

from functools import cached_property

from ..base.errors import MeshwrightError, Place
from .op import Op


class Declined(MeshwrightError):
    """Stops an attempt. Whoever catches it shows the reason; uncaught, it is an error like any.

    With an `op`, the reason goes on from the op's name: "needs that operand whole". `final` says
    that no other variant of the attempt would do.
    """

    def __init__(self, reason: str, op: Op | None = None, *, final: bool = False) -> None:
        # Searches decline thousands of times, so the message is put together only if it is read.
        self.reason, self.op, self.final = reason, op, final

    @cached_property
    def message(self) -> str:  # pyright: ignore[reportIncompatibleVariableOverride]
        if (op := self.op) is None:
            return self.reason
        name = "" if op.label == op.kind else f" {op.label}"
        return f"{op.kind.removeprefix('::')}{name} {self.reason}"

    @cached_property
    def place(self) -> Place:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.op.place if self.op else Place()

    def __str__(self) -> str:
        return self.message
