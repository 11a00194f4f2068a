"""Checks a plan from its written graphs, without reading weights or asking any pass."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from itertools import count, repeat
from pathlib import Path

import onnx

from ...base.companions import TOKENIZER
from ...runtime.collectives import Collective
from ...runtime.interface import Interface
from ...runtime.model import all_nodes, read_rank
from ...runtime.plan import Plan
from ...runtime.stages import Routes
from .budget import check_schedule
from .findings import Outcome, PlanFault, undecided
from .side_files import check_side_files
from .stages import Stages
from .walk import Diverged

__all__ = ["Outcome", "PlanFault", "check_plan"]


def check_plan(path: Path, *, quickly: bool = False) -> Outcome:
    """A fault is raised as a `MeshwrightError`. What cannot be decided is in the outcome.

    `quickly` looks for faults only, and does not try again to decide the rest.
    """
    plan = Plan.read(path)
    plan.check_file(TOKENIZER)
    outcome = _check(plan, quickly)
    for name in plan.graphs:
        outcome.add(_check(plan.linked(name), quickly))
    return outcome


def _check(plan: Plan, quickly: bool) -> Outcome:
    models = [read_rank(plan, rank) for rank in range(len(plan.ranks))]
    for rank, model in enumerate(models):
        check_side_files(model, plan.ranks[rank], rank)
        if memory := plan.memory_of(rank):
            check_schedule(plan, rank, model.graph, memory)
    interfaces = [
        Interface.agreed(plan, {r: Interface.of_rank(plan, r, models[r].graph) for r in members})
        for members in plan.stages
    ]
    stages = Stages(plan, models, Routes.of(plan, interfaces))
    try:
        # Odd sizes leave the last rank's part short. A model that refuses those gets round ones.
        outcome = stages.check(lambda: count(4 * len(plan.stages[0]) + 3, 6))
    except Diverged as error:
        _check_meetings(plan, models, error)
        if plan.marks:
            raise
        return Outcome(len(models), doubts=[undecided(error.message, error.place)])
    if outcome.doubts and not quickly:
        with suppress(PlanFault):
            if not (again := stages.check(lambda: repeat(64))).doubts:
                return again
    return outcome


def _check_meetings(plan: Plan, models: Sequence[onnx.ModelProto], error: Diverged) -> None:
    """Ranks that run different programs must still agree on each group's collectives."""
    calls = [
        [
            Collective.of(node, rank, plan.communicator(rank))
            for node in all_nodes(model.graph)
            if node.op_type == "DistCollective"
        ]
        for rank, model in enumerate(models)
    ]
    for group in sorted({call.group for each in calls for call in each}):
        if len({tuple(call for call in calls[rank] if call.group == group) for rank in group}) > 1:
            hang = f"the ranks {list(group)} disagree on their collectives, and hang"
            raise PlanFault(f"{error.message}; {hang}", error.place)
