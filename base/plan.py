"""The schema of a plan file, which the compiler writes and the runtime reads.

Each field is a key, written in this order and left out at its default. Readers skip unknown keys,
so a new field with a default needs no new `FORMAT`.
"""

from __future__ import annotations

from typing import Annotated, Any, Final, Literal, TypeAlias, TypeVar, get_args

from msgspec import Meta, Struct

T = TypeVar("T")

FORMAT: Final = 1

Context: TypeAlias = Literal["upload", "main", "accumulate", "download"]
CONTEXTS: Final[tuple[Context, ...]] = get_args(Context)
"""When the parts of a memory schedule run, in order."""

Count: TypeAlias = Annotated[int, Meta(ge=0, description="a whole number")]
Positive: TypeAlias = Annotated[int, Meta(gt=0, description="1 or more")]
Range: TypeAlias = Annotated[tuple[Count, Count], Meta(description="a range, [start, stop]")]
Unchecked: TypeAlias = T | Any | None
"""Written as a `T`. A plan opens whatever it holds there, since running does not depend on it."""


class Split(Struct, frozen=True):
    """How an input or output is divided along `axis`, over one axis of the mesh, in the IR."""

    axis: int
    over: str
    ranges: tuple[tuple[Range, ...], ...]
    """Half-open ranges for each position on the mesh axis."""


class MemoryFigures(Struct, frozen=True, omit_defaults=True):
    """The bytes that a memory schedule was made for, with the symbols at the sizes in `shapes`."""

    budget: int | None = None
    peak: int | None = None
    activations: int | None = None
    weights: int | None = None
    resident: int | None = None
    moved: int | None = None
    shapes: dict[str, int] | None = None


class RankSplit(Struct, frozen=True, kw_only=True):
    """A `Split` in a plan: each rank holds its `ranges` along `axis`, concatenated in order."""

    axis: int
    over: Unchecked[str] = None
    ranges: tuple[tuple[Range, ...], ...]

    @property
    def size(self) -> int:
        """The length of the whole axis."""
        return max((stop for spans in self.ranges for _, stop in spans), default=0)

    def local_size(self, rank: int) -> int:
        return sum(stop - start for start, stop in self.ranges[rank])


class ScheduleEntry(Struct, omit_defaults=True):
    """Start the loads, run the nodes through the one that computes `until`, then store."""

    context: Context
    phase: Unchecked[int] = None
    activations: Count | None = None
    """The most bytes that the compiler expects meanwhile, beside loaded tensors."""
    load: list[str] = []
    until: str | None = None
    store: list[str] = []


class StateEntry(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A variable that the model updates. All but `versions` is as `memory.variable` has it."""

    role: Unchecked[str] = None
    over: Unchecked[str] = None
    shared: Unchecked[str] = None
    sharded: Unchecked[str] = None
    shape: Unchecked[list[int | str]] = None
    versions: Annotated[list[str], Meta(min_length=1, description="a list of one or more names")]
    """The names of its later values, in order."""


class MemorySection(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A memory schedule, after its `MemoryFigures`."""

    budget: Count | None = None
    peak: Count | None = None
    activations: Unchecked[int] = None
    weights: Unchecked[int] = None
    resident: Unchecked[int] = None
    moved: Unchecked[int] = None
    shapes: Unchecked[dict[str, int]] = None
    tensorrt_weight_streaming_budget: Unchecked[int] = None
    accumulation: Positive | None = None
    state: dict[str, StateEntry] = {}
    """Each variable by the name of its input."""
    schedule: list[ScheduleEntry]


class PlanFile(Struct, frozen=True, omit_defaults=True):
    """The whole file."""

    format: int
    ranks: list[str]
    """Each rank's model, relative to the plan."""
    mesh: Unchecked[dict[str, int]] = None
    devices: tuple[int, ...] | None = None
    """Each rank's number in the communicator, where that is not the rank itself."""
    split: dict[str, RankSplit] | None = None
    memory: MemorySection | None = None
