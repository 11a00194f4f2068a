"""A rank that follows a memory schedule, with a thread that loads while it computes.

That thread maps weights of 1 MiB or more and pages them in, and reads the rest into buffers that it
uses again. Stores go to an unlinked temporary file.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import Any, Final, cast

import numpy as np

from ..base.amounts import format_bytes
from ..base.dtypes import Array, DType
from ..base.errors import MeshwrightError
from ..base.plan import CONTEXTS, MemorySection, ScheduleEntry
from .backend import HostBackend
from .buffers import HeapTrimmer, Pool
from .collectives import Execution
from .plan import Plan
from .rank import Rank
from .remote import Extent, Remote
from .schedule import EntrySteps, MovedTensors, check_by_simulation, plan_drops
from .session import Packed, SessionSettings
from .steps import RankStep, Segment, Values, share_sessions

_WORTH_A_THREAD: Final = 64 << 10


@dataclass
class Usage:
    """What a rank has held and moved, in bytes.

    `peak` counts buffers, feeds, constants and every value outside onnxruntime, whenever a segment
    has just run. It cannot see what onnxruntime makes and frees within a segment.
    """

    budget: int | None
    peak: int = 0
    moved: int = 0
    """Loaded and stored in the latest run, apart from the upload."""

    def __str__(self) -> str:
        text = f"held at most {format_bytes(self.peak)}, moved {format_bytes(self.moved)} per run"
        if self.budget is None or self.peak <= self.budget:
            return text
        return (
            f"warning: {text}; that is over the budget of {format_bytes(self.budget)}, so these "
            "inputs are larger than planned: compile with stream-memory's option shapes"
        )


class StreamedRank(Rank):
    """Each run is one micro-batch. Variables stay with the rank, and are not among its ports."""

    def __init__(
        self, plan: Plan, memory: MemorySection, index: int, settings: SessionSettings
    ) -> None:
        settings = replace(settings, optimize=bool(settings.optimize), prepack=False, in_order=True)
        super().__init__(plan, index, settings, HostBackend())
        self._memory = memory
        self._tracked = tracked = MovedTensors.of(memory)
        state = memory.state
        final = {variable.versions[-1] for variable in state.values()}
        for ports, hidden in ((self.graph.input, state), (self.graph.output, final)):
            for position in reversed(range(len(ports))):
                if ports[position].name in hidden:
                    del ports[position]
        self._results = [value.name for value in self.graph.output]
        stored = self.file.stored
        moved = {name: stored[name] for name in tracked.tensor_of if name in stored}
        self._remote = Remote(self.file.path.parent, moved)
        self._constant_bytes = sum(
            Extent(DType(tensor.data_type), tuple(tensor.dims), tensor).size
            for name, tensor in stored.items()
            if name not in moved
        )
        self._parts: dict[str, list[EntrySteps]] = {context: [] for context in CONTEXTS}
        self._pool, self._loader = Pool(), ThreadPoolExecutor(1, "meshwright-prefetch")
        self._heap = HeapTrimmer()
        self._lasting: Values | None = None
        """What stays from one run to the next; None before the upload."""
        self._values: Values = {}
        self._computed: dict[str, int] = {}
        """The bytes of each value on the device that is not in the pool."""
        self._computed_bytes = self._fed_bytes = 0
        staying = (name for name in state if name in tracked.lasting and name in moved)
        self._updated_bytes = sum(self._remote.extents[name].size for name in staying)
        """Variables that stay on the device, which leave the pool at their first update."""
        self.micro_batches = 0
        self.usage = Usage(memory.budget)

    def prepare(self) -> None:
        try:
            parts = self._cut_at_entries()
            plan_drops(parts, self._tracked, self._results)
            check_by_simulation(parts, self._tracked, self.file.stored, self._memory.state)
        except MeshwrightError as error:
            if error.place.file is not None:
                raise
            message = f"the memory schedule does not fit {self.file.path.name}: {error.message}"
            raise self.plan.error(message) from None
        for part in parts:
            self._parts[part.entry.context].append(part)

    def keep_in_place(self, states: Mapping[str, str]) -> None:
        """The schedule counts on the nodes as they are written."""

    def _cut_at_entries(self) -> list[EntrySteps]:
        entries, nodes = self._memory.schedule, self.graph.node
        after = {name: index + 1 for index, node in enumerate(nodes) for name in node.output}
        ends = [0]
        for entry in entries:
            if entry.until is not None and after.get(entry.until, 0) <= ends[-1]:
                raise MeshwrightError(f"no node after the previous entry computes {entry.until}")
            ends.append(ends[-1] if entry.until is None else after[entry.until])
        # What only renames or copies outputs comes after the last node that an entry names.
        ends = [len(nodes) if end == ends[-1] and end else end for end in ends]
        if nodes and not ends[-1]:
            entries, ends = [*entries, ScheduleEntry("main")], [*ends, len(nodes)]
        stored = [name for entry in entries for name in entry.store if name in after]
        versions = [name for each in self._memory.state.values() for name in each.versions]
        self.outputs = [*self._results, *stored, *versions]
        self.steps = share_sessions(self.cut({-1, *ends}), self.file, self._tracked.tensor_of)
        parts = [EntrySteps(entry, []) for entry in entries]
        for step in self.steps:
            parts[bisect_right(ends, step.position) - 1].steps.append(step)
        return parts

    def execute(self, feeds: Mapping[str, Any]) -> Execution:
        """Outputs of the accumulate context are None unless this micro-batch ends a step."""
        yield from self._upload()
        self.usage.moved = 0
        ends_step = (self.micro_batches + 1) % (self._memory.accumulation or 1) == 0
        results = yield from self._run(["main", "accumulate"][: 1 + ends_step], feeds)
        self.micro_batches += 1
        return results

    def download(self) -> Execution:
        """Run the download context, and return the outputs that it computes."""
        yield from self._upload()
        return (yield from self._run(["download"], {}))

    def variable(self, name: str) -> Array:
        """The newest value of a variable, or of this rank's shard of it."""
        if self._lasting is not None and name in self._lasting:
            value = self._lasting[name]
        else:
            value = self._remote.read(name, np.empty(self._remote.extents[name].size, np.uint8))
        return value.array() if isinstance(value, Packed) else np.array(value)

    def close(self) -> None:
        super().close()
        self._loader.shutdown(cancel_futures=True)
        self._parts.clear()
        self._lasting, self._values = None, {}
        self._pool.trim(0)
        self._remote.close()

    def _upload(self) -> Execution:
        if self._lasting is None:
            yield from self._run(["upload"], {})
        return {}

    def _run(self, contexts: list[str], feeds: Mapping[str, Any]) -> Execution:
        self._values = values = self._lasting or {}
        staying = set(values)
        values.update(feeds)
        self._fed_bytes = sum(map(_bytes_of, feeds.values()))
        try:
            for part in (part for context in contexts for part in self._parts[context]):
                yield from self._run_entry(part, staying)
            if self._lasting is None:
                self._lasting = {name: self._get(name) for name in values}
                staying = set(values)
            return {name: self.file.value(name, self._gather([name])) for name in self._results}
        except MeshwrightError as error:
            raise self.located(error) from None
        finally:
            pending: list[Future[Any]] = [v for v in values.values() if isinstance(v, Future)]
            wait(pending)
            self._drop(values.keys() - staying)

    def _run_entry(self, part: EntrySteps, staying: set[str]) -> Execution:
        self._load(part.loads, self._room(part))
        for step, drops in zip(part.steps, part.drops, strict=False):
            self._pool.trim(self._room(part))
            self._heap.trim_if_grown(self._pool.size)
            yield from self._run_step(step)
            self._drop(name for name in drops if name not in staying)
        for name in part.entry.store:
            self._remote.write(name, self._get(name))
            self.usage.moved += self._remote.extents[name].size
        self._drop(name for name in part.drops[-1] if name not in staying)
        return {}

    def _room(self, part: EntrySteps) -> int:
        """The bytes that the pool may have, idle buffers included."""
        limit, planned = self._memory.budget or self._memory.peak, part.entry.activations
        if limit is None or planned is None:
            return 0
        return limit - max(planned + self._updated_bytes, self._outside_pool)

    def _load(self, names: list[str], room: int) -> None:
        # What stays is copied, because the system may drop mapped pages.
        lasting = self._tracked.lasting
        mapped = [name for name in names if name not in lasting and self._remote.can_map(name)]
        claims = [self._pool.claim(self._remote.extents[name].size) for name in mapped]
        self.usage.moved += sum(self._remote.extents[name].size for name in names)
        names = [name for name in names if name not in mapped]
        sizes = [self._remote.extents[name].size for name in names]
        for name, buffer in zip(names, self._pool.lend(sizes, room), strict=True):
            if buffer.size < _WORTH_A_THREAD:
                self._values[name] = self._remote.read(name, buffer)
            else:
                self._values[name] = self._loader.submit(self._read, name, [buffer])
        for name, attach in zip(mapped, claims, strict=True):
            self._values[name] = self._loader.submit(self._map, name, attach)
        self._measure(0)

    def _map(self, name: str, attach: Callable[[Array], None]) -> Array | Packed:
        attach(pages := self._remote.map(name))
        return self._remote.typed(name, pages)

    def _read(self, name: str, buffer: list[Array]) -> Array | Packed:
        # The executor keeps its arguments a moment longer, which would keep the buffer lent.
        return self._remote.read(name, buffer.pop())

    def _run_step(self, step: RankStep) -> Execution:
        local = self._gather(step.reads)
        if not isinstance(step, Segment):
            local = {n: v.array() if isinstance(v, Packed) else v for n, v in local.items()}
        yield from step.execute(self.file, local)
        self._measure(sum(_bytes_of(local[name]) for name in step.writes))
        for name in step.writes:
            tensor = self._tracked.tensor_of.get(name, name)
            self._drop([tensor])
            self._values[tensor], self._computed[tensor] = local[name], _bytes_of(local[name])
            self._computed_bytes += self._computed[tensor]
        return {}

    def _gather(self, names: Iterable[str]) -> Values:
        tensors = {name: self._tracked.tensor_of.get(name, name) for name in names}
        return {name: self._get(key) for name, key in tensors.items() if key in self._values}

    def _get(self, name: str) -> Any:
        if isinstance(value := self._values[name], Future):
            value = self._values[name] = cast("Future[Any]", value).result()
        return value

    def _drop(self, names: Iterable[str]) -> None:
        for name in names:
            self._values.pop(name, None)
            self._computed_bytes -= self._computed.pop(name, 0)

    def _measure(self, extra: int) -> None:
        self.usage.peak = max(self.usage.peak, self._pool.size + self._outside_pool + extra)

    @property
    def _outside_pool(self) -> int:
        return self._constant_bytes + self._fed_bytes + self._computed_bytes


def _bytes_of(value: Any) -> int:
    if isinstance(value, list):
        return sum(map(_bytes_of, cast("list[Any]", value)))
    return getattr(value, "nbytes", 0)
