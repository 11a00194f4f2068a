"""Finds the sequence in each op without names: it is the dim that queries run along."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import suppress

from xdsl.ir import OpResult, SSAValue

from ...dialects.collective.ops import ShardOp
from ...ir.declined import Declined
from ...ir.op import Op
from ...ir.query import producer
from ...ir.sharding import Cut
from ...ir.types import shape_of
from ..analysis.cuts import Cuts, can_gather
from ..analysis.division import LOCAL_ROLES, Division
from ..analysis.graph_facts import GraphFacts
from .annotations import annotation_of, is_annotation, requested


def _even(value: SSAValue, axis: int, ranks: int) -> Cuts:
    shape = shape_of(value) or ()
    size = shape[axis] if len(shape) > 1 else None
    if size is None or (isinstance(size, int) and size < ranks):
        return ()
    return ((axis % len(shape), Cut.even(ranks, size)),)


def _queries(facts: GraphFacts) -> Iterator[tuple[Op, int, Cuts]]:
    for op in facts.ops:
        rank = len(shape_of(op.operands[0]) or ()) if op.operands else 0
        over_keys = op.kind == "Softmax" and rank > 2 and op.attr("axis") % rank == rank - 1
        if over_keys or (op.kind == "Attention" and rank):
            yield op, 0, _even(op.operands[0], -2, facts.ranks)


def find_sequence(facts: GraphFacts) -> dict[Op, Division]:
    """The ops that can work on a part of the sequence, each with its division."""
    flood = _Flood(facts)
    notes = [op for op in facts.ops if is_annotation(op, facts.mesh_axis)]
    flood.fixed.update(notes)
    for note in notes:
        if cuts := requested(note, facts.ranks):
            flood.ahead.append((note.results[0], cuts))
            flood.behind.append((note.operands[0], cuts))
    flood.spread()
    for op, index, cuts in _queries(facts):
        flood.enter(op, index, cuts)
    flood.spread()
    # What is left has a sequence of its own (cross-attention's keys), or no attention at all.
    least_rank = 3 if flood.divisions else 2
    for op, index in facts.weight_index.items():
        rows = op.operands[1 - index]
        if len(shape_of(rows) or ()) >= least_rank:
            flood.enter(op, 1 - index, _even(rows, -2, facts.ranks))
            flood.spread()
    return flood.divisions


def held_cuts(value: SSAValue, divisions: dict[Op, Division]) -> Cuts:
    """How `value` is held, given what `find_sequence` found."""
    op = producer(value)
    if op is None or not isinstance(value, OpResult):
        return ()
    if op.name == ShardOp.name and (sharding := op.attr("sharding")) is not None:
        return sharding.cuts
    return divisions[op].gives[value.index] if op in divisions else ()


class _Flood:
    """Carries a cut both ways through the activations. Each op keeps the first that reaches it."""

    def __init__(self, facts: GraphFacts) -> None:
        self.facts = facts
        self.divisions: dict[Op, Division] = {}
        self.fixed: set[Op] = set()
        self.behind: deque[tuple[SSAValue, Cuts]] = deque()
        self.ahead: deque[tuple[SSAValue, Cuts]] = deque()

    def is_free(self, op: Op) -> bool:
        return op not in self.divisions and op not in self.fixed

    def enter(self, op: Op, index: int, cuts: Cuts) -> None:
        facts = self.facts
        note = annotation_of(op.input(index), facts.mesh_axis)
        if not cuts or not self.is_free(op) or (note and not requested(note, facts.ranks)):
            return
        # A mask or a table of positions follows the activations that it meets, and never leads.
        if op.inputs[index] not in facts.projected and not facts.projected.isdisjoint(op.operands):
            return
        with suppress(Declined):
            division = facts.push(op, index, cuts, LOCAL_ROLES)
            by_keys = division.factors.is_matmul and op not in facts.weight_index
            if division.needs[0] or not by_keys:
                self.add(division)

    def add(self, division: Division) -> None:
        every = (*division.needs, *division.gives)
        if not division.parts or not all(can_gather(cuts) for cuts in every if cuts):
            return
        op = division.op
        self.divisions[op] = division
        for value, cuts in zip(op.inputs, division.needs, strict=True):
            if value is not None and cuts and value not in self.facts.static:
                self.behind.append((value, cuts))
        self.ahead.extend(pair for pair in zip(op.results, division.gives, strict=True) if pair[1])

    def spread(self) -> None:
        facts = self.facts
        # Every layer leads back to the same masks and tables, whose readers are tried once.
        offered: set[tuple[SSAValue, Cuts]] = set()
        while self.behind or self.ahead:
            if not self.behind:
                value, cuts = self.ahead.popleft()
                for user, index in facts.reads(value):
                    self.enter(user, index, cuts)
                continue
            value, cuts = self.behind.popleft()
            op = facts.top_producer(value)
            if value in facts.projected:
                self.ahead.append((value, cuts))
            elif (value, cuts) not in offered:
                offered.add((value, cuts))
                for user, index in facts.reads(value):
                    if user in facts.weight_index:
                        self.enter(user, index, cuts)
            if op is not None and self.is_free(op) and not _is_auxiliary(facts, op, value):
                wanted = {i: cuts for i, result in enumerate(op.results) if result is value}
                with suppress(Declined):
                    self.add(facts.pull(op, wanted, LOCAL_ROLES))


def _is_auxiliary(facts: GraphFacts, op: Op, value: SSAValue) -> bool:
    """Masks and positions run along both queries and keys, so no cut may spread through them."""
    factors = facts.factors(op)
    return value not in facts.projected and not (factors and factors.is_matmul)
