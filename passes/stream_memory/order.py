"""What must run before what, and the order that a schedule prefers among the rest."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum
from typing import Any, Final

from ...dialects.collective.ops import AllReduceOp, MeshOp, ReduceScatterOp
from ...dialects.memory.ops import LoadOp, UpdateOp
from ...ir.edit import symbol_sources, used_symbols
from ...ir.factors import Role, factors_in, factors_of
from ...ir.graph import GraphOp
from ...ir.op import Op
from ...ir.query import producer
from ...ir.types import shape_of
from .tensors import all_readers, readers

_USER_BAND: Final = 9000


class Work(Enum):
    """The kinds of op that the schedules rank."""

    INIT = "init"
    LOAD = "load"
    STATE_LOAD = "on-demand load of optimizer state"
    GATHER = "gather"
    STATE_GATHER = "on-demand gather of optimizer state"
    COMPUTE = "compute"
    COPY = "copy between stages"
    COLLECTIVE = "collective"
    OPTIMIZER = "optimizer"
    STORE = "store"


_LATE: Final = (Work.COLLECTIVE, Work.OPTIMIZER, Work.STORE)
_LOADS: Final = (Work.LOAD, Work.STATE_LOAD)
_COLLECTIVES: Final = (Work.COLLECTIVE, Work.GATHER, Work.STATE_GATHER)
_BATCH_END: Final = ([Work.COPY], _COLLECTIVES, [Work.OPTIMIZER], [Work.STORE])

SCHEDULES: Final[Mapping[str, Sequence[Sequence[Work]]]] = {
    "interleaving": (
        [Work.COMPUTE],
        [Work.INIT],
        [Work.LOAD, Work.GATHER],
        [Work.COPY],
        [*_LATE, Work.STATE_LOAD, Work.STATE_GATHER],
    ),
    "batch": ([Work.COMPUTE], [Work.INIT], _LOADS, *_BATCH_END),
    "batch-clustered-io": ([Work.INIT], _LOADS, [Work.COMPUTE], *_BATCH_END),
}
"""Each schedule's ranks, first to run first."""


def priority_table(schedule: str) -> dict[Work, int]:
    """Compute has 0, and every other rank lies outside the band of the user's priorities."""
    ranks = {work: index for index, rank in enumerate(SCHEDULES[schedule]) for work in rank}
    return {work: (ranks[Work.COMPUTE] - rank) * (_USER_BAND + 1) for work, rank in ranks.items()}


def respace(priorities: Mapping[Op, float]) -> dict[Op, float]:
    """The user's priorities, evenly spaced within their band, keeping sign and order."""
    levels: dict[float, float] = {0: 0}
    for sign in (1, -1):
        steps = sorted({sign * value for value in priorities.values() if sign * value > 0})
        levels |= {sign * v: sign * _USER_BAND * i / len(steps) for i, v in enumerate(steps, 1)}
    return {op: levels.get(value, 0) for op, value in priorities.items()}


def predecessors(graph: GraphOp) -> dict[Op, list[Op]]:
    """Producers, the ops that determine sizes, and the readers of what an op overwrites."""
    ops = graph.ops
    earlier: dict[Op, list[Op]] = {op: [] for op in ops}
    sized = {name: producer(value) for name, (value, _) in symbol_sources(graph).items()}
    sized = {name: op for name, op in sized.items() if op is not None}
    for op in ops:
        before = [*map(producer, op.reads()), *(map(sized.get, used_symbols(op)) if sized else ())]
        if isinstance(op, LoadOp) and op.into is not None:
            before += all_readers(op.into)
        elif isinstance(op, UpdateOp):
            before += all_readers(op.target)
        others = (other for other in dict.fromkeys(before) if other is not None)
        earlier[op] = [other for other in others if other in earlier and other is not op]
    return earlier


