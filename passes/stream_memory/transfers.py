"""Writes stays into the graph as buffers, loads and stores, and orders the ops of each slot."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import Final, cast

from xdsl.ir import SSAValue

from ...dialects.memory import Slot, remote
from ...ir.builder import Builder
from ...ir.edit import erase
from ...ir.graph import GraphOp
from ...ir.lookup import create_op
from ...ir.names import name_of, set_name
from ...ir.op import Op
from ...ir.query import producer
from ...ir.types import ValueType, type_of
from ..analysis.footprint import exchanges
from .order import Work, arrange, optimizer_ops, predecessors, priority_table, respace, sort_ops
from .phases import Timeline
from .residency import ResidentInterval
from .tensors import Tensor, top_level
from .views import readers

_PRELOAD_SLOT: Final = Slot("main", -1)


class Writer:
    """With `overwrite`, the first load fills an init and each later one the copy before it."""

    def __init__(self, graph: GraphOp, timeline: Timeline, overwrite: bool) -> None:
        self.graph, self.timeline, self.overwrite = graph, timeline, overwrite
        self.index = {slot: index for index, slot in enumerate(timeline.slots)}
        self.work: dict[Op, Work] = {}
        self.position: dict[Op, float] = {op: index for index, op in enumerate(graph.ops)}
        """Where each op would run if all priorities were equal."""
        self.feeds = optimizer_ops(graph)
        self._builder = Builder(graph.terminator)
        self._names: set[str] = set()

    def add(self, tensor: Tensor, stays: Sequence[ResidentInterval]) -> None:
        if not any(stay.load is not None for stay in stays):
            return
        slots, source, kind = self.timeline.of, tensor.op, type_of(tensor.value)
        uses: list[list[tuple[Op, int, Op]]] = [[] for _ in stays]
        starts = [stay.first for stay in stays]
        for use in tensor.uses():
            reader = top_level(use)
            at = max(bisect_right(starts, self.index[slots[reader]]) - 1, 0)
            uses[at].append((cast("Op", use.operation), use.index, reader))
        buffer, copy = self._declare(tensor), None if tensor.is_persistent else tensor.value
        for stay, used in zip(stays, uses, strict=True):
            ops = sorted((reader for _, _, reader in used), key=self.position.__getitem__)
            written = [
                op.results[0] for op in ops if op.results and op.results[0] in tensor.versions
            ]
            if stay.load is not None:
                copy = self._load(tensor, stay, buffer, copy, kind, ops)
                for op, index, _ in used:
                    if op.operands[index] not in written:
                        op.operands[index] = copy
            copy = written[-1] if written else copy
            if stay.store and copy is not None:
                buffer = self._store(tensor, stay, buffer, copy)
        if tensor.is_persistent:
            erase(source)

    def _declare(self, tensor: Tensor) -> SSAValue:
        name, count = tensor.name, 0
        while name in self._names:
            name = f"{tensor.name}_{(count := count + len(self._names))}"
        self._names.add(name)
        attributes = tensor.op.attrs if tensor.is_persistent else {}
        attributes |= {"name": name, "role": None if tensor.role == "weight" else tensor.role}
        op = self._builder.create("memory.buffer", [], attributes, [remote(type_of(tensor.value))])
        set_name(op.results[0], f"{name}.buffer")
        if not tensor.is_persistent:  # Its shape may have sizes that the producer determines.
            self._place(op, self.timeline.of[tensor.op], Work.COMPUTE, self.position[tensor.op])
        return op.results[0]

    def _place(self, op: Op, slot: Slot, work: Work, position: float) -> None:
        self.timeline.of[op], self.work[op], self.position[op] = slot, work, position

    def _load(
        self,
        tensor: Tensor,
        stay: ResidentInterval,
        buffer: SSAValue,
        room: SSAValue | None,
        kind: ValueType,
        readers: Sequence[Op],
    ) -> SSAValue:
        assert stay.load is not None
        slot = _PRELOAD_SLOT if stay.load < 0 else self.timeline.slots[stay.load]
        on_demand = Work.STATE_LOAD if tensor.role == "optimizer" else Work.COMPUTE
        work = Work.LOAD if tensor.location.preload else on_demand
        position = self.position[readers[0]] - 0.5 if readers else 0
        if self.overwrite and room is None:
            init = self._builder.create("memory.init", [], results=[kind])
            room = init.results[0]
            self._place(init, slot, Work.INIT if work is not Work.COMPUTE else work, position)
        inputs = [buffer, room if self.overwrite else None]
        load = self._builder.create("memory.load", inputs, results=[kind])
        self._place(load, slot, work, position)
        set_name(load.results[0], name_of(tensor.value))
        if readers and readers[0] in self.feeds:
            self.feeds[load] = self.feeds[readers[0]]
        return load.results[0]

    def _store(
        self, tensor: Tensor, stay: ResidentInterval, buffer: SSAValue, copy: SSAValue
    ) -> SSAValue:
        slot, writer = self.timeline.slots[stay.last], producer(copy)
        store = self._builder.create("memory.store", [buffer, copy])
        is_ranked = tensor.location.preload or tensor.role == "optimizer"
        users = [op for op in (writer, *readers(copy)) if op is not None and op is not store]
        position = max(self.position[op] for op in users) + 0.25
        self._place(store, slot, Work.STORE if is_ranked else Work.COMPUTE, position)
        set_name(store.results[0], f"{tensor.name}.stored")
        if writer in self.feeds and writer is not None:
            self.feeds[store] = self.feeds[writer]
        return store.results[0]

    def preload_gathers(self, tensor: Tensor, gathers: Sequence[Op]) -> None:
        """Move each gather to the phase before its first reader's, if the shard is there."""
        slots = self.timeline.of
        for op in gathers:
            if not tensor.location.preload:
                self.work[op] = Work.STATE_GATHER if tensor.role == "optimizer" else Work.COMPUTE
                continue
            phase, source = slots[op].phase, producer(op.operands[0])
            assert source is not None
            if phase is not None and slots[source].order < slots[op].order:
                slots[op], self.work[op] = Slot("main", phase - 1), Work.GATHER

    def finish(self, schedule: str | None, priorities: Mapping[Op, float]) -> None:
        """Order the slots and mark them. Without a schedule, loads and stores frame each slot."""
        graph, slots = self.graph, self.timeline.of
        before, given = predecessors(graph), respace(priorities)
        table = priority_table(schedule) if schedule else None
        members: dict[Slot, list[Op]] = {}
        for op in graph.ops:
            if op in slots:
                members.setdefault(slots[op], []).append(op)

        def key(op: Op) -> tuple[float, float, float]:
            position = self.position[op]
            if table is None:
                rank = {"memory.init": -1, "memory.load": -1, "memory.store": 1}.get(op.name, 0)
                return rank, -given.get(op, 0), position
            if slots[op].phase is None:
                return 0, 0, position
            work = self._kind_of_work(op)
            if work is Work.COMPUTE:
                return -given.get(op, 0), 0, position
            return -table[work], self.feeds.get(op, position), position

        ordered = [op for op in graph.ops if op not in slots]
        for slot in sorted(members, key=lambda slot: slot.order):
            ordered += [self._marker(slot), *sort_ops(members[slot], before, key)]
        arrange(graph, ordered)

    def _kind_of_work(self, op: Op) -> Work:
        if op in self.work:
            return self.work[op]
        if self.timeline.crosses_stages(op):
            return Work.COPY
        if op not in self.feeds:
            return Work.COMPUTE
        return Work.COLLECTIVE if exchanges(op) else Work.OPTIMIZER

    def _marker(self, slot: Slot) -> Op:
        if slot.phase is None:
            attributes = {"name": slot.context, "part": slot.part or None}
            return create_op("memory.context", [], [], attributes)
        has_devices = self.timeline.stages > 1 or self.timeline.devices
        device = self.timeline.device(slot) if has_devices else None
        return create_op("memory.phase", [], [], {"index": slot.phase, "device": device})
