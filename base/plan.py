"""The parts of a plan file, shared by the compiler, which writes it, and the runtime."""

from __future__ import annotations

from typing import Annotated, Final, TypeAlias

from msgspec import Meta, Struct

CONTEXTS: Final = ("upload", "main", "accumulate", "download")
"""When the parts of a memory schedule run, in order."""

Count: TypeAlias = Annotated[int, Meta(ge=0)]
Positive: TypeAlias = Annotated[int, Meta(gt=0)]


class Split(Struct, frozen=True):
    """How an input or output is divided along `axis`, over one axis of the mesh."""

    axis: int
    over: str
    ranges: tuple[tuple[tuple[Count, Count], ...], ...]
    """Half-open ranges: in the IR for each position on the mesh axis, in a plan for each rank."""


class MemoryFigures(Struct, frozen=True, omit_defaults=True):
    """The bytes that a memory schedule was made for, with the symbols at the sizes in `shapes`."""

    budget: int | None = None
    peak: int | None = None
    activations: int | None = None
    weights: int | None = None
    resident: int | None = None
    moved: int | None = None
    shapes: dict[str, int] | None = None
