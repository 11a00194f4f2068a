"""Unrolled loops in which each expert runs on all tokens, and is masked."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import partial, reduce
from typing import cast

from xdsl.ir import SSAValue

from ...ir.builder import Builder
from ...ir.graph import GraphOp
from ...ir.op import Op
from ...ir.query import known_dims, producer, users
from ...ir.types import stated_dims
from ...rewrite.passes import Session
from .batching import Batcher, are_experts
from .numbers import uniform
from .sparse import sparse_sum
from .trial import attempt


def fuse_loops(graph: GraphOp, session: Session) -> int:
    count = 0
    for op in graph.ops:
        if op.parent and op.kind in ("Add", "Sum") and not _is_inner_sum(op.results[0]):
            terms = _terms(op)
            if (experts := _largest_family(terms)) is not None:
                count += attempt(op, partial(_masked, terms, experts), session)
    return count


def _is_inner_sum(value: SSAValue) -> bool:
    is_term = value.has_one_use() and users(value)[0].kind in ("Add", "Sum")
    return is_term and producer(value, "Add", "Sum") is not None


def _terms(root: Op) -> list[SSAValue]:
    """The leaves of a tree of additions."""
    terms, todo = list[SSAValue](), list(root.operands)[::-1]
    while todo:
        if _is_inner_sum(value := todo.pop()):
            todo += list(cast("Op", value.owner).operands)[::-1]
        else:
            terms.append(value)
    return terms


def _largest_family(terms: Sequence[SSAValue]) -> list[SSAValue] | None:
    families: dict[SSAValue, list[SSAValue]] = defaultdict(list)
    for term in terms:
        first = next((first for first in families if are_experts([first, term])), term)
        families[first].append(term)
    largest = max(families.values(), key=len)
    return largest if len(largest) > 1 and len(set(terms)) == len(terms) else None


def _masked(terms: list[SSAValue], experts: list[SSAValue], b: Builder) -> SSAValue:
    batcher, shape = Batcher(b), known_dims(experts[0])
    total = b.reshape(sparse_sum(batcher, batcher.batched(experts), 0), shape)
    others = [term for term in terms if term not in experts]
    others = [term for term in others if uniform(term) != 0 or stated_dims(term) not in ((), shape)]
    return reduce(partial(b.op, "Add"), others, total)
