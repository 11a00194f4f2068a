"""Experts that all run on every token, with scores of 0 for those that were not chosen."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Final

from xdsl.ir import SSAValue

from ...base.dims import Dim, exact_div
from ...dialects.tensor.factors.contraction import reduced_axes
from ...ir.builder import Builder
from ...ir.declined import Declined
from ...ir.factors import Factor, Role, factors_of
from ...ir.graph import GraphOp
from ...ir.op import Op
from ...ir.query import known_dims, users
from ...ir.types import dtype_of, stated_dims
from ...rewrite.passes import Session
from .batching import Batcher, are_experts
from .numbers import counts_up
from .pieces import EXPERT, FEATURE, INNER, TOKEN, Piece, Pieces, arranged, joined, labelled, spread
from .sparse import sparse_sum
from .trial import attempt, weight_index

_REACH: Final = 32
"""How many ops may lie between the mask of the chosen experts and the sum over all."""


def fuse_dense(graph: GraphOp, session: Session) -> int:
    count, tried = 0, set[tuple[Op, int]]()
    for source in graph.ops:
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
    if factors is None or len(op.operands) != 2 or not shape:
        raise Declined("is no product of two")
    result = labelled(shape, [*[TOKEN] * (len(shape) - 1), FEATURE])
    known = dict(zip(factors.results[0] or (), spread(result, shape), strict=True))
    layouts = [layout or () for layout in factors.operands]
    summed = [f for f in layouts[0] if isinstance(f, Factor) and f.role is Role.REDUCED]
    fitting = [f for f in summed if f.size == count] or summed[:1]
    inner = exact_div(fitting[0].size or 1, count) if fitting else None
    if inner is None:
        raise Declined("is no sum over the experts")
    known |= {f: labelled([f.size or 1], [INNER]) for f in summed}
    known[fitting[0]] = (Piece(EXPERT, (0,), count), *labelled([inner], [INNER]))
    is_labelled = all(axis in known for layout in layouts for axis in layout if axis)
    if len(summed) + (inner != 1) > 2 or not is_labelled:
        raise Declined("sums over too much")
    given: list[Pieces] = [joined(known.get(axis, ()) for axis in layout) for layout in layouts]
    if all(piece.label != INNER for piece in given[0]):
        pairs = zip(op.operands, given, strict=True)
        return b.op("Mul", *(arranged(b, v, own, EXPERT, TOKEN, FEATURE) for v, own in pairs))
    if (index := weight_index(op)) is None:
        raise Declined("has no weight")
    x = arranged(b, op.operands[1 - index], given[1 - index], EXPERT, TOKEN, INNER)
    w = arranged(b, op.operands[index], given[index], EXPERT, INNER, FEATURE)
    return Builder(op).op("MatMul", x, w)
