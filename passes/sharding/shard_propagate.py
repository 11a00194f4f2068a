"""The `shard-propagate` pass.

A divided dim is `outer * extent * inner`, and each rank holds a list of ranges of the extent.
Moving a division through an op factorises those ranges over the op's row, which fails exactly where
a head or a quantization block would be cut.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from typing import Self

from xdsl.ir import SSAValue

from ...base.errors import MeshwrightError
from ...dialects.collective.ops import FROM_FILE, ShardOp
from ...ir.builder import Builder
from ...ir.core_ops import ConstantOp
from ...ir.declined import Declined
from ...ir.edit import redirect, replace
from ...ir.graph import GraphOp, ReturnOp, sharded_axes, values_of
from ...ir.names import name_of, set_name
from ...ir.op import Op
from ...ir.query import known_shape, users
from ...ir.regions import Edge
from ...ir.traits import MovesData, Unary
from ...ir.types import NONE, type_of
from ...ir.xdsl_internals import set_type
from ...rewrite.passes import Session
from ..analysis.cuts import Cuts, can_gather, contains, differs_by_rank, union
from ..analysis.division import ANY_ROLE, LOCAL_ROLES, Division
from ..analysis.graph_facts import elements
from ..analysis.worklist import Worklist
from .annotations import annotation_of, annotations_in, can_leave_divided, describe, requested
from .axis_facts import AxisFacts
from .imposing import change
from .stage import ShardingStage, held_as, mark_partial


class Policy(Enum):
    """What the seeds divide, which says how a division may spread from them."""

    WEIGHTS = "weights"
    """Storing less is worth communication. Needs flow backwards first, so that weights are
    divided as their readers ask; ops may sum over parts; inputs and outputs may stay in parts."""
    SEQUENCE = "sequence"
    """Ranks work apart. What is held flows forwards first, and only into ops that then need no
    communication; an op may gather an operand, as attention does keys; the interface is whole."""


@dataclass(frozen=True)
class ShardPropagate(ShardingStage):
    """Decides from annotations how every op is divided, and writes that into the types.

    An op that reads an annotation follows it. Needs flow backwards: a value is held as the union of
    what its readers need, which costs no communication. What is held flows forwards into the ops
    that are still undecided. Wherever a reader's need differs from what is held, a
    `collective.shard` op is left for `shard-collectives`.

    Divisions pass into and out of If, Loop and Scan. What a loop carries is first assumed to stay
    in parts. If it would then be sent on every turn it is made whole, and propagation starts
    again, until nothing changes.

    over: the mesh axis; by default that of the annotations.
    policy: spread as tp-shard does (weights) or as cp-shard does (sequence); by default sequence
        over the axis `cp`, and weights over any other.
    """

    name = "shard-propagate"

    policy: Policy | None = None

    def run_over(self, graph: GraphOp, axis: str, session: Session) -> None:
        graph.seeded = None
        if axis in sharded_axes(graph):
            return
        policy = self.policy or (Policy.SEQUENCE if axis == "cp" else Policy.WEIGHTS)
        facts, whole = AxisFacts(graph, axis), set[Op]()
        while costly := (state := _Propagation(facts, policy, whole).spread()).costly_edges():
            whole.update(costly)
        state.report(session)
        state.write()


def check_annotations(graph: GraphOp, mesh_axis: str, policy: Policy) -> None:
    """Raise if two annotations ask for divisions that one op cannot both follow."""
    if annotations_in(graph, mesh_axis):
        _Propagation(AxisFacts(graph, mesh_axis), policy).anchor(strict=True)


def _takes_extreme(op: Op) -> bool:
    """Whether all that comes of the op's operand is its largest or smallest element."""
    while op.has_trait(Unary) and op.results[0].has_one_use():
        [op] = users(op.results[0])
    return op.kind in ("ReduceMax", "ReduceMin") and type_of(op.results[0]).size == 1


