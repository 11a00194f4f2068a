"""Gathers and scatters."""

from __future__ import annotations

from collections.abc import Hashable

from ....base.parts import ranges_of
from ..indices import Indices, follow, need_whole, trailing
from ..step import Step, rule
from ..terms import FIRST, Linear
from ..values import Value, Zeros, related
from .positions import picked
from .routes import looked_up, with_experts


@rule("Gather")
@rule("GatherBlockQuantized", "com.microsoft")
def _gather(step: Step) -> list[Value]:
    x, ids = step[0], step[1]
    axis = step.axis(0, "axis" if step.kind == "Gather" else "gather_axis")
    if ids.numbers and ids.ndim <= 1 and step.kind == "Gather":
        return [_at_known_positions(step, axis)]
    table: list[Hashable] = [*range(axis), "rows", *range(axis + 1, x.ndim)]
    chosen = [("id", each) for each in range(ids.ndim)]
    operands: dict[int, Indices] = {i: chosen if i == 1 else table for i in step.operands}
    [y] = follow(step, operands, [[*table[:axis], *chosen, *table[axis + 1 :]]], FIRST)
    parts, route = x.parts(axis), ids.route
    if parts and x.stored and any(parts.classes):
        if route and route.classes == parts.classes:
            return [looked_up(y, route, parts)]
        step.doubt("it looks ids up in a divided table, and not from the first id of the rank")
    elif parts and not any(related(own, parts) for own in (*ids.own, *ids.placed)):
        need_whole(step, x, axis)
    if x.zeros is Zeros.FIRST_ROW or (x.zeros is Zeros.OTHERS_ROWS and route):
        # Rows that were sorted by expert go back to their places, and others' get the first.
        is_masked = x.zeros is Zeros.FIRST_ROW and axis == 0 and route is not None
        y = y._replace(zeros=Zeros.OTHERS_ROWS if is_masked else Zeros.NOWHERE)
    return [with_experts(step, y)]


def _at_known_positions(step: Step, axis: int) -> Value:
    x, ids, kind = step[0], step[1], step.results[0]
    lengths = x.known_sizes[axis]
    picks = [ranges_of(i % n for i in step.ints(1, rank) or ()) for rank, n in enumerate(lengths)]
    counts = ids.known_sizes[0] if ids.ndim else (1,) * step.ranks
    sizes = (*x.known_sizes[:axis], counts, *x.known_sizes[axis + 1 :])
    y = picked(x, Value.whole(kind.dtype, sizes), {axis: picks})
    return y if ids.ndim else y._replace(sizes=kind.sizes, axes=y.axes[:axis] + y.axes[axis + 1 :])


@rule("GatherElements ScatterElements")
def _by_elements(step: Step) -> list[Value]:
    x, axis = step[0], step.axis(0)
    data = [None if each == axis else each for each in range(x.ndim)]
    if step.kind == "GatherElements":
        return follow(step, {0: data, 1: range(x.ndim)}, [range(x.ndim)], FIRST)
    is_numbering = not x.dtype.is_float  # A rank numbers its own rows, to sort them.
    updates = ["rows" if is_numbering and each == axis else each for each in range(x.ndim)]
    return follow(step, {0: data, 1: range(x.ndim), 2: updates}, [data], _scatter(step))


def _scatter(step: Step) -> Linear:
    return Linear(adds=(0, 2) if step.attr("reduction", "none") in ("none", "add") else ())


@rule("GatherND ScatterND")
def _by_tuples(step: Step) -> list[Value]:
    x, ids, batch = step[0], step[1], step.attr("batch_dims", 0)
    depth = batch + ids.shape(0)[-1]
    data = [None if batch <= axis < depth else axis for axis in range(x.ndim)]
    chosen = [*range(batch), *(("id", axis) for axis in range(batch, ids.ndim - 1))]
    operands: dict[int, Indices] = {0: data, 1: [*chosen, None]}
    rows = [*chosen, *data[depth:]]
    if step.kind == "GatherND":
        return follow(step, operands, [rows], FIRST)
    return follow(step, operands | {2: rows}, [data], _scatter(step))


@rule("OneHot")
def _one_hot(step: Step) -> list[Value]:
    ids = [*range(step[0].ndim)]
    axis = step.attr("axis", -1) % (len(ids) + 1)
    return follow(step, {0: ids, 2: [None]}, [[*ids[:axis], None, *ids[axis:]]])


@rule("TensorScatter")
def _tensor_scatter(step: Step) -> list[Value]:
    cache = [None if axis == step.axis(-2) else axis for axis in range(step[0].ndim)]
    return follow(step, {0: cache, 1: cache, 2: [0]}, [cache], Linear(adds=(0, 1)))


@rule("EmbedLayerNormalization", "com.microsoft")
def _embed_layer_norm(step: Step) -> list[Value]:
    tokens = ["batch", None]
    operands = {
        index: [None] * value.ndim if value.dtype.is_float else trailing(value, tokens)
        for index, value in step.operands.items()
    }
    return follow(step, operands, [[*tokens, None], tokens[:1], [*tokens, None]])
