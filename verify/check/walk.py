"""Walks the graphs of a stage's ranks in step, and applies the rules to each node."""

from __future__ import annotations

import re
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Final

import onnx

from ...base.dtypes import DType
from ...base.errors import BAD_DATA, Diagnostic, MeshwrightError, Place
from ...base.parts import Classes, classes_of
from ...runtime.collectives import Collective
from ...runtime.model import attributes, label
from ...runtime.plan import Plan
from .collectives import exchange
from .constants import Weights
from .control import CONTROL
from .findings import Fault, PlanFault, undecided
from .rules import RULES
from .rules.described import described_rule
from .scope import RankScope, Scope
from .shapes import declared, infer
from .sizes import Mismatch, Samples
from .step import Step
from .terms import as_own, opaque
from .values import Value, implies

Nodes = Sequence[onnx.NodeProto]
_COUNTS: Final = re.compile(r"K|N|group|(\w+_)?num_\w+")
"""The attributes that may differ between ranks."""


class Diverged(PlanFault):
    """The ranks do not run one program."""


class Walk:
    def __init__(
        self,
        plan: Plan,
        members: Sequence[int],
        opsets: Mapping[str, int],
        weights: Weights,
        samples: Samples,
    ) -> None:
        self.plan, self.members, self.opsets, self.samples = plan, members, opsets, samples
        self.scope = Scope(len(members), weights)
        self.doubts: dict[str, Diagnostic] = {}
        self.collectives: set[str] = set()
        self.guards: list[Classes] = []
        """How the conditions differ between the ranks, under which the graph in hand runs."""
        self._producers: dict[str, onnx.NodeProto] = {}
        self._memory: dict[object, Sequence[Value]] = {}
        """The results of each node that has been met, since layers repeat."""

    @contextmanager
    def at(self, place: str, reads: Sequence[str] = ()) -> Generator[list[str]]:
        """Give faults and doubts the place at which they were found."""
        doubts: list[str] = []
        try:
            yield doubts
        except Fault as fault:
            message = f"rank {self.members[fault.rank]} {fault.message}{self._origin(reads)}"
            file = str(self.plan.ranks[self.members[fault.rank]])
            raise PlanFault(message, Place(file, node=place), certain=fault.certain) from None
        finally:
            for text in doubts:
                where = Place(str(self.plan.ranks[self.members[0]]), node=place)
                self.doubts.setdefault(text, undecided(text, where))

    def _origin(self, names: Sequence[str]) -> str:
        """Where the sum begins that one of these values is a term of."""
        node, values = None, self.scope.values
        while pending := [n for n in names if n in values and n in self._producers]:
            terms = (name for name in pending if values[name].partial or values[name].looked_up)
            if (earlier := self._producers.get(next(terms, ""))) is None:
                break
            node, names = earlier, earlier.input
        return f" (the sum begins at {label(node)})" if node else ""

    def graphs(self, graphs: Sequence[onnx.GraphProto], inputs: Sequence[Value]) -> list[Value]:
        """The outputs of a graph, of which each rank has its version."""
        scope = self.scope
        for rank, graph in zip(scope.ranks, graphs, strict=True):
            rank.enter(graph)
        for port, value in zip(graphs[0].input, inputs, strict=True):
            scope.define(port.name, value)
        for nodes in self._in_step(graphs):
            node = nodes[0]
            with self.at(label(node), node.input) as doubts:
                names = zip(*(each.input for each in nodes), strict=True)
                results = self._run(nodes, [scope.read(each, doubts) for each in names], doubts)
            for name, value in zip(node.output, results, strict=False):
                scope.define(name, value)
                self._producers[name] = node
        outputs: list[Value] = []
        for ports in zip(*(graph.output for graph in graphs), strict=True):
            with self.at(ports[0].name) as doubts:
                outputs += filter(None, [scope.read(tuple(p.name for p in ports), doubts)])
        return outputs

    def _in_step(self, graphs: Sequence[onnx.GraphProto]) -> Iterator[Nodes]:
        streams = [*map(RankScope.shared_nodes, self.scope.ranks, graphs)]
        while any(nodes := [next(stream, None) for stream in streams]):
            forms = classes_of(n and (n.op_type, n.domain, len(n.input), *n.output) for n in nodes)
            if any(forms):
                raise self._diverged(nodes, forms)
            yield [node for node in nodes if node]

    def _diverged(self, nodes: Sequence[onnx.NodeProto | None], forms: Classes) -> Diverged:
        """The odd one out is the last of the ranks that are fewest."""
        odd = min(reversed(range(len(forms))), key=lambda rank: forms.count(forms[rank]))
        usual = max(
            range(len(forms)), key=lambda r: (forms[r] != forms[odd], forms.count(forms[r]))
        )
        mine, theirs = (
            f"{n.op_type} {label(n)}" if (n := nodes[r]) else "nothing" for r in (odd, usual)
        )
        message = (
            f"rank {self.members[odd]} runs {mine}, where rank {self.members[usual]} runs {theirs}"
        )
        node = nodes[odd] or nodes[usual]
        place = Place(str(self.plan.ranks[self.members[odd]]), node=node and label(node))
        return Diverged(message, place, certain=False)

    def _run(self, nodes: Nodes, inputs: list[Value | None], doubts: list[str]) -> Sequence[Value]:
        node = nodes[0]
        kind = f"{node.domain}::" * bool(node.domain) + node.op_type
        if kind in CONTROL:
            step = Step(kind, [*map(attributes, nodes)], inputs, [], doubts)
            return CONTROL[kind](self, step)
        alike = all(each.attribute == node.attribute for each in nodes[1:])
        texts = [
            a.SerializeToString() for each in nodes[: 1 if alike else None] for a in each.attribute
        ]
        stated = node.domain and [self._stated(name) for name in node.output]
        key = (kind, *texts, len(node.output), *inputs, *stated, *self.guards)
        if kind == "trt::DistCollective":
            self.collectives.add(node.output[0])
        if (results := self._memory.get(key)) is None:
            every = [attributes(node)] * len(nodes) if alike else [*map(attributes, nodes)]
            step = Step(node.op_type, every, inputs, self._types(nodes, inputs), doubts)
            results = self._apply(kind, step, nodes)
            if self.plan.trains:  # A replica may use or keep the sums over its own rows.
                results = [*map(as_own, results)]
            self._memory[key] = results
        return results

    def _stated(self, name: str) -> Value | None:
        ports = self.scope.ports(name)
        return declared(ports, self.samples) if ports else None

    def _types(self, nodes: Nodes, inputs: Sequence[Value | None]) -> list[Value]:
        try:
            types = infer(nodes, inputs, self.opsets)
        except Mismatch as mismatch:
            if not self.guards and {*mismatch.sizes} & {*self.samples.sizes.values()}:
                raise
            types = [Value.whole(DType.UNKNOWN, None)]
        return [
            kind if kind.sizes is not None else self._stated(name) or kind
            for name, kind in zip(nodes[0].output, types, strict=True)
        ]

    def _apply(self, kind: str, step: Step, nodes: Nodes) -> Sequence[Value]:
        if kind == "trt::DistCollective":
            return [exchange(step, self._calls(nodes))]
        for rank, own in enumerate(step.attributes):
            for name in own.keys() | step.attributes[0].keys():
                if own.get(name) != step.attr(name) and not _COUNTS.fullmatch(name):
                    message = f"has {name}={own.get(name)}, but the first rank {step.attr(name)}"
                    raise Fault(message, rank, certain=False)
        results = [each for name, each in zip(nodes[0].output, step.results, strict=True) if name]
        if (rule := RULES.get(kind) or described_rule(kind)) is None:
            return opaque(step, f"{kind} is not an op that the check knows")
        is_typed = "Sequence" in kind or all(value.sizes is not None for value in results)
        if not is_typed or any(value.sizes is None for value in step.operands.values()):
            return opaque(step, "its shapes are not known")
        try:
            return rule(step)
        except BAD_DATA:
            return opaque(step, "its operands have shapes that the check does not expect")

    def _calls(self, nodes: Nodes) -> list[Collective]:
        calls: list[Collective] = []
        for position, (member, node) in enumerate(zip(self.members, nodes, strict=True)):
            try:
                call = Collective.of(node, member, self.plan.communicator(member))
            except MeshwrightError as error:
                raise Fault(f"cannot run it: {error.message}", position) from None
            calls.append(replace(call, group=tuple(map(self.members.index, call.group))))
        groups = classes_of(frozenset(call.group) for call in calls)
        if not all(implies(groups, guard) for guard in self.guards):
            message = "reaches it under a condition that may differ between the ranks, which hang"
            raise Fault(message, certain=False)
        return calls
