"""The plan file, which ties the ranks' models together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from msgspec import to_builtins

from ..base.plan import FORMAT, PlanFile, RankSplit
from ..ir.graph import GraphOp
from .program import OnnxProgram
from .schedule import memory_section


def needs_plan(graph: GraphOp) -> bool:
    return graph.mesh.ranks > 1 or graph.memory is not None


def make_plan(graph: GraphOp, program: OnnxProgram, ranks: Sequence[str]) -> dict[str, Any]:
    """The content of the file, as JSON values."""
    split = _split(graph, {*map(program.names.get, graph.block.args)})
    memory = memory_section(graph, program)
    plan = PlanFile(FORMAT, list(ranks), dict(graph.axes), graph.devices, split, memory)
    return to_builtins(plan)


def _split(graph: GraphOp, inputs: set[str | None]) -> dict[str, RankSplit]:
    positions = [graph.mesh.position(rank) for rank in range(graph.mesh.ranks)]
    ports = inputs | set(graph.terminator.names)
    entries: dict[str, RankSplit] = {}
    for name, split in graph.split.items():
        if name not in ports:
            raise graph.error(f'split names "{name}", which is neither an input nor an output')
        ranges = tuple(split.ranges[position[split.over]] for position in positions)
        entries[name] = RankSplit(axis=split.axis, over=split.over, ranges=ranges)
    return entries
