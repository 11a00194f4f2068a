"""Finds a way to divide a graph that fits a budget, or else the smallest budget that has one."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Final

from ...base.amounts import format_bytes
from ...base.errors import MeshwrightError
from ...dialects.memory.ops import PhaseOp
from ...dialects.memory.slots import Slot
from ...ir.graph import GraphOp
from ...ir.query import producer
from ...rewrite.passes import Session
from ..analysis.footprint import measure
from ..analysis.sizes import Sizes
from ..decompose_contrib import DecomposeContrib
from .draft import DEFAULT_LENGTH, default_sizes
from .scheduling import Options, Scheduler, Strategy, attempt
from .tensors import persistent_tensors
from .timeline import is_placed
from .views import find_views

_SMALLEST_PIECE: Final = 4 << 10
_UNSPLIT_WEIGHT: Final = 16 << 20
"""Up to this size, a weight stays whole if there is room to prefetch another beside it."""


@dataclass(frozen=True)
class _Demand:
    """What a graph needs before it is divided, in bytes."""

    sizes: Sizes
    heaviest: int
    activations: int
    """The peak of everything but weights and their views."""
    everything: int
    """The peak if nothing is streamed."""
    interface: int
    widest_op: int
    """The most that one op reads and writes, weights aside."""

    @property
    def finest_cut(self) -> int:
        """Smaller pieces would save little beside the activations."""
        return max(_SMALLEST_PIECE, self.widest_op // 8, self.heaviest // 128)


def _meter(graph: GraphOp) -> Callable[[Sizes], _Demand]:
    """Measures the graph at any sizes. What does not depend on them is worked out once."""
    tensors, slots = persistent_tensors(graph), dict.fromkeys(graph.ops, Slot())
    stored = {value for tensor in tensors for value in tensor.versions}
    stored.update(value for op in find_views(graph) for value in op.results)
    placed = filter(is_placed, graph.ops)
    touched = [[v for v in {*op.reads(), *op.results} - stored if producer(v)] for op in placed]

    def demand(sizes: Sizes) -> _Demand:
        footprint = measure(graph, slots, sizes)
        return _Demand(
            sizes,
            max((sizes(tensor.value) for tensor in tensors), default=0),
            max(footprint.held(lambda span: span.value not in stored)),
            max(footprint.held()),
            sum(map(sizes, {*graph.block.args, *graph.terminator.operands})),
            max((sum(map(sizes, values)) for values in touched), default=0),
        )

    return demand


def _strategies(demand: _Demand, budget: int, has_phases: bool) -> Iterator[Strategy]:
    """From the fewest phases and cuts to the most. The last does not depend on the budget."""
    free = budget - demand.interface
    room = max(budget - demand.activations, (free - demand.widest_op) // 2, 0)
    largest = max(room // 4, min(room // 2, _UNSPLIT_WEIGHT), demand.finest_cut)
    if has_phases:
        yield from (Strategy(), Strategy(largest), Strategy(demand.finest_cut))
        return
    if demand.everything <= budget:
        yield Strategy(None, budget, budget)
    working_set = min(free, max(free // 2, 2 * demand.widest_op + largest))
    yield Strategy(largest, room // 8, working_set)
    largest = max(largest // 4, demand.finest_cut)
    yield Strategy(largest, room // 8, min(working_set // 2, demand.widest_op + largest))
    yield Strategy(demand.finest_cut, 0, 0)


def _demands(
    graph: GraphOp, given: Mapping[str, int], samples: Mapping[str, int], budget: int
) -> Iterator[_Demand]:
    """The samples' sizes, the longest default that leaves most of the budget, the shortest."""
    meter, measured = _meter(graph), dict[tuple[int, ...], _Demand]()

    def demand(chosen: Mapping[str, int], length: int) -> _Demand:
        sizes = default_sizes(graph, chosen, length)
        if (key := tuple(sizes.known.values())) not in measured:
            measured[key] = meter(sizes)
        return measured[key]

    def leaves_room(length: int) -> bool:
        needs = demand(given, length)
        return 4 * needs.activations <= budget or needs.everything <= budget

    lengths = [DEFAULT_LENGTH >> halvings for halvings in range(DEFAULT_LENGTH.bit_length())]
    tried = [demand({**samples, **given}, DEFAULT_LENGTH)] if samples else []
    yield from tried
    best = 0 if leaves_room(lengths[0]) else bisect_left(lengths[:-1], True, 1, key=leaves_room)
    for length in (lengths[best], 1):
        if not any(demand(given, length) is other for other in tried):
            tried.append(demand(given, length))
            yield tried[-1]


def _search(graph: GraphOp, options: Options, demand: _Demand) -> Scheduler:
    """The first attempt that fits, or else the one that needs least."""
    attempts: list[Scheduler] = []
    is_marked = any(isinstance(op, PhaseOp) and op.index is not None for op in graph.ops)
    strategies = _strategies(demand, options.budget or 0, options.phases > 0 or is_marked)
    for strategy in dict.fromkeys(strategies):
        attempts.append(attempt(graph.clone, options, demand.sizes, strategy))
        if attempts[-1].fits:
            break
    return min(reversed(attempts), key=lambda each: each.need)


def _forms(graph: GraphOp, session: Session) -> Iterator[GraphOp]:
    """The graph, and then the same in standard ops, which the op table knows how to cut."""
    yield graph
    if any(op.kind.startswith("com.microsoft::") for op in graph.ops):
        plain = graph.clone()
        try:
            DecomposeContrib().run(plain, session)
        except MeshwrightError:
            return
        yield plain


def fit(graph: GraphOp, options: Options, given: Mapping[str, int], session: Session) -> Scheduler:
    """A scheduled copy of `graph` whose peak is within the budget."""
    budget = options.budget or 0
    failures: list[Scheduler] = []
    for_samples: int | None = None
    for demand in _demands(graph, given, session.sizes, budget):
        failures = []
        for form in _forms(graph, session):
            needs = demand if form is graph else _meter(form)(demand.sizes)
            outcome = _search(form, options, needs)
            if not outcome.fits:
                failures.append(outcome)
                continue
            if form is not graph:
                session.remark(None, "contrib ops became standard ops, so that they could be cut")
            if for_samples is not None:
                enough = format_bytes(for_samples, as_option=True)
                session.warn(None, f"the shapes of the sample inputs need budget={enough} or more")
            return outcome
        if session.sizes and for_samples is None:
            for_samples = min(failure.need for failure in failures)
    raise refusal(min(failures, key=lambda failure: failure.need))


def refusal(scheduler: Scheduler) -> MeshwrightError:
    budget, need = scheduler.options.budget or 0, scheduler.need
    has_phases = scheduler.strategy.loads is None
    allocator, timeline, sizes = scheduler.allocator, scheduler.timeline, scheduler.sizes
    assert allocator is not None
    slot = timeline.slots[int(allocator.held.argmax())]
    ops = [op for op in timeline.of if timeline.of[op] == slot]
    culprit = max(ops, key=lambda op: sum(map(sizes, {*op.reads(), *op.results})), default=None)
    who = f"{slot}" if has_phases or culprit is None else culprit.label
    who += f" on stage {stage.index}" if (stage := scheduler.graph.stage) else ""
    shapes = ", ".join(f"{name}={size}" for name, size in sizes.known.items())
    return MeshwrightError(
        f"budget {format_bytes(budget)} is too small: {who} needs {format_bytes(need)} at once"
        f"{f' at {shapes}' if shapes else ''}; use budget={format_bytes(need, as_option=True)} "
        f"or more{', or let the budget choose the phases' if has_phases else ''}"
    )
