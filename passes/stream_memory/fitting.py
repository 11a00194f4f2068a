"""Finds a way to divide a graph that fits a budget, or else the smallest budget that has one."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Final, NamedTuple

from ...base.amounts import format_bytes
from ...base.dims import as_symbol, symbols
from ...base.errors import MeshwrightError
from ...dialects.memory import Slot
from ...ir.graph import GraphOp
from ...ir.query import producer
from ...ir.types import shape_of
from ...rewrite.passes import Session
from ..analysis.footprint import Sizes, measure
from ..decompose_contrib import DecomposeContrib
from .budget import Limits
from .phases import is_placed
from .scheduling import Scheduler, Settings, Strategy
from .tensors import persistent_tensors
from .views import find_views

DEFAULT_LENGTH: Final = 128
_SMALLEST_PIECE: Final = 4 << 10
_UNSPLIT_WEIGHT: Final = 16 << 20
"""Up to this size, a weight stays whole if there is room to prefetch another beside it."""


def input_symbols(graph: GraphOp) -> list[str]:
    dims = (dim for value in graph.block.args for dim in shape_of(value) or ())
    return list(dict.fromkeys(name for dim in dims for name in sorted(symbols(dim))))


def default_sizes(graph: GraphOp, given: Mapping[str, int], length: int) -> Sizes:
    """A batch of 1, and `length` for every other size that is not given."""
    shapes = [shape_of(value) or () for value in graph.block.args]
    batches = {as_symbol(shape[0]) for shape in shapes if len(shape) > 1}
    return Sizes({n: given.get(n, 1 if n in batches else length) for n in input_symbols(graph)})


@dataclass(frozen=True)
class _Demand:
    """What a graph needs before it is divided, in bytes."""

    sizes: Sizes
    weights: int
    heaviest: int
    activations: int
    """The peak of everything but weights and their views."""
    everything: int
    """The peak if nothing is streamed."""
    interface: int
    widest_op: int
    """The most that one op reads and writes, weights aside."""

    @staticmethod
    def of(graph: GraphOp, sizes: Sizes) -> _Demand:
        tensors = persistent_tensors(graph)
        stored = {value for tensor in tensors for value in tensor.versions}
        stored.update(value for op in find_views(graph) for value in op.results)
        footprint = measure(graph, dict.fromkeys(graph.ops, Slot()), sizes)
        weights = [sizes(tensor.value) for tensor in tensors]
        touched = ({*op.reads(), *op.results} - stored for op in graph.ops if is_placed(op))
        return _Demand(
            sizes,
            sum(weights),
            max(weights, default=0),
            max(footprint.held(lambda span: span.value not in stored)),
            max(footprint.held()),
            sum(map(sizes, {*graph.block.args, *graph.terminator.operands})),
            max((sum(sizes(v) for v in values if producer(v)) for values in touched), default=0),
        )

    @property
    def finest_cut(self) -> int:
        """Smaller pieces would save little beside the activations."""
        return max(_SMALLEST_PIECE, self.widest_op // 8, self.heaviest // 128)


def _strategies(demand: _Demand, budget: int, has_phases: bool) -> Iterator[Strategy]:
    """From the fewest phases and cuts to the most. The last does not depend on the budget."""
    free = budget - demand.interface
    room = max(budget - demand.activations, (free - demand.widest_op) // 2, 0)
    largest = max(room // 4, min(room // 2, _UNSPLIT_WEIGHT), demand.finest_cut)
    if has_phases:
        yield from (Strategy(), Strategy(largest), Strategy(demand.finest_cut))
        return
    if demand.everything <= budget:
        yield Strategy(None, Limits(budget, budget))
    working_set = min(free, max(free // 2, 2 * demand.widest_op + largest))
    yield Strategy(largest, Limits(room // 8, working_set))
    largest = max(largest // 4, demand.finest_cut)
    yield Strategy(largest, Limits(room // 8, min(working_set // 2, demand.widest_op + largest)))
    yield Strategy(demand.finest_cut, Limits(0, 0))


def _demands(
    graph: GraphOp, given: Mapping[str, int], samples: Mapping[str, int], budget: int
) -> Iterator[_Demand]:
    """The samples' sizes, the longest default that leaves most of the budget, the shortest."""
    found: dict[tuple[int, ...], _Demand] = {}

    def demand(chosen: Mapping[str, int], length: int) -> _Demand:
        sizes = default_sizes(graph, chosen, length)
        if (key := tuple(sizes.known.values())) not in found:
            found[key] = _Demand.of(graph, sizes)
        return found[key]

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


