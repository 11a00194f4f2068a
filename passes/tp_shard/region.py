"""A trial of one seed: how far back its division carries without communication."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Final, Literal, TypeAlias

from xdsl.ir import SSAValue

from ...dialects.collective.ops import ShardOp
from ...ir.core_ops import ConstantOp
from ...ir.declined import Declined
from ...ir.factors import Role
from ...ir.op import Op
from ...ir.traits import MovesData
from ..analysis.cuts import Cuts, contains, differs_by_rank, union
from ..analysis.division import ANY_ROLE, LOCAL_ROLES, Division
from ..analysis.graph_facts import elements
from ..analysis.worklist import VisitQueue, Worklist
from ..sharding.annotations import (
    ShardingPlan,
    can_leave_divided,
    describe,
    is_annotation,
    open_axis,
    requested,
)
from ..sharding.axis_facts import AxisFacts

RegionKind: TypeAlias = Literal["block", "embedding", "head", "single", "term", "table"]
"""A single matmul is divided by its columns, and its result gathered at once. So is a table that
is read by position. A term is a matmul whose result is added to a block's, before the all-reduce.
"""

_LONGEST_BRANCH: Final = 12
"""How many ops may lie between a divided value and the statistic that is taken of it."""
_FOR_OTHERS: Final = "is read as much by other blocks"
"""As a modulation is. Dividing one block's piece of it would leave the rest on every rank."""


class RefusedError(Declined):
    """The trial fails outright: it goes against an annotation, or a weight cannot be cut so."""


@dataclass
class Region:
    """A seed op, and the ops before it that can be divided to suit it."""

    facts: AxisFacts
    kind: RegionKind
    seed: Division
    divisions: dict[Op, Division] = field(default_factory=dict[Op, Division])
    anchors: list[Division] = field(default_factory=list[Division])
    """The ops that communicate, and so need an annotation."""
    outputs: dict[tuple[Op, int], Cuts] = field(default_factory=dict[tuple[Op, int], Cuts])
    """What leaves the graph, a branch or a turn of a loop in parts."""
    refined: dict[ShardOp, Cuts] = field(default_factory=dict[ShardOp, Cuts])
    """The exact parts for annotations that name only an axis."""
    stops: list[Declined] = field(default_factory=list[Declined])
    """Where the division ends early: what lies before runs whole, and ranks take their parts."""

    @property
    def matmuls(self) -> list[Op]:
        matmuls = (op for op in self.divisions if op in self.facts.weight_index)
        return sorted(matmuls, key=self.facts.order.__getitem__)

    @property
    def columns(self) -> list[Op]:
        """The weight matmuls whose results are divided."""
        return [op for op in self.matmuls if not self.divisions[op].partial]

    def add_to(self, plan: ShardingPlan) -> None:
        plan.refined |= self.refined
        plan.operands += [(d.op, d.first_divided, d.needs[d.first_divided]) for d in self.anchors]
        plan.operands += [(*read, cuts) for read, cuts in self.outputs.items()]
        if self.kind in ("single", "table"):
            plan.results[self.seed.op.results[0]] = ()


@dataclass
class _Side:
    """The readers of one op's results that do not lead to the seed."""

    divisions: dict[Op, Division] = field(default_factory=dict[Op, Division])
    outputs: dict[tuple[Op, int], SSAValue] = field(default_factory=dict[tuple[Op, int], SSAValue])


