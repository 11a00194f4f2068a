"""Finds the ops that a rank can run for its own experts' rows, without hearing from the others."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Set
from dataclasses import dataclass

from xdsl.ir import SSAValue

from ...base.dims import Dim
from ...dialects.tensor.grouped import RoutedMatMulOp
from ...dialects.tensor.routing import REGROUPINGS, is_below
from ...ir.op import Op
from ...ir.query import known_dims, origin_of, producer, users
from ...ir.types import dtype_of, shape_of, stated_dims
from ..analysis.graph_facts import GraphFacts
from ..analysis.rows import row_operands
from ..analysis.worklist import VisitQueue
from ..fuse_experts.numbers import counts_up


@dataclass
class ExpertBlock:
    """The matmuls that share one routing, and the ops that work on their rows."""

    matmuls: list[RoutedMatMulOp]
    ops: dict[Op, list[bool]]
    """In the graph's order, each with which of its inputs have the rows."""

    @property
    def experts(self) -> SSAValue:
        return self.matmuls[0].experts

    @property
    def count(self) -> Dim:
        return known_dims(self.matmuls[0].w)[0]

    @property
    def rows(self) -> Dim:
        return known_dims(self.experts)[0]

    def entries(self) -> list[SSAValue]:
        """The values with rows that the block takes from outside."""
        pairs = (
            pair for op, have in self.ops.items() for pair in zip(op.inputs, have, strict=True)
        )
        return [value for value, has in pairs if value and has and producer(value) not in self.ops]

    def exits(self) -> list[SSAValue]:
        results = (result for op in self.ops for result in op.results)
        return [value for value in results if any(op not in self.ops for op in users(value))]

    def table_of(self, value: SSAValue, facts: GraphFacts) -> SSAValue | None:
        """The weight, such as the biases, of which `value` has the row of each row's expert."""
        pick = _pick_behind(value, facts)
        if pick is None or stated_dims(pick.operands[0])[0] != self.count:
            return None
        experts, indices = (origin_of(v, *REGROUPINGS) for v in (self.experts, pick.operands[1]))
        check = producer(experts, "Gather")
        if check is not None and counts_up(check.operands[0], self.count):
            is_same = indices in (experts, origin_of(check.operands[1], *REGROUPINGS))
        else:
            is_same = indices is experts and is_below(experts, self.count)
        return pick.operands[0] if is_same else None


def _pick_behind(value: SSAValue, facts: GraphFacts) -> Op | None:
    op = producer(origin_of(value, *REGROUPINGS), "Gather", "GatherND")
    if op is None or op.operands[0] not in facts.static or not stated_dims(op.operands[0]):
        return None
    if op.kind == "GatherND":
        return (
            op if stated_dims(op.operands[1])[-1:] == (1,) and not op.attr("batch_dims") else None
        )
    return op if op.attr("axis") == 0 else None


def find_blocks(facts: GraphFacts, differing: Set[SSAValue]) -> list[ExpertBlock]:
    """`differing` has the values that are not the same on all ranks to begin with."""
    routed: dict[object, list[RoutedMatMulOp]] = defaultdict(list)
    for op in facts.ops:
        if isinstance(op, RoutedMatMulOp) and None not in (shape_of(op.experts) or (None,)):
            routed[op.experts, known_dims(op.w)[0]].append(op)
    blocks: list[ExpertBlock] = []
    taken: set[Op] = {op for matmuls in routed.values() for op in matmuls}
    for matmuls in routed.values():
        blocks.append(block := _Growth(matmuls, facts, differing, taken).block())
        taken.update(block.ops)
    return blocks


class _Growth:
    def __init__(
        self,
        matmuls: list[RoutedMatMulOp],
        facts: GraphFacts,
        differing: Set[SSAValue],
        taken: Set[Op],
    ) -> None:
        self.matmuls, self.facts, self.differing, self.taken = matmuls, facts, differing, taken
        self.rows = known_dims(matmuls[0].experts)[0]
        self.ops: dict[Op, list[bool]] = {op: [True, False, True] for op in matmuls}

    def block(self) -> ExpertBlock:
        order, least = self.facts.order, dict(self.ops)
        self._grow(lambda op: order[op] < order[self.matmuls[-1]])
        self._trim(lambda op: True)
        self._grow(self._is_of_the_experts)
        self._trim(self._passes_sums_on)
        block = ExpertBlock(
            self.matmuls, {op: self.ops[op] for op in sorted(self.ops, key=order.__getitem__)}
        )
        can_sum = all(dtype_of(v).is_float and not dtype_of(v).is_narrow for v in block.exits())
        return block if can_sum else ExpertBlock(self.matmuls, least)

    def _grow(self, allows: Callable[[Op], bool]) -> None:
        order, queue = self.facts.order, VisitQueue[Op]()
        for op in self.ops:
            queue.put(op, order[op])
        while queue.waiting:
            op = queue.pop()
            if op not in self.ops:
                if op in self.taken or not allows(op) or (have := self._rows_in(op)) is None:
                    continue
                self.ops[op] = have
            for user in (user for result in op.results for user in users(result) if user in order):
                queue.put(user, order[user])

    def _rows_in(self, op: Op) -> list[bool] | None:
        have = row_operands(op, self.rows)
        for value, has in zip(op.inputs, have or (), strict=False):
            if not has and (producer(value) in self.ops or value in self.differing):
                return None
        return have

    def _trim(self, may_go: Callable[[Op], bool]) -> None:
        """Drop these ops from the block's end."""
        for op in sorted(self.ops, key=self.facts.order.__getitem__, reverse=True):
            is_last = not any(user in self.ops for value in op.results for user in users(value))
            if is_last and not isinstance(op, RoutedMatMulOp) and may_go(op):
                del self.ops[op]

    def _is_of_the_experts(self, op: Op) -> bool:
        """Whether an op after the last matmul reads no other activation, as a bias or norm does."""
        facts = self.facts
        return op not in facts.weight_index and all(
            producer(value) in self.ops or value in facts.static or _pick_behind(value, facts)
            for value in op.operands
        )

    def _passes_sums_on(self, op: Op) -> bool:
        own = tuple(i for i, value in enumerate(op.inputs) if producer(value) in self.ops)
        factors = self.facts.factors(op)
        return op.kind == "Cast" or (factors is not None and own in factors.linear)
