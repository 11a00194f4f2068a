"""What a target is, and how its passes take a graph to what the target's files can express."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ..base.errors import MeshwrightError
from ..base.registry import registry
from ..ir.edit import remove_dead
from ..ir.graph import GraphOp, walk
from ..rewrite.passes import Session
from ..rewrite.pipeline import parse_pipeline


@dataclass(frozen=True)
class Target:
    """A reader of the written files. `--target` names one in `registry().targets`."""

    reader: str
    """What messages call it."""
    pipeline: Mapping[str, tuple[str, ...]]
    """Its passes in order, as `--pass` spells them, each with prefixes of the op kinds it lowers.

    A pass is imported and run only if the graph has such an op.
    """
    highest_opset: int | None = None
    builds_with_tensorrt: bool = False
    """Whether verification also has TensorRT build each rank."""


def find_target(name: str) -> Target:
    if name not in (targets := registry().targets):
        raise MeshwrightError(f'no target "{name}"; choose {" or ".join(targets)}')
    return targets[name]


def legalize(graph: GraphOp, target: str, session: Session) -> None:
    """Lower `graph` in place. It stays one program for all ranks, with `onnx.dims` still in it."""
    kinds = {op.kind for op in walk(graph.block)}
    for text, prefixes in find_target(target).pipeline.items():
        if any(kind.startswith(prefixes) for kind in kinds):
            for stage in parse_pipeline(text):
                session.run_stage(stage, graph)
            kinds = {op.kind for op in walk(graph.block)}
    remove_dead(graph)
