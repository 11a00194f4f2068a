"""If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Final, Protocol

import onnx

from ...base.dtypes import DType
from ...base.parts import Classes, Parts
from .indices import follow, need_whole
from .step import Step
from .terms import Linear, opaque, typed
from .values import UNKNOWN, Value, Zeros, product

_MOST_TURNS: Final = 4


class Walker(Protocol):
    guards: list[Classes]

    def graphs(self, graphs: Sequence[onnx.GraphProto], inputs: Sequence[Value]) -> list[Value]: ...


def _body(
    walk: Walker, step: Step, name: str, inputs: Sequence[Value], guard: Sequence[Parts] = ()
) -> list[Value]:
    """`guard` is how that differs between the ranks which decides how often the body runs."""
    walk.guards.append(product(*(parts.classes for parts in guard)) or (0,) * step.ranks)
    try:
        results = walk.graphs([each[name] for each in step.attributes], inputs)
    finally:
        walk.guards.pop()
    return [typed(value, value, None, *guard) for value in results]


def _either(step: Step, a: Value, b: Value) -> Value:
    """A value that is one or the other. It has the sizes of `a`, unless that is all zeros."""
    if a == b:
        return a
    kind = b if a.zeros is Zeros.EVERYWHERE or a.sizes is None else a
    choice = Step(
        step.kind, step.attributes, [a, b], [Value.whole(kind.dtype, kind.sizes)], step.doubts
    )
    if a.sizes is None or b.sizes is None or a.ndim != b.ndim:
        return opaque(choice, "its results may have one shape or another")[0]
    indices = range(a.ndim)
    [y] = follow(choice, {0: indices, 1: indices}, [indices], Linear(adds=(0, 1)))
    is_padded = {a.zeros, b.zeros} <= {Zeros.FIRST_ROW, Zeros.EVERYWHERE} and Zeros.FIRST_ROW in (
        a.zeros,
        b.zeros,
    )
    return y._replace(zeros=Zeros.FIRST_ROW) if is_padded else y


def _if(walk: Walker, step: Step) -> list[Value]:
    names = ["then_branch", "else_branch"][:: -1 if step.ints(0) == [0] else 1]
    first, second = (_body(walk, step, name, [], step[0].own) for name in names)
    return [_either(step, a, b) for a, b in zip(first, second, strict=True)]


def _until_stable(
    step: Step, states: Sequence[Value], turn: Callable[[Sequence[Value]], list[Value]]
) -> list[Value]:
    """The results of a turn from states that no further turn changes."""
    states = [value._replace(numbers=None) for value in states]
    results: list[Value] = []
    for _ in range(_MOST_TURNS):
        results = turn(states)
        after = [_either(step, *pair) for pair in zip(states, results, strict=False)]
        after = [*map(_grown, after, results)]
        if after == states:
            break
        states = after
    else:
        step.doubt("what the ranks hold changes from one turn to the next")
    return [*states, *results[len(states) :]]


def _grown(state: Value, result: Value) -> Value:
    if state.sizes is None or result.sizes is None or state.ndim != result.ndim:
        return state
    pairs = zip(state.sizes, result.sizes, strict=True)
    return state._replace(sizes=tuple(a if a == b else (UNKNOWN,) * len(a) for a, b in pairs))


def _stacked(value: Value, axis: int, lengths: Sequence[int]) -> Value:
    if value.sizes is None:
        return value
    axis %= value.ndim + 1
    sizes = (*value.sizes[:axis], tuple(lengths), *value.sizes[axis:])
    return value._replace(sizes=sizes, axes=(*value.axes[:axis], None, *value.axes[axis:]))


def _loop(walk: Walker, step: Step) -> list[Value]:
    count, states = step.get(0), [step[index] for index in range(2, len(step.inputs))]
    guard = count.own if count else ()
    turn = Value.whole(DType.I64, ())
    go_on = (step.get(1) or Value.whole(DType.BOOL, ()))._replace(numbers=None)

    def run(values: Sequence[Value]) -> list[Value]:
        return _body(walk, step, "body", [turn, *values], (*guard, *values[0].own))

    _, *results = _until_stable(step, [go_on, *states], run)
    lengths = [(step.ints(0, rank) or [UNKNOWN])[0] for rank in range(step.ranks)]
    return [*results[: len(states)], *(_stacked(v, 0, lengths) for v in results[len(states) :])]


def _scan(walk: Walker, step: Step) -> list[Value]:
    values = list(step.operands.values())
    carried = len(values) - step.attr("num_scan_inputs")
    items, lengths = list[Value](), (UNKNOWN,) * step.ranks
    scanned: list[int] = step.attr("scan_input_axes", [0] * (len(values) - carried))
    for value, axis in zip(values[carried:], scanned, strict=True):
        if value.sizes is not None:
            axis %= value.ndim
            loose, lengths = need_whole(step, value, axis), value.sizes[axis]
            kind = Value.whole(value.dtype, value.sizes[:axis] + value.sizes[axis + 1 :])
            value = typed(value, kind, value.axes[:axis] + value.axes[axis + 1 :], *loose)
        items.append(value)
    results = _until_stable(
        step, values[:carried], lambda states: _body(walk, step, "body", [*states, *items])
    )
    axes = step.attr("scan_output_axes", [0] * len(results))
    return [*results[:carried], *map(_stacked, results[carried:], axes, [lengths] * len(results))]


CONTROL: Final[Mapping[str, Callable[[Walker, Step], list[Value]]]] = {
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
}
