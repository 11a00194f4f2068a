"""Experts that all run on every token, with scores of 0 for those that were not chosen."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from functools import partial, reduce
from typing import Final

import numpy as np
from xdsl.ir import SSAValue

from ...base.dims import Dim, exact_div, product
from ...base.dtypes import DType
from ...dialects.tensor.factors.contraction import reduced_axes
from ...dialects.tensor.routing import checked
from ...ir.builder import Builder
from ...ir.declined import Declined
from ...ir.factors import Factor, Role, factors_of
from ...ir.graph import GraphOp
from ...ir.op import Op
from ...ir.query import known_dims, origin_of, users
from ...ir.types import dtype_of, stated_dims
from ...rewrite.passes import Session
from .batching import Batcher, are_experts
from .numbers import counts_up
from .pieces import (
    EXPERT,
    FEATURE,
    INNER,
    TOKEN,
    Piece,
    Pieces,
    arranged,
    joined,
    labelled,
    size_in,
    spread,
)
from .sparse import chosen_results, sparse_sum
from .thresholds import scores_compared
from .trial import attempt, is_stored

_REACH: Final = 32
"""How many ops may lie between the mask of the chosen experts and the sum over all."""


def fuse_dense(graph: GraphOp, session: Session) -> int:
    count, tried = 0, set[tuple[Op, int]]()
    for source in graph.ops:
        if source.parent is not None and _picks_results(source):
            count += attempt(source, partial(_picked, source), session)
        if source.parent is None or (experts := _experts_in(source)) is None:
            continue
        for op in _sums_after(source):
            if (op, experts) not in tried:
                tried.add((op, experts))
                if attempt(op, partial(_sum, op, experts), session):
                    count += 1
                    break
    return count


def _experts_in(op: Op) -> int | None:
    """The number of experts, if the op may mark the chosen ones or stack the results of all."""
    size: Dim | None = None
    if op.kind in ("ScatterElements", "OneHot") and (shape := stated_dims(op.results[0])):
        size = shape[int(op.attr("axis"))]
    elif (index := scores_compared(op)) is not None:
        size = stated_dims(op.operands[index])[-1]
    elif op.kind == "Equal":
        sizes = ((value, size) for value in op.operands for size in stated_dims(value))
        size = next((n for v, n in sizes if isinstance(n, int) and n > 1 and counts_up(v, n)), None)
    elif op.kind == "Concat" and are_experts(op.operands):
        size = len(op.operands)
    return size if isinstance(size, int) and size > 1 else None


def _sums_after(source: Op) -> Iterator[Op]:
    """The ops after `source` that sum over some axis, the nearest first."""
    waiting, seen = deque([(source, 0)]), {source}
    while waiting:
        op, steps = waiting.popleft()
        if op.kind in ("ReduceSum", "MatMul", "Einsum") and dtype_of(op.results[0]).is_float:
            yield op
        if steps < _REACH and op.kind != "TopK":
            later = (user for result in op.results for user in users(result) if user not in seen)
            for user in later:
                if user.parent is source.parent:
                    seen.add(user)
                    waiting.append((user, steps + 1))


def _sum(op: Op, count: int, b: Builder) -> SSAValue:
    shape = known_dims(op.results[0])
    if factors_of(op) is None:
        raise Declined("has no factors")
    if op.kind == "ReduceSum":
        terms, [axis, *others] = op.operands[0], reduced_axes(op) or [None]
        if others or axis is None or known_dims(terms)[axis] != count:
            raise Declined("is no sum over the experts")
    else:
        terms, axis = _terms(op, count, b), 0
    return b.reshape(sparse_sum(Batcher(b), terms, axis), shape)


def _terms(op: Op, count: int, b: Builder) -> SSAValue:
    """What a product sums over the experts, as `[experts, tokens, features]`."""
    factors, shape = factors_of(op), known_dims(op.results[0])
    if factors is None or len(op.operands) < 2 or not shape:
        raise Declined("is no product")
    result = labelled(shape, [*[TOKEN] * (len(shape) - 1), FEATURE])
    known = dict(zip(factors.results[0] or (), spread(result, shape), strict=True))
    layouts = [layout or () for layout in factors.operands]
    axes = dict.fromkeys(axis for layout in layouts for axis in layout)
    summed = [f for f in axes if isinstance(f, Factor) and f.role is Role.REDUCED]
    fitting = [f for f in summed if f.size == count] or summed[:1]
    inner = exact_div(fitting[0].size or 1, count) if fitting else None
    if inner is None:
        raise Declined("is no sum over the experts")
    known |= {f: labelled([f.size or 1], [INNER]) for f in summed}
    known[fitting[0]] = (Piece(EXPERT, (0,), count), *labelled([inner], [INNER]))
    is_labelled = all(axis in known for axis in axes if axis)
    if len(summed) + (inner != 1) > 2 or not is_labelled:
        raise Declined("sums over too much")
    scales: list[SSAValue] = []
    sides: list[tuple[SSAValue, Pieces]] = []
    for value, layout in zip(op.operands, layouts, strict=True):
        own = joined(known.get(axis, ()) for axis in layout)
        if size_in(own, TOKEN) not in (1, product(shape[:-1])):
            raise Declined("shares an operand among some tokens only")
        if size_in(own, INNER) == 1:
            scales.append(arranged(b, value, own, EXPERT, TOKEN, FEATURE))
        else:
            sides.insert(len(sides) * is_stored(value), (value, own))
    if sides:
        if [is_stored(value) for value, _ in sides] != [False, True]:
            raise Declined("has no weight")
        x = arranged(b, *sides[0], EXPERT, TOKEN, INNER)
        scales.append(b.op("MatMul", x, arranged(b, *sides[1], EXPERT, INNER, FEATURE)))
    return reduce(partial(b.op, "Mul"), scales)


def _picks_results(op: Op) -> bool:
    """Whether the op takes whole rows of features, by indices along an axis before them."""
    if op.kind != "GatherElements" or not dtype_of(op.results[0]).is_float:
        return False
    shape, given = stated_dims(op.operands[0]), stated_dims(origin_of(op.operands[1], "Expand"))
    is_rows = len(shape) == len(given) > 2 and given[-1] == 1 != shape[-1]
    return is_rows and op.attr("axis") % len(shape) < len(shape) - 1


def _picked(op: Op, b: Builder) -> SSAValue:
    table, indices = op.operands[0], origin_of(op.operands[1], "Expand")
    whole, shape = known_dims(table), known_dims(op.results[0])
    axis: int = op.attr("axis") % len(shape)
    count, lead = whole[axis], [*shape[:axis], *shape[axis + 1 : -1]]
    if not isinstance(count, int) or (*shape[:axis], count, *shape[axis + 1 :]) != whole:
        raise Declined("picks for some tokens only")
    order = [*(each for each in range(len(shape) - 1) if each != axis), axis, len(shape) - 1]
    experts = b.transpose(b.expand(checked(b, indices, count), [*shape[:-1], 1]), order)
    labels = [*[TOKEN] * axis, EXPERT, *[TOKEN] * (len(lead) - axis), FEATURE]
    experts = b.reshape(b.cast(experts, DType.I64), [product(lead), shape[axis]])
    y = chosen_results(Batcher(b), table, labelled(whole, labels), experts)
    return b.transpose(b.reshape(y, [*lead, shape[axis], shape[-1]]), np.argsort(order).tolist())
