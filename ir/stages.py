"""Models that are pipelines: several graphs, each a stage that takes what earlier ones return."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import cast

from xdsl.dialects.builtin import ModuleOp

from ..base.plan import Split
from ..base.port_names import DecoderPorts, recognise_decoder
from ..base.wording import some
from .graph import GraphOp, Stage, graphs
from .names import name_of
from .types import TensorType, ValueType, value_type


def models(module: ModuleOp) -> list[list[GraphOp]]:
    """The graphs, with the stages of each pipeline together. Any other graph stands alone."""
    rest, found = graphs(module), list[list[GraphOp]]()
    while rest:
        first = rest[0].stage
        stages = rest[: first.count if first else 1]
        if first is not None:
            places = [(s.model, s.over, s.index, s.count) for g in stages if (s := g.stage)]
            wanted = ((first.model, first.over, i, first.count) for i in range(first.count))
            if len(places) != first.count or places != list(wanted):
                raise rest[0].error(
                    f"the {first.count} stages of @{first.model} must all be here, in order"
                )
        found.append(stages)
        del rest[: len(stages)]
    return found


def model_name(graph: GraphOp) -> str:
    return graph.stage.model if graph.stage else graph.sym_name


def whole_mesh(graph: GraphOp) -> dict[str, int]:
    """The axes of all the model's ranks. That of the stages varies slowest."""
    return {**graph.axes, **({graph.stage.over: graph.stage.count} if graph.stage else {})}


def input_types(graph: GraphOp) -> dict[str, ValueType]:
    return {name_of(value) or "": value_type(value) for value in graph.block.args}


def output_types(graph: GraphOp) -> dict[str, ValueType]:
    return dict(zip(graph.terminator.names, graph.terminator.types, strict=True))


def decoder_ports(graph: GraphOp) -> DecoderPorts | None:
    """How the plan will generate: as the graph says, or else as the names of its ports suggest."""

    def shapes(ports: dict[str, ValueType]) -> dict[str, tuple[object, ...] | None]:
        return {
            n: kind.shape if isinstance(kind, TensorType) else None for n, kind in ports.items()
        }

    if graph.generation is not None:
        return DecoderPorts(dict(graph.roles or {}), graph.generation)
    return recognise_decoder(shapes(input_types(graph)), shapes(output_types(graph)))


def splits_of(stages: Iterable[GraphOp]) -> dict[str, Split]:
    """How the ports of all stages are divided."""
    return {name: split for graph in stages for name, split in graph.split.items()}


def check_pipeline(stages: Sequence[GraphOp]) -> None:
    """Check that the stages fit together, and that they have the ports of their model."""
    first, model = stages[0], cast("Stage", stages[0].stage)
    if model.over in first.axes:
        raise first.error(f'"{model.over}" cannot be the axis of the stages and in their mesh')
    taken, returned = dict[str, ValueType](), dict[str, ValueType]()
    splits = splits_of(stages)
    for graph in stages:
        if [*graph.axes.items()] != [*first.axes.items()] or graph.devices != first.devices:
            raise graph.error(f"its mesh is not that of the first stage, @{first.sym_name}")
        if (graph.memory is None) != (first.memory is None):
            raise graph.error("either every stage has a memory schedule, or none")
        for name, kind in input_types(graph).items():
            if name in model.inputs:
                expected = taken.setdefault(name, kind)
            elif (expected := returned.get(name)) is None:
                raise graph.error(f'"{name}" is no input of the model, nor an earlier output')
            if kind != expected:
                raise graph.error(f'it takes "{name}" as {kind}, but that is {expected}')
        ports = input_types(graph) | output_types(graph)
        for name in ports.keys() & splits.keys():
            if graph.split.get(name) != splits[name]:
                raise graph.error(f'another stage divides "{name}" in another way')
        for name, kind in output_types(graph).items():
            if name in returned:
                raise graph.error(f'an earlier stage returns "{name}" too')
            returned[name] = kind
    missing = [name for name in model.inputs if name not in taken]
    if missing := missing + [name for name in model.outputs if name not in returned]:
        raise first.error(f"no stage has the model's port {some(missing)}")
