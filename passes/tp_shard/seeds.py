"""Chooses which weights to divide, from dataflow and costs alone.

Each weight matmul is tried with its contraction divided. It becomes a row-parallel seed if that
division carries back to the columns of other weights, so that a whole block costs one all-reduce.
What is left can be divided by itself, at the price of a collective each.

Where several seeds want the same matmuls, the one with the largest part in their joint worth wins.
"""

from __future__ import annotations

from typing import Final

from xdsl.ir import SSAValue

from ...base.amounts import format_bytes
from ...dialects.tensor.grouped import RoutedMatMulOp
from ...dialects.tensor.routing import REGROUPINGS
from ...ir.factors import Role, axes_with
from ...ir.op import Op
from ...ir.query import known_shape, origin_of, users
from ...ir.types import stated_dims
from ..analysis.cost import Cost
from ..analysis.division import layout_at
from ..analysis.graph_facts import elements
from ..sharding.annotations import annotation_of
from ..sharding.axis_facts import AxisFacts
from .region import Region, matmuls_behind
from .search import UNPAIRED, Search
from .worth import NEGLIGIBLE, Offer, by_precedence, needed, negligible, spared_by

_VOCABULARY_OFF: Final = "the option vocabulary is off"


def choose_regions(facts: AxisFacts, *, vocabulary: bool) -> tuple[list[Region], dict[Op, str]]:
    """The regions to divide, and for each matmul or table that stays whole, the reason."""
    chooser = _Chooser(facts, vocabulary)
    chooser.add_vocabulary()
    chooser.add_blocks()
    chooser.drop_negligible()
    chooser.add_terms()
    chooser.add_position_tables()
    chooser.add_singles()
    regions = (offer.region for offer in chooser.offers)
    return sorted(regions, key=lambda region: facts.order[region.seed.op]), chooser.reasons


