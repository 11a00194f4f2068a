"""The plan file, which ties the ranks' models together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from msgspec import structs, to_builtins

from ..base.plan import FORMAT, STAGED_FORMAT, Generation, PlanFile, RankInterleave, RankSplit, Role
from ..base.port_names import recognise_decoder
from ..ir.graph import GraphOp
from ..ir.stages import output_types, splits_of, whole_mesh
from ..ir.types import TensorType, ValueType, value_type
from .program import OnnxProgram
from .schedule import memory_section, staged_section


class Links(NamedTuple):
    """The other files that a plan names."""

    graphs: dict[str, str] | None = None
    files: dict[str, str] | None = None


Programs: TypeAlias = Mapping[GraphOp, OnnxProgram]
"""The stages of a pipeline in order, or else one graph."""


def needs_plan(graph: GraphOp) -> bool:
    described = graph.roles is not None or graph.generation is not None or bool(graph.conditions)
    return graph.mesh.ranks > 1 or graph.stage is not None or graph.memory is not None or described


def make_plan(programs: Programs, ranks: Sequence[str], links: Links) -> dict[str, Any]:
    """The content of the file, as JSON values."""
    graph, (roles, generation) = next(iter(programs)), describe(programs)
    plan = PlanFile(
        FORMAT,
        list(ranks),
        mesh=whole_mesh(graph),
        devices=graph.devices and graph.devices * len(programs),
        split=_split(programs),
        interleaved=_interleaved(programs) or None,
        memory=memory_section(graph, programs[graph]),
        roles=roles,
        generation=generation,
        conditions=tuple(graph.conditions),
        graphs=links.graphs,
        files=links.files,
        estimate=graph.estimate and graph.estimate.rounded(),
    )
    if graph.stage is not None:
        width = graph.mesh.ranks
        plan = structs.replace(
            plan,
            format=STAGED_FORMAT,
            stages=[[*range(first, first + width)] for first in range(0, len(ranks), width)],
            inputs=list(graph.stage.inputs),
            outputs=list(graph.stage.outputs),
            memory=staged_section([memory_section(*each) for each in programs.items()]),
        )
    return to_builtins(plan)


def describe(programs: Programs) -> tuple[dict[str, Role] | None, Generation | None]:
    """The graph's own roles and generation, or else those that the ports of a cache suggest."""
    graph, splits = next(iter(programs)), splits_of(programs)
    if graph.roles is not None or graph.generation is not None:
        return dict(graph.roles or {}), graph.generation

    def whole(name: str, kind: ValueType) -> list[object] | None:
        if not isinstance(kind, TensorType) or kind.shape is None:
            return None
        dims: list[object] = list(kind.shape)
        if (split := splits.get(name)) and -len(dims) <= split.axis < len(dims):
            dims[split.axis] = max((stop for spans in split.ranges for _, stop in spans), default=0)
        return dims

    inputs = {
        p.names[value]: value_type(value) for g, p in programs.items() for value in g.block.args
    }
    outputs = {name: kind for each in programs for name, kind in output_types(each).items()}
    if graph.stage is not None:
        inputs = {name: inputs[name] for name in graph.stage.inputs}
        outputs = {name: outputs[name] for name in graph.stage.outputs}
    ports = recognise_decoder(
        {name: whole(name, kind) for name, kind in inputs.items()},
        {name: whole(name, kind) for name, kind in outputs.items()},
    )
    return ports if ports is not None and ports.generation.states else (None, None)


def _interleaved(programs: Programs) -> dict[str, RankInterleave]:
    places = [graph.mesh.position(rank) for graph in programs for rank in range(graph.mesh.ranks)]
    return {
        name: RankInterleave(
            **structs.asdict(how),
            step=graph.axes[how.over],
            starts=tuple(place[how.over] for place in places),
        )
        for graph in programs
        for name, how in graph.interleaved.items()
    }


def _split(programs: Programs) -> dict[str, RankSplit]:
    for graph, program in programs.items():
        ports = {*map(program.names.get, graph.block.args), *graph.terminator.names}
        for name in graph.split.keys() - ports:
            raise graph.error(f'split names "{name}", which is neither an input nor an output')
    ranks = [(g.split, g.mesh.position(rank)) for g in programs for rank in range(g.mesh.ranks)]
    entries: dict[str, RankSplit] = {}
    for name, split in splits_of(programs).items():
        ranges = tuple(own[name].ranges[at[split.over]] if name in own else () for own, at in ranks)
        entries[name] = RankSplit(axis=split.axis, over=split.over, ranges=ranges)
    return entries