class _Failure(NamedTuple):
    need: int
    scheduler: Scheduler


def _attempt(
    graph: GraphOp, settings: Settings, sizes: Sizes, strategy: Strategy, session: Session
) -> Scheduler | _Failure:
    budget = settings.budget or 0
    while True:
        trial = replace(session, diagnostics=[])
        scheduler = Scheduler(graph.clone(), settings, sizes, trial, strategy)
        if (need := scheduler.place() + strategy.margin) > budget:
            return _Failure(need, scheduler)
        if (peak := scheduler.write()) <= budget:
            session.diagnostics += trial.diagnostics
            return scheduler
        # A schedule's order can hold more than the allocator reckoned with.
        strategy = replace(strategy, margin=2 * strategy.margin + peak - budget)


def _search(
    graph: GraphOp, settings: Settings, demand: _Demand, session: Session
) -> Scheduler | _Failure:
    failures: list[_Failure] = []
    strategies = _strategies(demand, settings.budget or 0, _has_phases(graph, settings))
    for strategy in dict.fromkeys(strategies):
        outcome = _attempt(graph, settings, demand.sizes, strategy, session)
        if isinstance(outcome, Scheduler):
            return outcome
        failures.append(outcome)
    return min(reversed(failures), key=lambda failure: failure.need)


def _has_phases(graph: GraphOp, settings: Settings) -> bool:
    markers = (op for op in graph.ops if op.name == "memory.phase")
    return settings.phases > 0 or any(op.attr("index") is not None for op in markers)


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


def fit(
    graph: GraphOp, settings: Settings, given: Mapping[str, int], session: Session
) -> Scheduler:
    """A scheduled copy of `graph` whose peak is within the budget."""
    budget = settings.budget or 0
    failures: list[_Failure] = []
    for_samples: int | None = None
    for demand in _demands(graph, given, session.sizes, budget):
        failures = []
        for form in _forms(graph, session):
            needs = demand if form is graph else _Demand.of(form, demand.sizes)
            outcome = _search(form, settings, needs, session)
            if isinstance(outcome, _Failure):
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
    need, scheduler = min(failures, key=lambda failure: failure.need)
    raise _refusal(budget, need, scheduler, _has_phases(graph, settings))


def _refusal(budget: int, need: int, scheduler: Scheduler, has_phases: bool) -> MeshwrightError:
    allocator, timeline, sizes = scheduler.allocator, scheduler.timeline, scheduler.sizes
    assert allocator is not None
    slot = timeline.slots[int(allocator.held.argmax())]
    ops = [op for op, found in timeline.of.items() if found == slot]
    culprit = max(ops, key=lambda op: sum(map(sizes, {*op.reads(), *op.results})), default=None)
    who = f"{slot}" if has_phases or culprit is None else culprit.label
    shapes = ", ".join(f"{name}={size}" for name, size in sizes.known.items())
    return MeshwrightError(
        f"budget {format_bytes(budget)} is too small: {who} needs {format_bytes(need)} at once"
        f"{f' at {shapes}' if shapes else ''}; use budget={format_bytes(need, as_option=True)} "
        f"or more{', or let the budget choose the phases' if has_phases else ''}"
    )
