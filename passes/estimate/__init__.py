"""Estimates a model's memory and speed on a machine, from its IR alone.

`kernels` groups the ops as an engine would, `demand` counts their bytes and work with `Costs`,
`stage` turns those into time on devices, and `serving` into what a load's requests see.

A kernel costs a launch, and the longer of its reading and its multiplying. Only experts that have
tokens are read. Collectives follow NCCL's measured times, and wait for the slowest rank. Stages
work at once only on different requests, or on chunks of a prompt. A Loop whose count the types do
not tell runs once, and an If takes its longer branch.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache

from xdsl.dialects.builtin import ModuleOp

from ...base.load import Load
from ...base.machine import Machine
from ...dialects.tensor.grouped import RoutedMatMulOp
from ...ir.graph import GraphOp, ops_of
from ...ir.stages import input_types, models
from ...rewrite.passes import Session
from ..fuse_experts import FuseExperts
from .demand import Ledger
from .kernels import Kernels
from .points import Ports
from .serving import Forecast, forecast
from .stage import Stage


def ledgers_of(stages: Sequence[GraphOp], load: Load, given: Mapping[str, int]) -> list[Ledger]:
    """`given` has the sizes of symbols, where sample inputs tell them."""
    ports = Ports(stages, given)
    return [Ledger(Kernels(graph, ports.states), ports, load.prompt) for graph in stages]


def estimate_module(
    module: ModuleOp, machine: Machine, load: Load, given: Mapping[str, int]
) -> Forecast:
    """Of the module's first model as it is divided, with the encoder that it names."""
    return forecast(*stages_of(module, machine, load, given), machine, load)


def stages_of(
    module: ModuleOp, machine: Machine, load: Load, given: Mapping[str, int]
) -> tuple[list[Stage], list[Stage]]:
    """Those of the model, and those of its encoder, on their devices."""
    every = [[*map(_with_routed_experts, stages)] for stages in linked_models(module)]
    seats = machine.seats(sum(graph.mesh.ranks for graph in every[0]))
    first, *further = (_stages(ledgers_of(stages, load, given), seats) for stages in every)
    return first, further[0] if further else []


def linked_models(module: ModuleOp) -> list[list[GraphOp]]:
    every = models(module)
    generation = every[0][0].generation
    return every[: 2 if generation is not None and generation.encoder else 1]


def _with_routed_experts(graph: GraphOp) -> GraphOp:
    """Lowering will make experts sparse, if no sharding pass has. That is done to a copy here."""
    if graph.divided or graph.stage or graph.memory or ops_of(graph, RoutedMatMulOp):
        return graph
    graph = graph.clone()
    FuseExperts(quiet=True).run(graph, Session())
    return graph


def _stages(ledgers: Sequence[Ledger], seats: tuple[int, ...]) -> list[Stage]:
    stages: list[Stage] = []
    for index, ledger in enumerate(ledgers):
        end, width = ledger.kernels.graph.terminator, ledger.mesh.ranks
        taken = {name for each in ledgers[index + 1 :] for name in input_types(each.kernels.graph)}
        sends = [v for name, v in zip(end.names, end.operands, strict=True) if name in taken]
        own, span = seats[index * width : (index + 1) * width], range(len(ledger.kernels.all))
        stages.append(Stage(ledger, cache(ledger.demand), ledger.mesh, span, sends, own))
    return stages
