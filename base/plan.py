"""The schema of a plan file, which the compiler writes and the runtime reads.

Each field is a key, written in this order and left out at its default. Readers skip unknown keys,
so a new field with a default needs no new `FORMAT`.
"""

from __future__ import annotations

from typing import Annotated, Any, Final, Literal, TypeAlias, TypeVar, get_args

from msgspec import Meta, Struct

T = TypeVar("T")

FORMAT: Final = 1
STAGED_FORMAT: Final = 2
"""That of a plan with stages, which a reader of format 1 would run wrongly."""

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


class Interleave(Struct, frozen=True, omit_defaults=True):
    """An input or output whose positions along `axis` the ranks hold in turns, in the IR."""

    axis: int
    over: str
    dim: str
    """The name of the whole axis's size."""
    length: str | None = None
    """For an input, that size from other inputs' shapes, as in `mask.shape[1] - ids.shape[1]`."""


class RankInterleave(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Rank r holds `whole[starts[r]::step]` along `axis`, which may be nothing.

    `step` is the size of the mesh axis `over`, and `dim` names the size of the whole axis. For an
    input, `length` computes that from other inputs' shapes, as one side of a condition does.
    """

    axis: int
    over: Unchecked[str] = None
    step: Positive
    starts: tuple[Count, ...]
    dim: str | None = None
    length: str | None = None

    def positions(self, rank: int, length: int) -> range:
        return range(self.starts[rank], length, self.step)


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
    """Each rank holds its half-open `ranges` along `axis`, concatenated in order.

    `over` is the mesh axis that divides it. The ranges cover the axis, and those of different ranks
    overlap where they share a KV head.
    """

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
    """Start the loads, run the nodes through the one that computes `until`, then store.

    A tensor is dropped after its last use before its next load, unless it was loaded in `upload`.
    """

    context: Context
    phase: Unchecked[int] = None
    activations: Count | None = None
    """The most bytes that the compiler expects meanwhile, beside loaded tensors."""
    load: list[str] = []
    until: str | None = None
    store: list[str] = []


class StateEntry(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A variable that the model updates. All but `versions` is as `memory.variable` has it.

    It is an input, whose default is its initial value, and an output `NAME.next`.
    """

    role: Unchecked[str] = None
    over: Unchecked[str] = None
    shared: Unchecked[str] = None
    sharded: Unchecked[str] = None
    shape: Unchecked[list[int | str]] = None
    versions: Annotated[list[str], Meta(min_length=1, description="a list of one or more names")]
    """The names of its later values, in order."""


class MemorySection(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A memory schedule, and the bytes that it was made for with the symbols at `shapes`."""

    budget: Count | None = None
    peak: Count | None = None
    activations: Unchecked[int] = None
    weights: Unchecked[int] = None
    resident: Unchecked[int] = None
    moved: Unchecked[int] = None
    """The bytes that one step loads and stores."""
    shapes: Unchecked[dict[str, int]] = None
    tensorrt_weight_streaming_budget: Unchecked[int] = None
    """The bytes of weights that stay resident: an engine's `weight_streaming_budget_v2`."""
    accumulation: Positive | None = None
    """The micro-batches of a training step."""
    state: dict[str, StateEntry] = {}
    """Each variable by the name of its input."""
    schedule: list[ScheduleEntry]
    stages: list[MemorySection] = []
    """Each pipeline stage's own section. The figures here are then the largest, for any rank."""


Role: TypeAlias = Literal[
    "tokens", "mask", "positions", "source_mask", "features", "data", "cached"
]
"""What an input holds.

- `tokens`: the new token ids, [batch, length].
- `mask`: 1 for each real token and 0 for padding, [batch, past + length].
- `positions`: each new token's place in its sequence, [batch, length].
- `source_mask`: the `mask` that the encoder was given.
- `features`: a row from the encoder for each `placeholder` among the new tokens, in order.
- `data`: something that the user prepares, such as pixels or a spectrogram.
- `cached`: whether the states hold earlier tokens. If they do, a run takes one token.
"""


class StatePair(Struct, frozen=True, omit_defaults=True):
    """An output that is an input of the next step. Its first axis is the batch."""

    input: str
    output: str
    grows: Count | None = None
    """The axis that gains a place for each token, and starts empty. Other states start at zero."""
    once: bool = False
    """Whether only the first run computes it, as the keys and values of an encoder's results."""


class Generation(Struct, frozen=True, omit_defaults=True):
    """How a decoder is run, token after token."""

    logits: str
    """The output that scores the next token: [batch, 1 or length, vocabulary]."""
    states: tuple[StatePair, ...] = ()
    step: Positive | None = None
    """The number of tokens that each run must take, if it is fixed."""
    max_length: Positive | None = None
    """The most tokens in a sequence for which the results are right."""
    padding: Literal["left"] | None = None
    """Where masked tokens may stand without changing the others' results, if anywhere."""
    encoder: str | None = None
    """The graph that runs once, first. Its outputs feed the inputs that have their names."""
    max_source_length: Positive | None = None
    """The most tokens that the encoder can read."""
    placeholder: Count | None = None
    """The token that stands in the prompt for a row of `features`."""


class Marks(Struct, frozen=True, omit_defaults=True):
    """What tells the files that were written with a plan from others of the same names."""

    ranks: list[str]
    graphs: dict[str, str] = {}
    files: dict[str, str] = {}
    """Of the tokenizer only: its companions are settings, which users edit."""
    target: str | None = None
    """`tensorrt` if the ranks were written for TensorRT."""


class Estimate(Struct, frozen=True):
    """What the model is expected to need on the machine that it was compiled for."""

    memory: tuple[int, ...]
    """The bytes on each rank."""
    first_token_ms: float
    token_ms: float
    gpus: tuple[str, ...]
    """The name of each rank's device."""
    load: str

    def rounded(self) -> Estimate:
        first, each = (float(f"{ms:.4g}") for ms in (self.first_token_ms, self.token_ms))
        return Estimate(self.memory, first, each, self.gpus, self.load)


class PlanFile(Struct, frozen=True, omit_defaults=True):
    """The whole file."""

    format: int
    """1, or 2 with `stages`."""
    ranks: list[str]
    """Each rank's model, relative to the plan. A name may repeat."""
    mesh: Unchecked[dict[str, int]] = None
    """Each axis's size. The first varies fastest, and so has the consecutive ranks."""
    stages: list[list[int]] | None = None
    """The ranks of each pipeline stage, in order. Each stage is a communicator of its own."""
    inputs: list[str] | None = None
    """With stages, the inputs of the whole model, in order."""
    outputs: list[str] | None = None
    """Likewise its outputs. Both default to the ports that do not pass between stages."""
    devices: tuple[int, ...] | None = None
    """Each rank's number in its communicator, where that is not its position there."""
    split: dict[str, RankSplit] | None = None
    """The ports of which a rank holds a part. All that are not here or `interleaved` are whole."""
    interleaved: dict[str, RankInterleave] | None = None
    """The ports whose positions the ranks hold in turns. One may be `split` on another axis."""
    memory: MemorySection | None = None
    """What `stream-memory` has scheduled."""
    roles: dict[str, Role] | None = None
    """What each input holds, apart from states and the encoder's results."""
    generation: Generation | None = None
    conditions: tuple[str, ...] = ()
    """What the inputs' shapes must satisfy, as in `x.shape[1] <= 512`.

    Each is a comparison, or several joined by `or`, of integers, `+`, `-`, `*`, `floordiv`,
    `ceildiv`, `min` and `max`. The runner refuses other feeds.
    """
    graphs: dict[str, str] | None = None
    """The plan of each further graph of the model, relative to this one."""
    files: dict[str, str] | None = None
    """The tokenizer and its companions: each file's usual name, and its name beside the plan."""
    estimate: Unchecked[Estimate] = None
    marks: Marks | None = None