class _Propagation(Worklist[Op]):
    """Visits ops in the graph's order, or against it, so that each is decided by all neighbours."""

    def __init__(self, facts: AxisFacts, policy: Policy, whole: Set[Op] = frozenset()) -> None:
        super().__init__({})
        self.whole = whole
        """The edges of loops that are known not to stay in parts."""
        self.facts, self.axis, self.ranks = facts, facts.mesh_axis, facts.ranks
        self.by_weights = policy is Policy.WEIGHTS
        self.cuts: dict[SSAValue, Cuts] = {}
        self.blocked: dict[Op, str] = {}
        self.anchored: set[Op] = set()
        self.annotations: dict[Op, Cuts] = {}
        self.asked: set[SSAValue] = set()
        """The results of annotations, and what regions hand on of them."""
        for op in annotations_in(facts.graph, self.axis):
            cuts = self.annotations[op] = requested(op, self.ranks)
            self.asked.add(op.y)
            if cuts:
                self.needed(op.x, cuts, op)
                self.held(op.y, cuts)

    def spread(self) -> Self:
        self.anchor()
        if self.by_weights:
            self.backward()
        self.run(backward=False)
        self.gather_early()
        self.backward()
        return self

    def costly_edges(self) -> list[Edge]:
        """The values that loops carry in vain: they would be sent on every turn all the same."""
        costly: list[Edge] = []
        for edge in self.facts.edges:
            if edge.is_carried and edge not in self.whole and edge not in self.anchored:
                argument, result = edge.results
                held = self.cuts.get(argument, ())
                is_kept = all(contains(self.cuts.get(v, ()), held) for v in edge.operands[1:])
                is_kept &= self.serves(argument) and (self.serves(result) or can_gather(held))
                costly += [] if is_kept else [edge]
        return costly

    def serves(self, value: SSAValue) -> bool:
        """Whether all readers find what they need of `value` on their own rank."""
        held, reads = self.cuts.get(value, ()), self.facts.reads(value)
        return all(contains(held, self.final_need(*read, value)) for read in reads)

    def needed(self, value: SSAValue, cuts: Cuts, reader: Op) -> None:
        if (op := self.facts.top_producer(value)) is not None:
            self.behind.put(op, -self.facts.order[op])

    def held(self, value: SSAValue, cuts: Cuts) -> None:
        self.cuts[value] = cuts
        for op in self.facts.users(value):
            if op in self.facts.order and self.undecided(op):
                self.ahead.put(op, self.facts.order[op])

    def add(self, division: Division) -> None:
        super().add(division)
        self.blocked.pop(op := division.op, None)
        if isinstance(op, Edge) and not self.asked.isdisjoint(op.operands):
            self.asked.update(op.results)

    def undecided(self, op: Op) -> bool:
        decided = op in self.divisions or op in self.annotations or op in self.whole
        return not decided and bool(op.results)

    def is_hoped(self, op: Op, index: int) -> bool:
        """Whether this is where a turn of a loop ends, and the next may yet take parts."""
        return index == 1 and isinstance(op, Edge) and op.is_carried and self.undecided(op)

    def need(self, op: Op, index: int, value: SSAValue) -> Cuts:
        if op in self.divisions:
            return self.divisions[op].needs[index]
        if op in self.annotations:
            return self.annotations[op]
        if op is self.facts.graph.terminator and isinstance(op, ReturnOp):
            cuts = self.cuts.get(value, ()) if value in self.asked else ()
            free = op.names[index] not in self.facts.graph.split
            return cuts if self.by_weights and free and can_leave_divided(cuts) else ()
        return ()

    def demand(self, value: SSAValue) -> Cuts:
        """What each rank must hold of `value` for its readers."""
        reads = [read for read in self.facts.reads(value) if not self.is_hoped(*read)]
        needs = [self.need(op, index, value) for op, index in reads]
        axes = {axis for need in needs for axis, _ in need}
        if not axes:
            return ()
        if self.by_weights and not all(needs) and value in self.facts.static:
            # A weight's amax can be taken from its parts, so it is no reason to store all of it.
            kept = [i for i, (op, _) in enumerate(reads) if needs[i] or not _takes_extreme(op)]
            reads, needs = [reads[i] for i in kept], [needs[i] for i in kept]
        total = union(
            self.tighten(*read, need, axes) for need, read in zip(needs, reads, strict=True)
        )
        return total if differs_by_rank(total) else ()

    def tighten(self, op: Op, index: int, need: Cuts, axes: Collection[int]) -> Cuts:
        """Leave out what the op does not read, on those of `axes` that it does not divide."""
        if len(need) >= len(axes) and all(axis in dict(need) for axis in axes):
            return need
        least = self.facts.narrowed(op, index)
        return tuple(sorted(({a: cut for a, cut in least if a in axes} | dict(need)).items()))

    def follow(self, op: Op, indices: list[int]) -> int | None:
        """Divide `op` as one of these operands allows, and return that operand's index."""
        inputs = [(index, value) for index in indices if (value := op.input(index)) is not None]
        factors, roles = self.facts.factors(op), ANY_ROLE if self.by_weights else LOCAL_ROLES
        if len(inputs) > 1 and factors is not None and not factors.contracts:
            inputs.sort(key=lambda pair: -elements(pair[1]))
        for index, value in inputs:
            try:
                division = self.facts.push(op, index, self.cuts[value], roles)
            except Declined as error:
                self.blocked.setdefault(op, error.reason)
                continue
            # A value cut on two axes cannot be gathered again, so only needs may create one.
            if division.parts and all(len(g) <= len(self.cuts[value]) for g in division.gives):
                self.add(division)
                return index
        return None

    def anchor(self, *, strict: bool = False) -> None:
        """Divide the ops that read an annotation. So far only they wait ahead."""
        for op in sorted(self.ahead.seen, key=self.facts.order.__getitem__):
            notes = {i: annotation_of(value, self.axis) for i, value in enumerate(op.inputs)}
            divided = {i: note for i, note in notes.items() if note and self.annotations[note]}
            if self.by_weights and self.meets_divided_weight(op, divided):
                del divided[1 - self.facts.weight_index[op]]
            chosen = self.follow(op, list(divided)) if divided else None
            if chosen is None:
                continue
            self.anchored.add(op)
            for index, note in divided.items() if strict else ():
                need = self.divisions[op].needs[index]
                # The pieces of a Concat do not bind each other, and no annotation binds itself.
                gathered = not need and (not self.by_weights or op.has_trait(MovesData))
                is_free = gathered or note is divided[chosen] or isinstance(op, Edge)
                is_free = is_free or (note.node_name or "").startswith(FROM_FILE)
                if not is_free and not contains(self.annotations[note], need):
                    sides = f"{describe(divided[chosen])}, but {describe(note)}"
                    raise MeshwrightError(f"annotations contradict at {op.kind}: {sides}", op.place)

    def meets_divided_weight(self, op: Op, divided: Mapping[int, ShardOp]) -> bool:
        """Whether a matmul's rows and weight are both divided. The rows then give way."""
        weight = self.facts.weight_index.get(op)
        if weight is None or not divided.keys() >= {0, 1}:
            return False
        with suppress(Declined):
            rows = self.annotations[divided[1 - weight]]
            return not self.facts.push(op, 1 - weight, rows, LOCAL_ROLES).needs[weight]
        return False

    def visit_ahead(self, op: Op) -> None:
        if self.undecided(op):
            self.follow(op, [i for i, value in enumerate(op.inputs) if value in self.cuts])

    def visit_behind(self, op: Op) -> None:
        if not self.undecided(op):
            return
        wanted = {i: self.demand(r) for i, r in enumerate(op.results) if r.first_use}
        if isinstance(op, Edge) and op.is_carried:
            # What each turn needs comes first. The last turn's result can be gathered once.
            wanted = dict([pair for pair in wanted.items() if pair[1]][:1])
        if any(wanted.values()) and isinstance(op, ConstantOp):
            self.store(op.y, wanted[0])
        elif any(wanted.values()):
            with suppress(Declined):  # The op runs whole, and each rank takes its part.
                self.add(self.facts.pull(op, wanted, LOCAL_ROLES))

    def backward(self) -> None:
        self.behind.rewind()
        self.run(forward=False)
        taken = self.facts.graph.split
        whole = self.contracted_inputs() if self.by_weights else set[SSAValue]()
        for value in self.facts.graph.block.args if self.by_weights else ():
            is_free = name_of(value) not in taken and value not in whole
            if is_free and can_leave_divided(cuts := self.demand(value)):
                self.store(value, cuts)

    def contracted_inputs(self) -> set[SSAValue]:
        """The inputs that a row-parallel matmul reads with no block before it.

        Unlike caches they belong to no rank's heads, so they stay whole unless they are annotated.
        """
        inputs: set[SSAValue] = set()
        for division in self.divisions.values():
            if division.partial and division.factors.contracts:
                inputs.update(self.inputs_behind(division))
        return {v for v in inputs if not any(op in self.annotations for op in users(v))}

    def inputs_behind(self, last: Division) -> list[SSAValue]:
        """The inputs whose parts reach an op. None count if a matmul's parts reach it too."""
        inputs, todo, seen = list[SSAValue](), [last], set[Op]()
        while todo:
            division = todo.pop()
            for value, need in zip(division.op.inputs, division.needs, strict=False):
                if value is None or not need:
                    continue
                if (op := self.facts.top_producer(value)) is None:
                    inputs.append(value)
                elif op not in seen and (earlier := self.divisions.get(op)):
                    if earlier.factors.contracts:
                        return []
                    seen.add(op)
                    todo.append(earlier)
        return inputs

    def store(self, value: SSAValue, cuts: Cuts) -> None:
        """Keep only a part of a weight or input on each rank, where the part is static."""
        shape = known_shape(value)
        if all(cut.element_ranges() is not None and cut.size == shape[a] for a, cut in cuts):
            self.held(value, cuts)

    def gather_early(self) -> None:
        """Gather before an op that only rearranges or repeats, if its result is gathered anyway."""
        for op in reversed(self.facts.ops):
            division = self.divisions.get(op)
            if division is None or op in self.anchored or len(op.results) != 1:
                continue
            rearranges = bool(division.factors.linear) and not division.factors.is_matmul
            # After an If, what only one branch holds in parts is gathered in that branch.
            rearranges |= isinstance(op, Edge) and len(op.operands) > 1
            if not rearranges or not division.roles <= LOCAL_ROLES:
                continue
            [result], sources = op.results, [v for v in op.operands if v in self.cuts]
            needed = any(self.need(user, i, result) for user, i in self.facts.reads(result))
            if not needed and len(sources) == 1 and elements(sources[0]) <= elements(result):
                del self.divisions[op]
                self.cuts.pop(result, None)

    def report(self, session: Session) -> None:
        # All edges of one op speak as that op.
        blocked = (
            (op.owner if isinstance(op, Edge) else op, why) for op, why in self.blocked.items()
        )
        for op, reason in dict.fromkeys(blocked):
            moves = op.get_trait(MovesData)
            moved = op.operands[: moves.operands] if moves else ()
            # It is no news that what joins a whole input is gathered, or joins into keys.
            reads = self.facts.reads(op.results[0]) if op.kind == "Concat" else []
            are_keys = reads and all(
                index and user in self.divisions and not self.divisions[user].needs[index]
                for user, index in reads
            )
            if self.by_weights or (all(map(self.facts.top_producer, moved)) and not are_keys):
                session.remark(op, f"its input is gathered: {op.kind} {reason}")

    def write(self) -> None:
        edits = [
            (op, index, value, need)
            for value in values_of(self.facts.graph)
            for op, index in self.facts.reads(value)
            if (need := self.final_need(op, index, value)) != self.cuts.get(value, ())
        ]
        for value, cuts in self.cuts.items():
            set_type(value, held_as(value, self.axis, cuts))
        moved: dict[tuple[SSAValue, Cuts], SSAValue] = {}
        for op, index, value, need in edits:
            if (value, need) not in moved:
                moved[value, need] = change(Builder.after(value), value, self.axis, need)
            op.set_input(index, moved[value, need])
        for division in self.divisions.values():
            if division.partial:
                self.complete(division)
        for op in self.annotations:
            replace(op, op.operands)

    def final_need(self, op: Op, index: int, value: SSAValue) -> Cuts:
        need, held = self.need(op, index, value), self.cuts.get(value, ())
        tight = self.tighten(op, index, need, [axis for axis, _ in held])
        return tight if contains(held, tight) else need

    def complete(self, division: Division) -> None:
        """Follow a partial result with its reduction, and only then with the op's bias."""
        op, factors = division.op, division.factors
        for result in (result for result in op.results if result.type != NONE):
            uses, builder = list(result.uses), Builder.after(result)
            total = change(builder, result, self.axis, ())
            if factors.bias is not None and (bias := op.input(factors.bias)) is not None:
                op.set_input(factors.bias, None)
                bias = builder.times(bias, factors.bias_scale)
                if factors.is_convolution:
                    spatial = range(1, len(factors.results[0] or ()) - 1)
                    bias = builder.op("Unsqueeze", bias, list(spatial))
                total = builder.op("Add", total, bias) if factors.bias_scale else total
            redirect(uses, total)
            set_name(total, name_of(result))
            mark_partial(result, self.axis, division.partial)
