"""Every value that a run computed, from which any stretch of that run can be repeated."""

from __future__ import annotations

import pickle
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from tempfile import SpooledTemporaryFile, gettempdir
from typing import Any, Final, NamedTuple, Self, TypeAlias

from ..base.dtypes import Array
from ..base.errors import MeshwrightError
from ..runtime.on_demand import OnDemandRank
from ..runtime.steps import Exchange, RankStep, Values

_KEPT_IN_MEMORY: Final = 32 << 20
_READ_ONLY_SIZES: Final = ("Shape", "Size")

Key: TypeAlias = tuple[int, str]
"""A rank, and the name of one of its values."""


class Event(NamedTuple):
    """One step of one rank."""

    rank: int
    number: int


@dataclass
class Stretch:
    """The steps that lead to some values from the nearest known ones, in an order to run them."""

    events: list[Event] = field(default_factory=list[Event])
    starts: list[Key] = field(default_factory=list[Key])
    """The known values."""


Disturbance: TypeAlias = Callable[[RankStep, Values, bool], Values]
"""Changes a step's operands, or if told `True` its results."""


def fingerprint(array: Array) -> int:
    return hash((array.shape, array.tobytes()))


class Trace:
    """The values go to a temporary file once they are many."""

    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(_KEPT_IN_MEMORY)  # noqa: SIM115
        self._offsets: dict[Key, int] = {}
        self._ranks: dict[int, OnDemandRank] = {}
        self._makers: dict[Key, Event] = {}
        self._exchanges: dict[tuple[int, tuple[int, ...]], list[Event]] = defaultdict(list)
        self._turns: dict[Event, int] = {}
        self.dtypes: dict[Key, Any] = {}
        """The element type of each tensor."""
        self.copies: dict[int, list[Key]] = defaultdict(list)
        """The tensors that have each `fingerprint`."""
        self.shapes: dict[Key, tuple[int, ...]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def keep(self, rank: OnDemandRank, names: Iterable[str], values: Values) -> None:
        """A `Watcher` that changes nothing."""
        self.meet(rank)
        for name in (name for name in names if name not in rank.derived):
            key, value = (rank.index, name), values[name]
            try:
                self._offsets[key] = self._file.seek(0, 2)
                pickle.dump(value, self._file, pickle.HIGHEST_PROTOCOL)
            except OSError as error:
                raise MeshwrightError(
                    f"cannot keep the values to compare in {gettempdir()}: {error.strerror}; "
                    "set TMPDIR to a folder with more room"
                ) from None
            if hasattr(value, "dtype"):
                self.dtypes[key], self.shapes[key] = value.dtype, value.shape
                self.copies[fingerprint(value)].append(key)

    def meet(self, rank: OnDemandRank) -> None:
        """Learn the steps of a rank that has begun to run."""
        if rank.index in self._ranks:
            return
        self._ranks[rank.index] = rank
        for index, step in enumerate(rank.steps):
            event = Event(rank.index, index)
            for name in step.writes:
                self._makers.setdefault((rank.index, name), event)
            if isinstance(step, Exchange):
                earlier = self._exchanges[rank.index, step.collective.group]
                self._turns[event] = len(earlier)
                earlier.append(event)

    def __contains__(self, key: object) -> bool:
        return key in self._offsets

    def __getitem__(self, key: Key) -> Any:
        if key not in self._offsets:
            return self._ranks[key[0]].file.value(key[1], {})
        self._file.seek(self._offsets[key])
        return pickle.load(self._file)

    def step(self, event: Event) -> RankStep:
        return self._ranks[event.rank].steps[event.number]

    def maker(self, key: Key) -> RankStep | None:
        """None for an input or a weight."""
        return self.step(self._makers[key]) if key in self._makers else None

    def operand_shapes(self, event: Event) -> list[tuple[int, ...]]:
        """Those of the step's operands, with the weights that it converts for itself."""
        stored = self._ranks[event.rank].file.stored
        return [
            tuple(stored[name].dims) if name in stored else self.shapes.get((event.rank, name), ())
            for name in self.step(event).reads
        ]

    def operands(self, event: Event) -> list[Key]:
        """What a step reads. A collective reads a value on each rank of its group."""
        step = self.step(event)
        if not isinstance(step, Exchange):
            return [(event.rank, name) for name in step.reads]
        group, turn = step.collective.group, self._turns[event]
        partners = (self._exchanges[rank, group][turn] for rank in group)
        return [(each.rank, self.step(each).reads[0]) for each in partners]

    def stretch(self, targets: Iterable[Key], known: Container[Key]) -> Stretch:
        """How `targets` were computed from the nearest `known` values."""
        stretch, starts = Stretch(), dict[Key, None]()
        seen: set[Event] = set()
        todo = [(self._makers[key], False) for key in targets if key in self._makers]
        while todo:
            event, is_ready = todo.pop()
            if is_ready:
                stretch.events.append(event)
            elif event not in seen:
                seen.add(event)
                todo.append((event, True))
                for key in self.operands(event):
                    if key in known:
                        starts[key] = None
                    elif (maker := self.maker(key)) and not (key in self and _is_sizes(maker)):
                        todo.append((self._makers[key], False))
        stretch.starts = list(starts)
        return stretch

    def repeat(
        self,
        stretch: Stretch,
        targets: Sequence[Key],
        changes: Mapping[Key, Any] | None = None,
        disturb: Disturbance | None = None,
    ) -> dict[Key, Any]:
        """What the targets become if some values are changed, or if every step is disturbed."""
        new, fixed = dict(changes or {}), set(stretch.starts)
        reads = {event: self.operands(event) for event in stretch.events}
        last_reader = {key: event for event, keys in reads.items() for key in keys}
        for event, keys in reads.items():
            step = self.step(event)
            written = [(event.rank, name) for name in step.writes]
            if disturb or any(key in new for key in keys) or not all(k in self for k in written):
                operands = {
                    k: new[k] if k in new else self[k] for k in keys if k in new or k in self
                }
                results = self._run(event, keys, operands, disturb)
                new |= {k: results[k[1]] for k in written if k[1] in results and k not in fixed}
            for key in keys:
                if last_reader[key] == event and key not in targets:
                    new.pop(key, None)
        return {key: new[key] if key in new else self[key] for key in targets}

    def _run(
        self, event: Event, keys: list[Key], operands: dict[Key, Any], disturb: Disturbance | None
    ) -> Values:
        step, rank = self.step(event), self._ranks[event.rank]
        if isinstance(step, Exchange):
            parts = [operands[key] if key in operands else self[key] for key in keys]
            position = step.collective.group.index(event.rank)
            results = {step.result: step.collective.results(parts)[position]}
        else:
            values = {name: value for (_, name), value in operands.items()}
            values = disturb(step, values, False) if disturb else values
            if next(execution := rank.run_alone(step, values), None) is not None:
                execution.close()  # A region with collectives cannot be run by one rank alone.
                values = {name: self[event.rank, name] for name in step.writes}
            results = {name: values[name] for name in step.writes}
        is_weight = rank.derived.issuperset(results)
        return disturb(step, results, True) if disturb and not is_weight else results


def _is_sizes(step: RankStep) -> bool:
    return step.nodes[-1].op_type in _READ_ONLY_SIZES
