"""Which stage of a plan takes and returns each tensor, and what passes from one to the next."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..base.conditions import condition_fault, read_condition, read_size
from ..base.wording import some
from .interface import Interface, Port
from .plan import Plan


@dataclass(frozen=True)
class Routes:
    """A plan without stages is one stage, which has all the ports."""

    interface: Interface
    """That of the whole model."""
    takers: Mapping[str, Sequence[int]]
    """The stages that take each input of the model."""
    giver: Mapping[str, int]
    """The stage that returns each output."""
    passed: Sequence[Sequence[str]]
    """What each stage sends to the next, for that one or a later one."""

    @staticmethod
    def of(plan: Plan, stages: Sequence[Interface]) -> Routes:
        inputs: dict[str, Port] = {}
        takers: dict[str, list[int]] = {}
        giver: dict[str, int] = {}
        passed: list[dict[str, None]] = [{} for _ in stages]
        for index, stage in enumerate(stages):
            for name, port in stage.inputs.items():
                if name in giver:
                    for sent in passed[giver[name] : index]:
                        sent[name] = None
                elif inputs.setdefault(name, port) == port:
                    takers.setdefault(name, []).append(index)
                else:
                    raise plan.error(f"stage {index} takes {port}, but another, {inputs[name]}")
            for name in stage.outputs:
                if giver.setdefault(name, index) != index:
                    raise plan.error(f"stages {giver[name]} and {index} both return {name}")
        outputs = {name: stages[index].outputs[name] for name, index in giver.items()}
        ends = [name for name in outputs if not any(name in sent for sent in passed)]
        if plan.inputs is not None and (odd := sorted(inputs.keys() - set(plan.inputs))):
            raise plan.error(
                f'a stage takes {some(odd)}, which is not in "inputs" and no earlier stage returns'
            )
        interface = Interface(
            _listed(plan, "inputs", inputs, list(inputs) if plan.inputs is None else plan.inputs),
            _listed(plan, "outputs", outputs, ends if plan.outputs is None else plan.outputs),
            [*filter(None, map(read_condition, plan.conditions))],
        )
        ranks = {name: len(port.shape or ()) for name, port in interface.inputs.items()}
        for fault in filter(None, (condition_fault(text, ranks) for text in plan.conditions)):
            raise plan.error(f'in "conditions", {fault}')
        for name in plan.divided - interface.inputs.keys() - interface.outputs.keys():
            key = "split" if name in plan.split else "interleaved"
            raise plan.error(f'"{key}" names {name}, which is neither an input nor an output')
        for length in {turns.length for turns in plan.interleaved.values() if turns.length}:
            if read_size(length) is None or condition_fault(f"{length} >= 0", ranks):
                raise plan.error(f'in "interleaved", "{length[:80]}" is no size of the inputs')
        return Routes(interface, takers, giver, [list(sent) for sent in passed])

    def stays(self, output: str, target: str) -> bool:
        """Whether an output can become the input `target` without leaving its ranks."""
        return list(self.takers[target]) == [self.giver[output]]


def _listed(
    plan: Plan, key: str, ports: Mapping[str, Port], names: Sequence[str]
) -> dict[str, Port]:
    if missing := [name for name in names if name not in ports]:
        raise plan.error(f'"{key}" names {some(missing)}, which no stage has')
    return {name: ports[name] for name in names}
