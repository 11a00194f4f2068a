"""The `canonicalize` pass."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Final

from ...base.dims import symbols
from ...dialects.tensor.fold import fold
from ...ir.edit import merge_duplicates, remove_dead, replace, used_symbols
from ...ir.gaps import fill_gaps
from ...ir.graph import GraphOp, input_symbols, walk
from ...ir.op import Op
from ...ir.query import producer
from ...ir.types import stated_dims, type_of
from ...rewrite.passes import Pass, Session
from ...rewrite.rules import apply_rules
from .functions import COLLECTIVE_RULES, LOCAL_RULES

CANONICAL_RULES: Final = [LOCAL_RULES, COLLECTIVE_RULES]


@dataclass(frozen=True)
class Canonicalize(Pass):
    """Simplifies locally, folds constants, merges repeated ops and removes dead ones.

    The rewrites are in `local.rules` and `collectives.rules`. Weights are not read: a Transpose
    or Reshape of one becomes a lazy view, unless the weight has other users. Ranks and dims that
    the text leaves out are inferred.

    The local rules keep every bit, so `x + 0.0`, which changes `-0.0`, stays. Merging all-reduces
    changes the order of a sum.
    """

    name = "canonicalize"
    is_local = True

    def run(self, graph: GraphOp, session: Session) -> None:
        tidy(graph)
        while apply_rules(CANONICAL_RULES, graph, session.rules) and tidy(graph):
            pass


def tidy(graph: GraphOp) -> bool:
    """Fold, merge and remove ops. Returns whether anything changed."""
    ops, known = list(walk(graph.block)), set(input_symbols(graph))
    for op in ops:
        _fold(op, known)
    merge_duplicates(graph.block)
    remove_dead(graph)
    return any(op.parent is None for op in ops)


def _fold(op: Op, known_symbols: set[str]) -> None:
    if op.parent is None:
        return
    for value in op.results:
        if (kind := type_of(value)).sharding:
            return
        if kind.has_gaps:
            fill_gaps(value, op)
    values = fold(op)
    if values is None:
        return
    # The op's type may be the only place where a size has its name.
    kept = {name for value in values for size in stated_dims(value) for name in symbols(size)}
    if not set(used_symbols(op)) <= known_symbols | kept:
        return
    made = [new for value in values if value not in op.operands and (new := producer(value))]
    replace(op, values)
    for new in dict.fromkeys(made):
        _fold(new, known_symbols)