class Trial(Worklist[Op]):
    """Grows a region backwards. Ops are visited last first, so all their readers are settled."""

    def __init__(self, region: Region, taken: Collection[Op], *, statistics: bool) -> None:
        super().__init__(region.divisions)
        self.region, self.facts, self.taken = region, region.facts, taken
        self.roles = LOCAL_ROLES | {Role.STATISTIC} if statistics else LOCAL_ROLES

    def grow(self) -> Region:
        self.add(self.region.seed, anchor=True)
        self.run()
        return self.region

    def add(self, division: Division, *, anchor: bool = False) -> None:
        if anchor or not division.roles <= LOCAL_ROLES:
            self.region.anchors.append(division)
        super().add(division)

    def needed(self, value: SSAValue, cuts: Cuts, reader: Op) -> None:
        if value in self.facts.static:
            self.check_weight(value, cuts, essential=reader in self.facts.weight_index)
        elif (source := self.facts.top_producer(value)) is None:
            return
        elif value in self.facts.projected and source not in self.behind.seen:
            self.behind.put(source, -self.facts.order[source])
        elif is_annotation(source, self.facts.mesh_axis):
            self.obey(source, cuts)

    def visit_behind(self, op: Op) -> None:
        try:
            if op not in self.divisions:
                self.divide(op)
        except RefusedError:
            raise
        except Declined as error:
            self.region.stops.append(error)

    def obey(self, annotation: ShardOp, need: Cuts) -> None:
        if [open_axis(annotation)] == [axis for axis, _ in need]:
            refined = self.region.refined
            refined[annotation] = union([need, refined.get(annotation, need)])
        elif not (cuts := requested(annotation, self.facts.ranks)) or not contains(cuts, need):
            raise RefusedError(f"asks for {describe(annotation)}", annotation, final=not cuts)

    def check_weight(self, value: SSAValue, need: Cuts, *, essential: bool) -> None:
        """Follow a need back to the stored constants, through transposes, dequantization..."""
        op = self.facts.top_producer(value)
        if op is None or isinstance(op, ConstantOp):
            return
        if is_annotation(op, self.facts.mesh_axis):
            self.obey(op, need)
        wanted = {index: need for index, result in enumerate(op.results) if result is value}
        try:
            division = self.facts.pull(op, wanted, LOCAL_ROLES)
        except Declined as error:
            if essential:
                raise RefusedError(error.reason, op, final=error.final) from None
            return
        for operand, cuts in zip(op.inputs, division.needs, strict=True):
            if operand is not None and cuts:
                self.check_weight(operand, cuts, essential=essential)

    def divide(self, op: Op) -> None:
        if op in self.taken:
            raise Declined("is already divided in another way", op, final=True)
        side = _Side()
        needs = {i: self.demand(op, result, side) for i, result in enumerate(op.results)}
        wanted = {index: need for index, need in needs.items() if need is not None}
        if is_annotation(op, self.facts.mesh_axis):
            self.obey(op, wanted[0])
        division = self.pull(op, wanted, side)
        given: dict[SSAValue, Cuts] = {}
        for each in (division, *side.divisions.values()):
            given.update(zip(each.op.results, each.gives, strict=True))
        outputs = {read: given[value] for read, value in side.outputs.items() if given[value]}
        if not all(map(can_leave_divided, outputs.values())):
            raise Declined("gives an output that cannot be left in such parts", op)
        self.region.outputs.update(outputs)
        self.divisions.update(side.divisions)
        self.add(division)
        for branch in side.divisions.values():
            self.add(branch, anchor=True)

    def pull(self, op: Op, wanted: dict[int, Cuts], side: _Side) -> Division:
        """Results that only others read stay whole if they can, and else are followed in parts.

        So the text and the image of a joint attention, once split again, each reach their matmul.
        """
        facts = self.facts
        apart = [i for i in wanted if self.divisions.keys().isdisjoint(facts.users(op.results[i]))]
        own = {index: need for index, need in wanted.items() if index not in apart}
        if not apart or not any(own.values()):
            return facts.pull(op, wanted, self.roles)
        division = facts.pull(op, own, self.roles)
        whole = [index for index in apart if not division.gives[index]]
        if op.has_trait(MovesData) and _size(op, whole) >= _size(op, own):
            raise Declined(_FOR_OTHERS, op, final=True)
        for index in (index for index in apart if index not in whole):
            for user, at in facts.reads(op.results[index]):
                if facts.is_exit(user):
                    side.outputs[user, at] = op.results[index]
                elif not self.branch(user, at, division.gives[index], side, _LONGEST_BRANCH):
                    raise Declined("has another result that is needed whole", op, final=True)
        return division

    def demand(self, op: Op, value: SSAValue, side: _Side) -> Cuts | None:
        """What the readers of a result need, or None if it is at most an output of the graph."""
        facts, divisions = self.facts, self.divisions
        inside: list[Cuts] = []
        outside: list[tuple[Op, int]] = []
        for user, index in facts.reads(value):
            if user in divisions:
                inside.append(divisions[user].needs[index])
            elif facts.is_exit(user):
                side.outputs[user, index] = value
            else:
                outside.append((user, index))
        if not any(inside):
            return () if inside or outside else None
        need = own = union(inside)
        for user, index in outside:
            wider = union([need, facts.narrowed(user, index)])
            if differs_by_rank(wider):
                need = wider
            elif not self.branch(user, index, need, side, _LONGEST_BRANCH):
                raise Declined(f"also reads {op.label}, and needs it whole", user, final=True)
        if _covered(need) >= 2 * _covered(own):
            raise Declined(_FOR_OTHERS, op, final=True)
        if not differs_by_rank(need):
            raise Declined("has a result that every rank needs whole", op)
        return need

    def branch(
        self, op: Op, index: int, held: Cuts, side: _Side, depth: int, computed: bool = False
    ) -> bool:
        """Whether another reader can work on the parts: it ends in a sum or in a graph output."""
        facts = self.facts
        if op in side.divisions or op in self.divisions:
            return True
        if op in self.taken or not depth or is_annotation(op, facts.mesh_axis):
            return False
        try:
            division = facts.push(op, index, held, ANY_ROLE)
        except Declined:
            return False
        divided = (v for v, need in zip(op.inputs, division.needs, strict=True) if need)
        if any(v is not op.inputs[index] and v in facts.projected for v in divided):
            return False
        side.divisions[op] = division
        if division.factors.contracts:
            # Only a block's last matmul may join: one that follows arithmetic belongs to the next.
            return bool(division.partial) and not computed
        computed |= division.factors.linear != ((0,),)
        if not division.roles <= LOCAL_ROLES and Role.STATISTIC not in self.roles:
            return False
        for result, cuts in zip(op.results, division.gives, strict=True):
            for user, at in facts.reads(result) if cuts else ():
                if facts.is_exit(user):
                    side.outputs[user, at] = result
                elif not self.branch(user, at, cuts, side, depth - 1, computed):
                    return False
        return True


def _size(op: Op, results: Iterable[int]) -> int:
    return sum(elements(op.results[index]) for index in results)


def _covered(cuts: Cuts) -> float:
    """The fraction of a value that some rank holds."""
    return math.prod(cut.mask.any(axis=0).mean() for _, cut in cuts if cut.parts is not None)


def matmuls_behind(facts: AxisFacts, last: Op) -> list[Op]:
    """The nearest weight matmuls whose results serve only `last`: the rest of its block."""
    inside = {last, facts.graph.terminator, *facts.edges}
    matmuls, queue = list[Op](), VisitQueue[Op]()
    queue.put(last)
    while queue.waiting:
        op = queue.pop()
        if op is not last and not all(inside.issuperset(facts.users(y)) for y in op.results):
            continue
        inside.add(op)
        if op is not last and op in facts.weight_index:
            matmuls.append(op)
            continue
        for source in filter(None, map(facts.top_producer, op.operands)):
            if source.results[0] in facts.projected:
                queue.put(source, -facts.order[source])
    return matmuls[::-1]
