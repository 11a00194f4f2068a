"""The `assign-phases` pass."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from xdsl.ir import SSAValue

from ...base.plan import CONTEXTS
from ...dialects.memory.ops import CopyOp, GatherShardsOp, UpdateOp
from ...dialects.memory.slots import Slot
from ...ir.builder import Builder
from ...ir.core_ops import ConstantOp
from ...ir.edit import redirect
from ...ir.graph import GraphOp
from ...ir.op import Op
from ...ir.query import producer
from ..analysis.sizes import Sizes
from .draft import Bytes, Draft, PhaseCount, RankCount, Request, StreamingStage, take_requests
from .order import predecessors, update_early
from .tensors import Persistent, is_weight, top_level
from .timeline import Timeline, is_placed
from .views import find_views, rebuild_views


@dataclass(frozen=True)
class AssignPhases(StreamingStage):
    """Gives every op a phase and a device, and each reader of a weight's view its own copy of that.

    phases: the number of forward phases, of about equal weights. With 0 the markers decide it.
    stages: the number of devices that take turns.
    loads: in place of `phases` and the markers, end a phase before it loads more than this.
    working-set: likewise, before its loads, its other operands and its live results exceed this.
    """

    name = "assign-phases"

    phases: PhaseCount = 0
    stages: RankCount = 1
    loads: Bytes | None = None
    working_set: Bytes | None = None

    def edit(self, draft: Draft) -> None:
        graph = draft.graph
        rebuild_views(graph)
        draft.take_loss()
        requests = take_requests(graph, draft.backward)
        if self.loads is None and self.working_set is None:
            draft.timeline = _by_count(graph, requests, self.phases, self.stages, draft.sizes)
        else:
            update_early(graph, requests)
            draft.timeline = self._by_bytes(draft, requests)
        draft.timeline.sort(graph)

    def _by_bytes(self, draft: Draft, requests: Mapping[Op, Request]) -> Timeline:
        """Consecutive phases in main, and parts of accumulate, each as long as the limits allow."""
        ops, timeline = [op for op in draft.graph.ops if is_placed(op)], Timeline([], {})
        for context in CONTEXTS:
            members = [op for op in ops if requests[op].context == context]
            runs = self._runs(members, draft) if context in ("main", "accumulate") else [members]
            for index, run in enumerate(runs):
                slot = Slot(context, index) if context == "main" else Slot(context, None, index)
                timeline.slots.append(slot)
                timeline.of.update(dict.fromkeys(run, slot))
        return timeline

    def _runs(self, ops: list[Op], draft: Draft) -> list[list[Op]]:
        if not ops:
            return [[]]
        sizes = draft.sizes
        last_read = {value: op for op in draft.graph.ops for value in op.reads()}
        streamed = {v for t in draft.tensors if t.location.is_remote for v in t.versions}
        runs: list[list[Op]] = [[]]
        present, own = set[SSAValue](), set[SSAValue]()
        loaded = fed = alive = most = 0

        def arrivals(op: Op) -> tuple[int, int]:
            new = set(op.reads()) - present
            computed = (v for v in new - streamed if (p := producer(v)) and is_placed(p))
            return sum(map(sizes, new & streamed)), sum(map(sizes, computed))

        for op in ops:
            weights, others = arrivals(op)
            made = sum(map(sizes, op.results))
            working_set = loaded + weights + fed + others + max(most, alive + made)
            is_full = weights and loaded and _exceeds(loaded + weights, self.loads)
            if runs[-1] and (is_full or _exceeds(working_set, self.working_set)):
                runs.append([])
                present, own = set[SSAValue](), set[SSAValue]()
                loaded = fed = alive = most = 0
                weights, others = arrivals(op)
            runs[-1].append(op)
            loaded, fed, alive = loaded + weights, fed + others, alive + made
            most = max(most, alive)
            present.update(op.reads(), op.results)
            if not isinstance(op, UpdateOp):
                own.update(op.results)
            alive -= sum(sizes(v) for v in set(op.reads()) & own if last_read[v] is op)
        return runs


def _exceeds(size: int, limit: int | None) -> bool:
    return limit is not None and size > limit


def _by_count(
    graph: GraphOp, requests: Mapping[Op, Request], count: int, stages: int, sizes: Sizes
) -> Timeline:
    """`count` is the number of forward phases; with 0 the markers decide it."""
    ops = [op for op in graph.ops if is_placed(op)]
    main = [op for op in ops if requests[op].context == "main"]
    forward = [op for op in main if not requests[op].after_loss]
    backward = main[len(forward) :]
    marked = [requests[op].phase or 0 for op in forward]
    marked += [((requests[op].phase or 0) + 1) // 2 for op in backward]
    count = count or 1 + max(marked, default=0)
    last = 2 * count - 2 if backward else count - 1
    for op in main:
        limit = last if requests[op].after_loss else count - 1
        if (requests[op].phase or 0) > limit:
            raise op.error(
                f"it is in phase {requests[op].phase}, but phases={count} ends at {limit}"
            )
    slots = [Slot("main", phase) for phase in range(last + 1)]
    timeline = Timeline([], {op: Slot(requests[op].context) for op in ops})
    if count == 1:
        slots = [Slot("main", None, part) for part in range(1 + bool(backward))]
        timeline.of.update(dict.fromkeys(backward, slots[-1]))
    else:
        timeline.stages = stages
        phases = _Phases(graph, requests, timeline)
        phases.forward(forward, count, sizes)
        phases.backward(backward, count)
        timeline.of.update({op: slots[phase] for op, phase in phases.of.items()})
        _add_copies(main, timeline)
    timeline.slots = [Slot("upload"), *slots, Slot("accumulate"), Slot("download")]
    timeline.of = {op: timeline.of[op] for op in graph.ops if op in timeline.of}
    return timeline


class _Phases:
    def __init__(self, graph: GraphOp, requests: Mapping[Op, Request], timeline: Timeline) -> None:
        self.requests, self.timeline, self.before = requests, timeline, predecessors(graph)
        self.views = find_views(graph)
        self.of: dict[Op, int] = {}

    def forward(self, ops: list[Op], count: int, sizes: Sizes) -> None:
        """Start a phase before the op that would take the running cost past an equal share."""
        costs = [
            sum(sizes(v) for v in set(op.reads()) if isinstance(v.owner, Persistent)) for op in ops
        ]
        target, phase, running = sum(costs) / count, 0, 0
        for op, cost in zip(ops, costs, strict=True):
            if running and running + cost > target and phase < count - 1:
                phase, running = phase + 1, 0
            running += cost
            self.settle(op, phase)

    def backward(self, ops: list[Op], count: int) -> None:
        """An op mirrors the earliest forward phase whose tensors it reads.

        One that reads nothing from there or from the backward pass joins its first reader.
        """
        mirrors: dict[SSAValue, int] = {}
        for op, phase in self.of.items():
            for value in (*op.reads(), *op.results):
                mirrors[value] = min(mirrors.get(value, 2 * count), 2 * count - 2 - phase)
        floating: dict[Op, None] = {}
        for op in ops:
            wishes = [mirrors[v] for v in op.reads() if v in mirrors and not _is_small(v)]
            self.settle(op, max([count - 1, *wishes]))
            if op in self.views and wishes:
                mirrors.update(dict.fromkeys(op.results, max(wishes)))
            is_free = not wishes and all(p in floating or p not in self.of for p in self.before[op])
            if (is_free or op in self.views) and self.requests[op].phase is None:
                floating[op] = None
        deadlines: dict[Op, int] = {}
        for op in reversed(ops):
            if op in floating:
                self.of[op] = max(self.of[op], deadlines.get(op, self.of[op]))
            for other in self.before[op]:
                deadlines[other] = min(deadlines.get(other, self.of[op]), self.of[op])

    def settle(self, op: Op, automatic: int) -> None:
        request, stages = self.requests[op], self.timeline.stages
        earliest = max((self.of.get(other, 0) for other in self.before[op]), default=0)
        phase = max(automatic if request.phase is None else request.phase, earliest)
        if isinstance(op, CopyOp):
            source = producer(op.operands[0])
            sent = self.of.get(source, phase) if source else phase
            leaves = op.device % stages != sent % stages
            self.of[op] = phase - (leaves and phase % stages != sent % stages)
            return
        self.of[op] = phase
        if request.device is None:
            return
        if request.device % stages != phase % stages:
            raise op.error(
                f"phase {phase} and device {request.device} are on different stages, "
                f"of {stages}; change one of them, or the option stages"
            )
        known = self.timeline.devices.setdefault(Slot("main", phase), request.device)
        if known != request.device:
            raise op.error(f"phase {phase} is on device {known}, not {request.device}")


def _is_small(value: SSAValue) -> bool:
    op = producer(value)
    return isinstance(op, ConstantOp) and not is_weight(op)


def _add_copies(ops: list[Op], timeline: Timeline) -> None:
    """Send each activation, once, to every other device that reads it."""
    for op in ops:
        if isinstance(op, UpdateOp | GatherShardsOp):
            continue
        slot = timeline.of[op]
        home = op.device if isinstance(op, CopyOp) else timeline.device(slot)
        for value in op.results:
            copies: dict[int, SSAValue] = {}
            for use in list(value.uses):
                reader = top_level(use)
                target = timeline.of.get(reader)
                if target is None or target.phase is None or isinstance(reader, CopyOp):
                    continue
                if (device := timeline.device(target)) != home:
                    if device not in copies:
                        copy = Builder.after(value).create(CopyOp.name, [value], {"device": device})
                        timeline.of[copy], copies[device] = slot, copy.results[0]
                    redirect([use], copies[device])
