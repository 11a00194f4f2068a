"""The plan file, which ties the ranks' models together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Final

from ..ir.graph import GraphOp
from .program import Program
from .schedule import memory_section

FORMAT: Final = 1


def needs_plan(graph: GraphOp) -> bool:
    return graph.mesh.ranks > 1 or graph.memory is not None


def make_plan(graph: GraphOp, program: Program, ranks: Sequence[str]) -> dict[str, Any]:
    plan: dict[str, Any] = {"format": FORMAT, "ranks": list(ranks), "mesh": dict(graph.axes)}
    if graph.devices is not None:
        plan["devices"] = graph.devices
    plan["split"] = _split(graph, {*map(program.names.get, graph.block.args)})
    if graph.memory is not None:
        plan["memory"] = memory_section(graph, program)
    return plan


def _split(graph: GraphOp, inputs: set[str | None]) -> dict[str, Any]:
    positions = [graph.mesh.position(rank) for rank in range(graph.mesh.ranks)]
    ports = inputs | set(graph.terminator.names)
    entries: dict[str, Any] = {}
    for name, split in graph.split.items():
        if name not in ports:
            raise graph.error(f'split names "{name}", which is neither an input nor an output')
        ranges = [split.ranges[position[split.over]] for position in positions]
        entries[name] = {"axis": split.axis, "over": split.over, "ranges": ranges}
    return entries
