"""Facts about a graph that seeds and propagation look up many times."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from functools import cached_property
from typing import cast

from xdsl.ir import SSAValue

from ...base.dims import estimate
from ...ir.core_ops import ConstantOp
from ...ir.factors import FactorMap, HasFactors, factors_of
from ...ir.graph import GraphOp
from ...ir.op import Op
from ...ir.query import form_of, producer, users
from ...ir.traits import is_repeatable
from ...ir.types import stated_dims, type_of


class GraphFacts:
    """The order, factor maps and weights of a graph's top-level ops, until it is edited."""

    with_convolutions = False
    """Whether convolutions count as weight matmuls. Set it before asking anything."""

    def __init__(self, graph: GraphOp, ops: list[Op] | None = None) -> None:
        self.graph = graph
        self.ops = graph.ops if ops is None else ops
        self.order = {op: index for index, op in enumerate(dict.fromkeys(self.ops))}
        self._factors: dict[Op, FactorMap | None] = {}
        # Layers repeat themselves, so ops of one form share their factor map.
        self._forms: dict[Hashable, FactorMap | None] = {}

    def factors(self, op: Op) -> FactorMap | None:
        """The op's factor map. One that is not among `ops` has none: it runs whole."""
        if op not in self._factors:
            form = form_of(op) if op in self.order and op.has_trait(HasFactors) else None
            if (factors := self._forms.get(form)) is None and form not in self._forms:
                factors = self._forms[form] = None if form is None else factors_of(op)
            self._factors[op] = factors
        return self._factors[op]

    def reads(self, value: SSAValue) -> list[tuple[Op, int]]:
        """Each use of `value`, as an op and an index into its `inputs`."""
        return [(op, i) for op in users(value) for i, read in enumerate(op.inputs) if read is value]

    @cached_property
    def static(self) -> set[SSAValue]:
        """The values computed from constants alone."""
        static: set[SSAValue] = set()
        for op in self.ops:
            derived = static.issuperset(op.operands) and op.operands and is_repeatable(op)
            if derived or isinstance(op, ConstantOp):
                static.update(op.results)
        return static

    @cached_property
    def picked(self) -> set[SSAValue]:
        """The weights that are picked from a stack at run time, as experts are."""
        picked: set[SSAValue] = set()
        for op in self.ops:
            rest = [value for value in op.operands if value not in self.static]
            if rest and (factors := self.factors(op)) is not None and not factors.is_matmul:
                stack = op.operands[0] in self.static and len(stated_dims(op.operands[0])) > 2
                if (stack and op.kind in ("Gather", "GatherND")) or picked.issuperset(rest):
                    picked.update(op.results)
        return picked

    def is_stored(self, value: SSAValue | None) -> bool:
        """Whether a value is a weight, in some form, and no activation."""
        return value in self.static or value in self.picked

    @cached_property
    def weight_index(self) -> dict[Op, int]:
        """Each matrix product of an activation and a weight, with the weight's operand index."""
        matmuls: dict[Op, int] = {}
        for op in self.ops:
            if not op.operands or (op.results and op.results[0] in self.static):
                continue
            factors = self.factors(op)
            if factors and (factors.contracts if self.with_convolutions else factors.is_matmul):
                stored = [self.is_stored(value) for value in op.inputs[:2]]
                if stored.count(True) == 1 and len(stated_dims(op.operands[stored[1]])) > 1:
                    matmuls[op] = int(stored[1])
        return matmuls

    @cached_property
    def projected(self) -> set[SSAValue]:
        """The values downstream of a weight matmul: activations, not masks or positions."""
        return self.downstream(result for op in self.weight_index for result in op.results)

    def downstream(self, sources: Iterable[SSAValue]) -> set[SSAValue]:
        """These values, and all that are computed from them."""
        reached = set(sources)
        for op in self.ops:
            if not reached.isdisjoint(op.operands):
                reached.update(op.results)
        return reached

    def top_producer(self, value: SSAValue) -> Op | None:
        op = producer(value)
        return op if op in self.order else None

    def weight(self, op: Op) -> SSAValue:
        return cast("SSAValue", op.inputs[self.weight_index[op]])


def elements(value: SSAValue) -> int:
    """A typical number of elements, for comparing costs."""
    return estimate(type_of(value).size)
