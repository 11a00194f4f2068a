"""Stage 2: from annotations, decide every op's division and write it into the types.

An op that reads an annotation follows it. Then needs flow backwards: a value is held as the union
of what its readers need, which costs no communication. What is held flows forwards into the ops
that are still undecided, and needs flow back once more. Wherever a reader's need differs from what
is held, a `collective.shard` op is left for the next stage.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from xdsl.ir import SSAValue

from ...base.errors import MeshwrightError
from ...dialects.collective.ops import ShardOp
from ...ir.builder import Builder
from ...ir.core_ops import ConstantOp
from ...ir.declined import Declined
from ...ir.edit import redirect, replace
from ...ir.factors import Role
from ...ir.graph import GraphOp, ReturnOp
from ...ir.names import name_of, set_name
from ...ir.op import Op
from ...ir.query import producer
from ...ir.sharding import Sharding
from ...ir.types import NONE, TensorType, shape_of, tensor, type_of
from ...ir.xdsl_internals import set_type
from ...rewrite.passes import Session
from ..analysis.cuts import Cuts, contains, differs_by_rank, union
from ..analysis.division import LOCAL_ROLES, Division, narrowed
from ..analysis.graph_facts import GraphFacts, elements
from . import local_ops as _local_ops  # noqa: F401  # pyright: ignore[reportUnusedImport]
from .annotations import annotation_of, can_leave_divided, describe, is_annotation, requested


@dataclass(frozen=True)
class Policy:
    """What differs between kinds of parallelism after the seeds are chosen."""

    roles: frozenset[Role]
    """The factors that a division may flow forwards into."""
    needs_first: bool
    """Whether needs flow backwards before what is held flows forwards."""
    expects_gathers: bool
    """Whether an op may gather one annotated operand to suit another, as attention does keys."""
    divide_interface: bool
    """Whether graph inputs and outputs may be held in parts."""


def check_annotations(graph: GraphOp, mesh_axis: str, policy: Policy) -> None:
    """Raise if two annotations ask for divisions that one op cannot both follow."""
    if any(is_annotation(op, mesh_axis) for op in graph.ops):
        _Propagation(GraphFacts(graph, mesh_axis), policy).anchor(strict=True)


def propagate(graph: GraphOp, mesh_axis: str, policy: Policy, session: Session) -> None:
    state = _Propagation(GraphFacts(graph, mesh_axis), policy)
    state.anchor()
    if policy.needs_first:
        state.backward()
    state.forward()
    state.gather_early()
    state.backward()
    state.report(session)
    state.write()


class _Propagation:
    def __init__(self, facts: GraphFacts, policy: Policy) -> None:
        self.facts, self.policy = facts, policy
        self.axis, self.ranks = facts.mesh_axis, facts.ranks
        self.divisions: dict[Op, Division] = {}
        self.held: dict[SSAValue, Cuts] = {}
        self.blocked: dict[Op, Declined] = {}
        self.annotations = {
            op: requested(op, self.ranks) for op in facts.ops if is_annotation(op, self.axis)
        }
        self.held.update((op.results[0], cuts) for op, cuts in self.annotations.items() if cuts)
        self.anchored: set[Op] = set()

    def undecided(self, op: Op) -> bool:
        return op not in self.divisions and op not in self.annotations and bool(op.results)

    def decide(self, division: Division) -> None:
        self.divisions[division.op] = division
        self.blocked.pop(division.op, None)
        given = zip(division.op.results, division.gives, strict=True)
        self.held.update((result, cuts) for result, cuts in given if cuts)

    def need(self, op: Op, index: int, value: SSAValue) -> Cuts:
        if op in self.divisions:
            return self.divisions[op].needs[index]
        if op in self.annotations:
            return self.annotations[op]
        if op is self.facts.graph.terminator and isinstance(op, ReturnOp):
            cuts = self.held.get(value, ()) if annotation_of(value, self.axis) else ()
            free = op.names[index] not in self.facts.graph.split
            return cuts if self.policy.divide_interface and free and can_leave_divided(cuts) else ()
        return ()

    def demand(self, value: SSAValue) -> Cuts:
        """What each rank must hold of `value` for its readers."""
        reads = list(self.facts.reads(value))
        needs = [self.need(op, index, value) for op, index in reads]
        axes = {axis for need in needs for axis, _ in need}
        if not axes:
            return ()
        total = union(
            self.tighten(*read, need, axes) for need, read in zip(needs, reads, strict=True)
        )
        return total if differs_by_rank(total) else ()

    def tighten(self, op: Op, index: int, need: Cuts, axes: Collection[int]) -> Cuts:
        """Leave out what the op does not read, on those of `axes` that it does not divide."""
        if len(need) >= len(axes) and all(axis in dict(need) for axis in axes):
            return need
        least = narrowed(op, self.facts.factors(op), self.ranks, index)
        return tuple(sorted(({a: cut for a, cut in least if a in axes} | dict(need)).items()))

    def follow(self, op: Op, indices: list[int]) -> int | None:
        """Divide `op` as one of these operands allows, and return that operand's index."""
        inputs = [(index, value) for index in indices if (value := op.input(index)) is not None]
        factors = self.facts.factors(op)
        if factors is not None and not factors.is_matmul:
            inputs.sort(key=lambda pair: -elements(pair[1]))
        for index, value in inputs:
            try:
                found = self.facts.push(op, index, self.held[value], self.policy.roles)
            except Declined as error:
                self.blocked.setdefault(op, error)
                continue
            # A value cut on two axes cannot be gathered again, so only needs may create one.
            if found.parts and all(len(g) <= len(self.held[value]) for g in found.gives):
                self.decide(found)
                return index
        return None

    def anchor(self, *, strict: bool = False) -> None:
        for op in filter(self.undecided, self.facts.ops):
            notes = {i: annotation_of(value, self.axis) for i, value in enumerate(op.inputs)}
            divided = {i: note for i, note in notes.items() if note and self.annotations[note]}
            chosen = self.follow(op, list(divided)) if divided else None
            if chosen is None:
                continue
            self.anchored.add(op)
            for index, note in divided.items() if strict else ():
                need = self.divisions[op].needs[index]
                gathered = self.policy.expects_gathers and not need
                if not gathered and not contains(self.annotations[note], need):
                    sides = f"{describe(divided[chosen])}, but {describe(note)}"
                    raise MeshwrightError(f"annotations contradict at {op.kind}: {sides}", op.place)

    def forward(self) -> None:
        for op in filter(self.undecided, self.facts.ops):
            if indices := [i for i, value in enumerate(op.inputs) if value in self.held]:
                self.follow(op, indices)

    def backward(self) -> None:
        for op in filter(self.undecided, reversed(self.facts.ops)):
            wanted = {i: self.demand(r) for i, r in enumerate(op.results) if r.first_use}
            if not any(wanted.values()):
                continue
            if isinstance(op, ConstantOp):
                self.store(op.results[0], wanted[0])
                continue
            try:
                self.decide(self.facts.pull(op, wanted, LOCAL_ROLES))
            except Declined:
                continue  # The op runs whole, and each rank takes its part of the result.
        taken = self.facts.graph.split
        for value in self.facts.graph.block.args if self.policy.divide_interface else ():
            if name_of(value) not in taken and can_leave_divided(cuts := self.demand(value)):
                self.store(value, cuts)

    def store(self, value: SSAValue, cuts: Cuts) -> None:
        """Keep only a part of a weight or input on each rank, where the part is static."""
        shape = shape_of(value) or ()
        if all(cut.element_ranges() is not None and cut.size == shape[a] for a, cut in cuts):
            self.held[value] = cuts

    def gather_early(self) -> None:
        """Gather before an op that only rearranges or repeats, if its result is gathered anyway."""
        for op in reversed(self.facts.ops):
            division = self.divisions.get(op)
            if division is None or op in self.anchored or len(op.results) != 1:
                continue
            [result], sources = op.results, [v for v in op.operands if v in self.held]
            if (
                not division.factors.linear
                or division.factors.is_matmul
                or not division.roles <= LOCAL_ROLES
            ):
                continue
            needed = any(self.need(user, i, result) for user, i in self.facts.reads(result))
            if not needed and len(sources) == 1 and elements(sources[0]) <= elements(result):
                del self.divisions[op]
                self.held.pop(result, None)

    def report(self, session: Session) -> None:
        for op, error in self.blocked.items():
            appends = op.kind == "Concat" and any(producer(v) is None for v in op.operands)
            if not (appends and self.policy.expects_gathers):  # New keys joining a cache.
                session.remark(op, f"its input is gathered: {op.kind} {error.reason}")

    def write(self) -> None:
        edits = [
            (op, index, value, need)
            for value in (*self.facts.graph.block.args, *self.results())
            for op, index in self.facts.reads(value)
            if (need := self.final_need(op, index, value)) != self.held.get(value, ())
        ]
        for value, cuts in self.held.items():
            set_type(value, self.typed(value, cuts))
        moved: dict[tuple[SSAValue, Cuts], SSAValue] = {}
        for op, index, value, need in edits:
            if (value, need) not in moved:
                moved[value, need] = self.move(Builder.after(value), value, need)
            op.set_inputs(
                [moved[value, need] if i == index else v for i, v in enumerate(op.inputs)]
            )
        for division in self.divisions.values():
            if division.partial:
                self.complete(division)
        for op in self.annotations:
            replace(op, op.operands)

    def results(self) -> list[SSAValue]:
        return [result for op in self.facts.ops for result in op.results]

    def final_need(self, op: Op, index: int, value: SSAValue) -> Cuts:
        need, held = self.need(op, index, value), self.held.get(value, ())
        tight = self.tighten(op, index, need, [axis for axis, _ in held])
        return tight if contains(held, tight) else need

    def typed(self, value: SSAValue, cuts: Cuts, partial: str | None = None) -> TensorType:
        sharding = Sharding(self.axis, cuts, partial) if cuts or partial else None
        return tensor(type_of(value).dtype, shape_of(value), sharding)

    def move(self, builder: Builder, value: SSAValue, need: Cuts) -> SSAValue:
        attributes = {"over": self.axis, "sharding": Sharding(self.axis, need)}
        op = builder.create(ShardOp.name, [value], attributes, [self.typed(value, need)])
        return op.results[0]

    def complete(self, division: Division) -> None:
        """Follow a partial result with its reduction, and only then with the op's bias."""
        op, factors = division.op, division.factors
        for result in (result for result in op.results if result.type != NONE):
            uses, name, builder = list(result.uses), name_of(result), Builder.after(result)
            total = self.move(builder, result, ())
            set_type(result, self.typed(result, (), division.partial))
            if factors.bias is not None and (bias := op.input(factors.bias)) is not None:
                op.set_inputs([None if i == factors.bias else v for i, v in enumerate(op.inputs)])
                if factors.bias_scale != 1:
                    bias = builder.op("Mul", bias, builder.like(factors.bias_scale, bias))
                total = builder.op("Add", total, bias) if factors.bias_scale else total
            redirect(uses, total)
            set_name(total, name)
            set_name(result, name and f"{name}.partial")
