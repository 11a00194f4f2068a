"""Finds an attention's operands, which hints refer to by the name of its query."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Final

from xdsl.ir import SSAValue

from ....ir.op import Op
from ....ir.query import users
from ....ir.types import stated_dims
from ...analysis.graph_facts import GraphFacts

_FARTHEST: Final = 16
"""How many scalings, masks and casts may lie between the ops of one attention."""


@dataclass(frozen=True)
class Core:
    """An Attention op, or the two matmuls around a Softmax."""

    scores: Op
    softmax: Op
    context: Op

    @property
    def is_fused(self) -> bool:
        return self.scores is self.context

    @property
    def is_causal(self) -> bool:
        return self.is_fused and bool(self.scores.attr("is_causal"))

    @property
    def key_rank(self) -> int:
        return len(stated_dims(self.scores.operands[1]))

    @property
    def key_axis(self) -> int:
        """The sequence axis of K, which a MatMul takes transposed."""
        return self.key_rank - (2 if self.is_fused else 1)

    @property
    def key(self) -> tuple[Op, int]:
        return self.scores, 1

    @property
    def value(self) -> tuple[Op, int]:
        return self.context, 2 if self.is_fused else 1


def _next(facts: GraphFacts, value: SSAValue, kinds: tuple[str, ...]) -> Op | None:
    """The nearest op of these kinds whose first operand comes from `value` past no matmul."""
    level = [value]
    for _ in range(_FARTHEST):
        readers = [(op, value) for value in level for op in users(value) if op in facts.order]
        for op, read in sorted(readers, key=lambda pair: facts.order[pair[0]]):
            if op.kind in kinds and op.operands[0] is read and op not in facts.weight_index:
                return op
        maps = {op: facts.factors(op) for op, _ in readers if op.kind != "Attention"}
        level = [op.results[0] for op, factors in maps.items() if factors and not factors.is_matmul]
    return None


def find_core(facts: GraphFacts, query: SSAValue) -> Core | None:
    scores = _next(facts, query, ("MatMul", "Attention"))
    if scores is None or scores.kind == "Attention":
        return scores and Core(scores, scores, scores)
    softmax = _next(facts, scores.results[0], ("Softmax",))
    context = softmax and _next(facts, softmax.results[0], ("MatMul",))
    return Core(scores, softmax, context) if softmax and context else None
