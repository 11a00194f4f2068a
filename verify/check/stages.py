"""Walks each stage of a plan from its inputs to its outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Final

import onnx

from ...base.errors import BAD_DATA, Place
from ...runtime.interface import Port
from ...runtime.plan import Plan
from ...runtime.stages import Routes
from .constants import Weights, record_of
from .findings import Fault, Outcome, PlanFault, undecided
from .ports import as_planned, check_output, check_passed
from .shapes import declared
from .sizes import Mismatch, Samples
from .values import Value
from .walk import Diverged, Walk

_MOST_ATTEMPTS: Final = 8


@dataclass(frozen=True)
class Stages:
    plan: Plan
    models: Sequence[onnx.ModelProto]
    routes: Routes

    def check(self, supply: Callable[[], Iterator[int]]) -> Outcome:
        """Symbols that turn out to stand for one size are given it, and the walk begins again."""
        fixed: dict[str, int] = {}
        message = "no sizes were found for the inputs that the graphs accept"
        for _ in range(_MOST_ATTEMPTS):
            samples = Samples(supply(), fixed)
            try:
                return self._walk(samples)
            except Mismatch as mismatch:
                name = [name for name, size in samples.sizes.items() if size in mismatch.sizes][-1]
                [size] = {*mismatch.sizes} - {samples.sizes[name]}
                fixed = samples.sizes | {name: size}
            except BAD_DATA as error:
                message = (
                    f"the graphs are not as the check expects ({type(error).__name__}: {error})"
                )
                break
        return Outcome(len(self.models), doubts=[undecided(message, Place(str(self.plan.path)))])

    def _walk(self, samples: Samples) -> Outcome:
        models, passed = self.models, dict[str, Value]()
        outcome = Outcome(len(models))
        is_recorded = any(record_of(each) for model in models for each in model.graph.initializer)
        for members in self.plan.stages:
            opsets = {each.domain: each.version for each in models[members[0]].opset_import}
            weights = Weights(is_recorded)
            walk = Walk(self.plan, members, opsets, weights, samples)
            try:
                self._walk_stage(walk, passed)
            except PlanFault as fault:
                doubts = [*outcome.doubts, *walk.doubts.values()]
                if isinstance(fault, Diverged) or not doubts:
                    raise
                # It may only follow from what could not be followed.
                return Outcome(len(models), doubts=[*doubts, undecided(fault.message, fault.place)])
            for name, missing, has_copies in weights.gaps():
                with walk.at(name) as doubts:
                    if has_copies:
                        message = f"and the others hold one part twice, and none holds {missing}"
                        raise Fault(message, certain=False)
                    doubts.append(f"no rank holds {missing} of it, which the model may not need")
            outcome.add(Outcome(0, len(walk.collectives), weights.count, [*walk.doubts.values()]))
        return outcome

    def _walk_stage(self, walk: Walk, passed: dict[str, Value]) -> None:
        """`passed` has what earlier stages return, and gains this one's."""
        plan, members, inputs = self.plan, walk.members, list[Value]()
        graphs = [self.models[member].graph for member in members]
        for ports in zip(*(map(Port.of, graph.input) for graph in graphs), strict=True):
            with walk.at(name := ports[0].name):
                if name in passed:
                    inputs.append(check_passed(passed[name], ports))
                else:
                    kind = declared(ports, walk.samples, is_input=True)
                    inputs.append(as_planned(plan, members, name, kind))
        outputs = zip(*(map(Port.of, graph.output) for graph in graphs), strict=True)
        for ports, value in zip(outputs, walk.graphs(graphs, inputs), strict=True):
            passed[name := ports[0].name] = value
            if name in self.routes.interface.outputs:
                with walk.at(name, [name]) as doubts:
                    planned = as_planned(plan, members, name, declared(ports, walk.samples))
                    check_output(value, planned, doubts)
