"""Lets checks that were made for one rank's model see all stages of a pipeline."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from ..runtime.model import read_model
from ..runtime.plan import Plan
from ..runtime.steps import Values
from .running import open_runner


def whole_graph(plan: Plan) -> onnx.GraphProto:
    """The graph of the first rank, with those of later stages after it. It is not for running."""
    graph, *later = (read_model(plan.ranks[stage[0]]).graph for stage in plan.stages)
    for each in later:
        graph.MergeFrom(each)
    return graph


def feeds_of_ranks(plan: Plan, feeds: Sequence[Mapping[str, Any]]) -> list[list[Values]]:
    """For each rank, its part of each of the feeds, with what earlier stages return on them."""
    ranks = range(len(plan.ranks))
    parts = [
        [{n: plan.part(n, a, rank) for n, a in each.items()} for each in feeds] for rank in ranks
    ]
    if len(plan.stages) > 1:
        with open_runner(plan) as runner:
            for number, results in enumerate(map(runner.run_ranks, feeds)):
                for line in zip(*plan.stages, strict=True):
                    passed = {name: a for rank in line for name, a in results[rank].items()}
                    for rank in line:
                        parts[rank][number] |= {
                            name: passed[name] for sent in runner.routes.passed for name in sent
                        }
    return parts