class _Chooser(Search):
    def __init__(self, facts: AxisFacts, vocabulary: bool) -> None:
        super().__init__(facts)
        self.vocabulary = vocabulary
        self.offers: list[Offer] = []
        """Those that are accepted."""
        self.tables, self.final = _tables(facts), _final_matmuls(facts)
        total = self.costs.of([*self.tables, *facts.weight_index])
        placed = self.costs.of(facts.experts)
        self.stored, self.share = (
            total.stored + placed.stored,
            total.times(1 / facts.ranks) + placed,
        )

    def accept(self, offer: Offer | None) -> None:
        if offer is not None:
            self.offers.append(offer)
            self.taken.update(offer.region.divisions)

    def single(self, op: Op) -> Offer | None:
        if op in self.tables:
            return self.search("embedding", op, 0, self.tables[op])
        return self.columns("head" if op in self.final else "single", op)

    def add_vocabulary(self) -> None:
        """Divide the largest table, and the last matmuls that give a score for each of its rows."""
        largest = max(self.tables, key=lambda op: elements(op.operands[0]), default=None)
        if largest is None:
            return
        table, shape = largest.operands[0], known_shape(largest.operands[0])
        rows, width = shape if self.tables[largest] == [0] else shape[::-1]
        tied = self.costs.weights_behind(table)
        ops = [op for op in self.tables if elements(op.operands[0]) == elements(table)]
        for op in self.final:
            weight = self.facts.weight(op)
            scores = [known_shape(weight)[axis] for axis in self.weight_axes(op)[1]] == [rows]
            if scores and (rows != width or self.costs.weights_behind(weight) == tied):
                ops.append(op)
        for op in ops:
            if self.vocabulary:
                self.accept(self.single(op))
            else:
                self.taken.add(op)
                self.reasons[op] = _VOCABULARY_OFF

    def add_blocks(self) -> None:
        """Try every matmul as a block's last, and again if another block has taken its ops."""
        facts = self.facts
        seeds = [op for op in facts.weight_index if op not in self.taken]
        # A last matmul can also be divided by itself, which lowers the worth of a block with it.
        heads = [self.single(op) for op in self.final if op not in self.taken]
        for offer in by_precedence([*filter(None, [*map(self.block, seeds), *heads])]):
            region = offer.region
            if region.kind != "block" or region.seed.op in self.taken:
                continue
            if not self.taken.isdisjoint(region.divisions):
                offer = self.block(region.seed.op)
            self.accept(offer)
        # Only a matmul with undivided weights behind it is the end of a block that failed.
        for op in (op for op in seeds if op not in self.taken):
            if not self.is_annotated(op) and self.taken.issuperset(matmuls_behind(facts, op)):
                self.reasons[op] = UNPAIRED

    def is_annotated(self, op: Op) -> bool:
        return any(annotation_of(value, self.facts.mesh_axis) for value in op.operands)

    def drop_negligible(self) -> None:
        free = [o for o in self.offers if not any(map(self.is_annotated, o.region.divisions))]
        dropped = set(negligible(free, self.share))
        self.offers = [offer for offer in self.offers if offer not in dropped]
        for offer in dropped:
            self.taken.difference_update(offer.region.divisions)
            self.reasons[offer.region.seed.op] = _too_little(offer)

    def add_terms(self) -> None:
        """Divide the lone matmuls that can share a block's all-reduce, as a shortcut can."""
        seeds = (offer.region.seed for offer in self.offers if offer.region.kind == "block")
        sums = {_sum_with(seed.op) for seed in seeds}
        offers: list[Offer] = []
        for op, index in self.facts.weight_index.items():
            is_lone = op not in self.taken and self.reasons.get(op) == UNPAIRED
            if is_lone and not self.is_annotated(op) and _sum_with(op) in sums:
                offer = self.search("term", op, index, self.weight_axes(op)[0])
                self.reasons[op] = UNPAIRED
                offers += [offer] if offer and len(offer.region.anchors) == 1 else []
        if spared_by(offers) > NEGLIGIBLE * self.share.stored:
            for offer in offers:
                self.accept(offer if self.taken.isdisjoint(offer.region.divisions) else None)

    def add_position_tables(self) -> None:
        """Divide by channel the tables that are sliced or added, where that saves time."""
        facts = self.facts
        for op in facts.order:
            stored = [i for i, value in enumerate(op.operands[:2]) if value in facts.static]
            if not stored or op in self.taken or op in facts.weight_index or op in self.tables:
                continue
            if facts.factors(op) is None:  # As for experts that `ep-shard` has placed.
                continue
            table = op.operands[stored[0]]
            size = sum(weight.nbytes for weight in self.costs.weights_behind(table))
            if Cost(stored=size).seconds() < Cost(calls=1).seconds() or not table.has_one_use():
                continue
            if op.results and op.results[0] not in facts.static and not self.is_annotated(op):
                offer = self.search("table", op, stored[0], [*range(len(stated_dims(table)))][-1:])
                self.accept(offer if offer and offer.worth > 1 else None)

    def add_singles(self) -> None:
        """Divide what is left where that saves time, or where a rank would hold too much."""
        ops = [op for op in (*self.tables, *self.facts.weight_index) if op not in self.taken]
        failed = {op for op in ops if self.reasons.get(op, UNPAIRED) != UNPAIRED}
        failed.update(*(matmuls_behind(self.facts, op) for op in failed - self.tables.keys()))
        for_memory: list[Offer] = []
        for op in ops:
            of_vocabulary = op in self.tables or op in self.final
            if self.is_annotated(op) or (offer := self.single(op)) is None:
                continue
            if of_vocabulary and not self.vocabulary:
                if op not in failed:
                    self.reasons[op] = _VOCABULARY_OFF
            elif offer.worth > 1:
                self.accept(offer)
            elif of_vocabulary or op not in failed:
                for_memory.append(offer)
                if op in self.tables:
                    self.reasons[op] = _too_little(offer)
        for offer in needed(for_memory, self.stored - spared_by(self.offers), self.share):
            self.accept(offer)


def _sum_with(op: Op) -> SSAValue:
    """The end of the additions that alone read the op's result."""
    value = op.results[0]
    while value.has_one_use() and (user := users(value)[0]).kind == "Add":
        value = user.results[0]
    return value


def _too_little(offer: Offer) -> str:
    return f"the {format_bytes(int(offer.saved.stored))} to be saved do not repay a collective"


def _final_matmuls(facts: AxisFacts) -> dict[Op, None]:
    """The weight matmuls that no other matmul follows."""
    before_matmul: set[SSAValue] = set()
    matmuls: dict[Op, None] = {}
    for op in reversed(facts.ops):
        last = before_matmul.isdisjoint(op.results)
        if op in facts.weight_index and last:
            matmuls[op] = None
        if op in facts.weight_index or not last:
            before_matmul.update(op.operands)
    return matmuls


def _tables(facts: AxisFacts) -> dict[Op, list[int]]:
    """The ops that look up an input in a matrix of numbers, each with the axis of the rows."""
    from_inputs = facts.downstream(facts.graph.block.args)
    routed = (op for op in facts.ops if isinstance(op, RoutedMatMulOp))
    experts = {origin_of(op.experts, *REGROUPINGS) for op in routed}
    tables: dict[Op, list[int]] = {}
    for op in (op for op in facts.ops if not from_inputs.isdisjoint(op.operands)):
        table, factors = op.operands[0], facts.factors(op)
        if factors and table in facts.static and len(stated_dims(table)) == 2:
            rows = axes_with(layout_at(factors.operands, 0), Role.LOOKUP)
            ids = origin_of(op.operands[1], *REGROUPINGS) if rows else None
            if rows and ids not in facts.projected and ids not in experts:
                tables[op] = rows
    return tables
