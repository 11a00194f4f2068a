"""Finds the sequence in each op without names: it is the dim that queries run along."""

from __future__ import annotations

from contextlib import suppress

from xdsl.ir import OpResult, SSAValue

from ...dialects.collective.ops import ShardOp
from ...dialects.tensor.grouped import RoutedMatMulOp
from ...dialects.tensor.routing import REGROUPINGS
from ...dialects.tensor.standard import AttentionOp
from ...ir.declined import Declined
from ...ir.op import Op
from ...ir.query import known_shape, origin_of, producer, users
from ...ir.sharding import Cut
from ...ir.types import shape_of, stated_dims
from ..analysis.cuts import Cuts, can_gather
from ..analysis.division import LOCAL_ROLES, Division
from ..analysis.worklist import Worklist
from .annotations import annotation_of, annotations_in, is_annotation, open_axis, requested
from .axis_facts import AxisFacts


def even_cuts(value: SSAValue, axis: int, ranks: int, *, zigzag: bool = False) -> Cuts:
    """Equal parts along an axis of `value`; whole if it is too short or its size is unknown."""
    shape = known_shape(value)
    size = shape[axis]
    if size is None or (isinstance(size, int) and size < ranks):
        return ()
    return ((axis % len(shape), (Cut.zigzag if zigzag else Cut.even)(ranks, size)),)


def has_queries(facts: AxisFacts, op: Op) -> bool:
    """Whether the first operand is an Attention's queries, or the scores in a Softmax over keys."""
    if op.kind not in ("Attention", "Softmax") or (shape := shape_of(op.operands[0])) is None:
        return False
    rank = len(shape)
    # A matrix of probabilities is more often a classifier's or a router's, which weighs no values.
    readers = (user for user in users(op.results[0]) if user not in facts.weight_index)
    if rank < 2 or (rank == 2 and not any(user.kind == "MatMul" for user in readers)):
        return False
    return isinstance(op, AttentionOp) or op.attr("axis") % rank == rank - 1


def is_arranged(op: Op, mesh_axis: str) -> bool:
    """Whether annotations give the exact parts of an Attention's queries, keys and values."""
    notes = (annotation_of(value, mesh_axis) for value in op.operands[:3])
    return isinstance(op, AttentionOp) and all(note and note.sharding for note in notes)


def zigzag_for(note: ShardOp, ranks: int) -> Cuts:
    """The zigzag for an annotation that names only an axis, or else what it asks for."""
    cuts, axis = requested(note, ranks), open_axis(note)
    return cuts if axis is None else even_cuts(note.x, axis, ranks, zigzag=True)


def find_sequence(
    facts: AxisFacts, *, zigzag: bool = False, annotated: bool = True
) -> dict[Op, Division]:
    """The ops that can work on a part of the sequence, each with its division.

    Unless `annotated`, the graph's annotations are about something else, and are passed through.
    """
    axis = facts.mesh_axis if annotated else ""
    flood = _Flood(facts, axis)

    def enter(op: Op, index: int) -> None:
        flood.enter(op, index, even_cuts(op.operands[index], -2, facts.ranks, zigzag=zigzag))

    for note in annotations_in(facts.graph, axis):
        # An attention's own arrangement may be by heads, which says nothing about the sequence.
        leads = not any(is_arranged(op, axis) for op in users(note.y))
        if (cuts := (zigzag_for if zigzag else requested)(note, facts.ranks)) and leads:
            flood.held(note.y, cuts)
            flood.behind.put((note.x, cuts))
    flood.run()
    for op in (op for op in facts.ops if has_queries(facts, op)):
        enter(op, 0)
    flood.run()
    # What is left has a sequence of its own (cross-attention's keys), or no attention at all.
    least_rank = 3 if flood.divisions else 2
    for op, index in facts.weight_index.items():
        rows = op.operands[1 - index]
        if (router := _router_of(op)) is not None:  # A token's choices must stay together.
            enter(router, 0)
            flood.run()
        if len(known_shape(rows)) >= least_rank:
            enter(op, 1 - index)
            flood.run()
    return flood.divisions


def _router_of(op: Op) -> Op | None:
    """The TopK that chooses the experts of a routed matmul, from a row of scores for each token."""
    if not isinstance(op, RoutedMatMulOp):
        return None
    best = producer(origin_of(op.experts, *REGROUPINGS), "TopK")
    return best if best and len(stated_dims(best.operands[0])) > 1 else None


def held_cuts(value: SSAValue, divisions: dict[Op, Division]) -> Cuts:
    """How `value` is held, given what `find_sequence` found."""
    op = producer(value)
    if op is None or not isinstance(value, OpResult):
        return ()
    if isinstance(op, ShardOp) and op.sharding is not None:
        return op.sharding.cuts
    return divisions[op].gives[value.index] if op in divisions else ()


class _Flood(Worklist[tuple[SSAValue, Cuts]]):
    """Carries a cut both ways through the activations. Each op keeps the first that reaches it."""

    def __init__(self, facts: AxisFacts, annotated_axis: str) -> None:
        super().__init__({})
        self.facts, self.annotated_axis = facts, annotated_axis

    def is_free(self, op: Op) -> bool:
        return op not in self.divisions and not is_annotation(op, self.annotated_axis)

    def enter(self, op: Op, index: int, cuts: Cuts) -> None:
        facts = self.facts
        note = annotation_of(op.input(index), self.annotated_axis)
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
        if division.parts and all(map(can_gather, filter(None, division.needs + division.gives))):
            super().add(division)

    def needed(self, value: SSAValue, cuts: Cuts, reader: Op) -> None:
        if value not in self.facts.static:
            self.behind.put((value, cuts))

    def held(self, value: SSAValue, cuts: Cuts) -> None:
        self.ahead.put((value, cuts))

    def visit_ahead(self, item: tuple[SSAValue, Cuts]) -> None:
        value, cuts = item
        for user, index in self.facts.reads(value):
            self.enter(user, index, cuts)

    def visit_behind(self, item: tuple[SSAValue, Cuts]) -> None:
        facts, (value, cuts) = self.facts, item
        if value in facts.projected:
            self.held(value, cuts)
        else:
            for user, index in facts.reads(value):
                if user in facts.weight_index:
                    self.enter(user, index, cuts)
        if (op := facts.top_producer(value)) is None or not self.is_free(op):
            return
        # Masks and positions run along both queries and keys, so no cut may spread through them.
        if value in facts.projected or ((factors := facts.factors(op)) and factors.is_matmul):
            wanted = {i: cuts for i, result in enumerate(op.results) if result is value}
            with suppress(Declined):
                self.add(facts.pull(op, wanted, LOCAL_ROLES))
