"""The plan file, which ties the ranks' models together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec import to_builtins

from ..base.plan import FORMAT, Generation, PlanFile, RankSplit, Role
from ..base.port_names import recognise_decoder
from ..ir.graph import GraphOp
from ..ir.types import TensorType, ValueType, value_type
from .program import OnnxProgram
from .schedule import memory_section


class Links(NamedTuple):
    """The other files that a plan names."""

    graphs: dict[str, str] | None = None
    files: dict[str, str] | None = None


def needs_plan(graph: GraphOp) -> bool:
    described = graph.roles is not None or graph.generation is not None
    return graph.mesh.ranks > 1 or graph.memory is not None or described


def make_plan(
    graph: GraphOp, program: OnnxProgram, ranks: Sequence[str], links: Links
) -> dict[str, Any]:
    """The content of the file, as JSON values."""
    roles, generation = describe(graph, program)
    return to_builtins(
        PlanFile(
            FORMAT,
            list(ranks),
            mesh=dict(graph.axes),
            devices=graph.devices,
            split=_split(graph, {*map(program.names.get, graph.block.args)}),
            memory=memory_section(graph, program),
            roles=roles,
            generation=generation,
            graphs=links.graphs,
            files=links.files,
        )
    )


def describe(
    graph: GraphOp, program: OnnxProgram
) -> tuple[dict[str, Role] | None, Generation | None]:
    """The graph's own roles and generation, or else those that the ports of a cache suggest."""
    if graph.roles is not None or graph.generation is not None:
        return dict(graph.roles or {}), graph.generation

    def whole(name: str, kind: ValueType) -> list[object] | None:
        if not isinstance(kind, TensorType) or kind.shape is None:
            return None
        dims: list[object] = list(kind.shape)
        if (split := graph.split.get(name)) and -len(dims) <= split.axis < len(dims):
            dims[split.axis] = max((stop for spans in split.ranges for _, stop in spans), default=0)
        return dims

    inputs = {program.names[value]: value_type(value) for value in graph.block.args}
    outputs = dict(zip(graph.terminator.names, graph.terminator.types, strict=True))
    ports = recognise_decoder(
        {name: whole(name, kind) for name, kind in inputs.items()},
        {name: whole(name, kind) for name, kind in outputs.items()},
    )
    return ports if ports is not None and ports.generation.states else (None, None)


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
