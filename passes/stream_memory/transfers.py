"""Inserts each remote tensor's buffer, loads and stores, and orders the ops of each slot."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import Final

from xdsl.ir import SSAValue, Use

from ...dialects.memory.ops import BufferOp, InitOp, LoadOp, StoreOp, remote
from ...dialects.memory.slots import Slot
from ...ir.builder import Builder
from ...ir.edit import erase, redirect
from ...ir.graph import GraphOp
from ...ir.names import name_of, set_name
from ...ir.op import Op
from ...ir.query import producer
from ...ir.types import ValueType, type_of
from ..analysis.footprint import exchanges
from .order import Work, optimizer_ops, predecessors, priority_table, respace, sort_ops
from .residency import ResidentInterval
from .tensors import Tensor, readers, top_level
from .timeline import Timeline

_PRELOAD_SLOT: Final = Slot("main", -1)


class Writer:
    """With `overwrite`, the first load fills an init and each later one the copy before it."""

    def __init__(self, graph: GraphOp, timeline: Timeline, overwrite: bool) -> None:
        self.graph, self.timeline, self.overwrite = graph, timeline, overwrite
        self.work: dict[Op, Work] = {}
        self.position: dict[Op, float] = {op: index for index, op in enumerate(graph.ops)}
        """Where each op would run if all priorities were equal."""
        self.feeds = optimizer_ops(graph)
        self._builder = Builder(graph.terminator)
        self._names: set[str] = set()

    def add(self, tensor: Tensor, intervals: Sequence[ResidentInterval]) -> None:
        if not any(interval.load is not None for interval in intervals):
            return
        slots, source, kind = self.timeline.of, tensor.op, type_of(tensor.value)
        uses: list[list[Use]] = [[] for _ in intervals]
        starts = [interval.first for interval in intervals]
        for use in tensor.uses():
            slot = self.timeline.index[slots[top_level(use)]]
            uses[max(bisect_right(starts, slot) - 1, 0)].append(use)
        buffer, copy = self._declare(tensor), None if tensor.is_persistent else tensor.value
        for interval, used in zip(intervals, uses, strict=True):
            ops = sorted(map(top_level, used), key=self.position.__getitem__)
            written = [v for op in ops for v in op.results if v in tensor.versions]
            if interval.load is not None:
                copy = self._load(tensor, interval, buffer, copy, kind, ops)
                redirect([u for u in used if u.operation.operands[u.index] not in written], copy)
            copy = written[-1] if written else copy
            if interval.store and copy is not None:
                buffer = self._store(tensor, interval, buffer, copy)
        if tensor.is_persistent:
            erase(source)

    def _declare(self, tensor: Tensor) -> SSAValue:
        name, count = tensor.name, 0
        while name in self._names:
            name = f"{tensor.name}_{(count := count + len(self._names))}"
        self._names.add(name)
        attributes = tensor.op.attrs if tensor.is_persistent else {}
        attributes |= {"name": name, "role": None if tensor.role == "weight" else tensor.role}
        op = self._builder.create(BufferOp.name, [], attributes, [remote(type_of(tensor.value))])
        set_name(op.results[0], f"{name}.buffer")
        if not tensor.is_persistent:  # Its shape may have sizes that the producer determines.
            self._place(op, self.timeline.of[tensor.op], Work.COMPUTE, self.position[tensor.op])
        return op.results[0]

    def _place(self, op: Op, slot: Slot, work: Work, position: float) -> None:
        self.timeline.of[op], self.work[op], self.position[op] = slot, work, position

    def _load(
        self,
        tensor: Tensor,
        interval: ResidentInterval,
        buffer: SSAValue,
        room: SSAValue | None,
        kind: ValueType,
        readers: Sequence[Op],
    ) -> SSAValue:
        assert interval.load is not None
        slot = _PRELOAD_SLOT if interval.load < 0 else self.timeline.slots[interval.load]
        on_demand = Work.STATE_LOAD if tensor.role == "optimizer" else Work.COMPUTE
        work = Work.LOAD if tensor.location.preload else on_demand
        position = self.position[readers[0]] - 0.5 if readers else 0
        if self.overwrite and room is None:
            init = self._builder.create(InitOp.name, [], results=[kind])
            room = init.results[0]
            self._place(init, slot, Work.INIT if work is not Work.COMPUTE else work, position)
        inputs = [buffer, room if self.overwrite else None]
        load = self._builder.create(LoadOp.name, inputs, results=[kind])
        self._place(load, slot, work, position)
        set_name(load.results[0], name_of(tensor.value))
        if readers and readers[0] in self.feeds:
            self.feeds[load] = self.feeds[readers[0]]
        return load.results[0]

    def _store(
        self, tensor: Tensor, interval: ResidentInterval, buffer: SSAValue, copy: SSAValue
    ) -> SSAValue:
        slot, writer = self.timeline.slots[interval.last], producer(copy)
        store = self._builder.create(StoreOp.name, [buffer, copy])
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

        def key(op: Op) -> tuple[float, float, float]:
            position = self.position[op]
            if table is None:
                rank = isinstance(op, StoreOp) - isinstance(op, InitOp | LoadOp)
                return rank, -given.get(op, 0), position
            if slots[op].phase is None:
                return 0, 0, position
            work = self._kind_of_work(op)
            if work is Work.COMPUTE:
                return -given.get(op, 0), 0, position
            return -table[work], self.feeds.get(op, position), position

        self.timeline.mark(graph, lambda ops: sort_ops(ops, before, key))

    def _kind_of_work(self, op: Op) -> Work:
        if op in self.work:
            return self.work[op]
        if self.timeline.crosses_stages(op):
            return Work.COPY
        if op not in self.feeds:
            return Work.COMPUTE
        return Work.COLLECTIVE if exchanges(op) else Work.OPTIMIZER