def sort_ops(
    ops: Sequence[Op], before: Mapping[Op, Iterable[Op]], key: Callable[[Op], Any]
) -> list[Op]:
    """Of the ops whose predecessors have run, the one with the lowest key is always next."""
    index = {op: position for position, op in enumerate(ops)}
    waiting = dict.fromkeys(ops, 0)
    followers: dict[Op, list[Op]] = {op: [] for op in ops}
    for op in ops:
        for other in filter(index.__contains__, before[op]):
            waiting[op] += 1
            followers[other].append(op)
    ready = sorted((key(op), index[op]) for op in ops if not waiting[op])
    result: list[Op] = []
    while ready:
        result.append(op := ops[heapq.heappop(ready)[1]])
        for other in followers[op]:
            waiting[other] -= 1
            if not waiting[other]:
                heapq.heappush(ready, (key(other), index[other]))
    assert len(result) == len(ops), "the ordering constraints form a cycle"
    return result


def arrange(graph: GraphOp, ops: Iterable[Op]) -> None:
    """Make `ops`, which may be new, the body of the graph in this order."""
    terminator = graph.terminator
    for op in ops:
        if op is not terminator:
            if op.parent is not None:
                op.detach()
            graph.block.insert_op_before(op, terminator)


def optimizer_ops(graph: GraphOp) -> dict[Op, int]:
    """The updates, the arithmetic that only feeds them, and the reductions of their gradients.

    Each has the position of the first update that it feeds.
    """
    feeds: dict[Op, int] = {}
    if not any(isinstance(op, UpdateOp) for op in graph.ops):
        return feeds
    for position, op in reversed(list(enumerate(graph.ops))):
        followers = [other for value in op.results for other in readers(value)]
        if isinstance(op, UpdateOp):
            feeds[op] = position
        elif followers and all(other in feeds for other in followers):
            # A gradient's reduction is where the backward pass ends.
            is_gradient = any(_reduces_tensor(other) for other in followers)
            if isinstance(op, MeshOp) or (not is_gradient and _is_optimizer_arithmetic(op)):
                feeds[op] = min(feeds[other] for other in followers)
    return feeds


def _reduces_tensor(op: Op) -> bool:
    return isinstance(op, AllReduceOp | ReduceScatterOp) and shape_of(op.results[0]) != ()


def _is_optimizer_arithmetic(op: Op) -> bool:
    factors = factors_of(op) if op.operands else None
    if factors is None or factors.is_matmul:
        return False
    axes = (axis for layout in factors.operands for axis in layout or ())
    is_elementwise = all(f.role is Role.PARALLEL for axis in axes for f in factors_in(axis))
    return is_elementwise or shape_of(op.results[0]) == ()


def update_early(graph: GraphOp, segments: Mapping[Op, object]) -> None:
    """Run each update as soon as its gradient is ready, so that gradients do not pile up.

    Ops stay within their segment, which is a stretch of consecutive ops.
    """
    tail, ops = optimizer_ops(graph), graph.ops
    if not tail:
        return
    before, position = predecessors(graph), {op: index for index, op in enumerate(ops)}
    start: dict[object, int] = {}
    ready: dict[Op, int] = {}
    for op in ops:
        floor = start.setdefault(segments[op], position[op])
        earlier = (ready[other] for other in before[op] if other.operands)
        ready[op] = max([floor, *earlier]) if op in tail else position[op]
    # An op then waits for its first follower, as scaling a moment does for the gradient.
    wanted: dict[Op, int] = {}
    for op in reversed(ops):
        if op in tail and not isinstance(op, UpdateOp) and op in wanted:
            ready[op] = max(ready[op], wanted[op])
        for other in before[op]:
            if not other.operands:
                ready[other] = min(ready[other], ready[op])
            elif segments[other] == segments[op]:
                wanted[other] = min(wanted.get(other, ready[op]), ready[op])
    arrange(graph, sort_ops(ops, before, lambda op: (ready[op], tail.get(op, -1), position[op])))
