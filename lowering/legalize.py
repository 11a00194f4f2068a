"""What a target is, and how its passes take a graph to what the target's files can express."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ..base.errors import MeshwrightError
from ..base.registry import registry
from ..ir.edit import remove_dead
from ..ir.graph import GraphOp, sharded_axes, walk
from ..rewrite.passes import Session
from ..rewrite.pipeline import parse_pipeline
from .described import lower_described
from .opset import OLD_OPSET, needed_opset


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
    writes_defaults: bool = False
    """Whether attributes are written at their default values too, for a reader with its own."""
    stops_at_opset_21: frozenset[str] = frozenset()
    """The ops that the reader runs only in their forms before opset 22."""
    fusion: str = "fuse-kernels"
    """The pass that goes first on a graph that is marked `unfused`."""


def find_target(name: str) -> Target:
    if name not in (targets := registry().targets):
        raise MeshwrightError(f'no target "{name}"; choose {" or ".join(targets)}')
    if not isinstance(target := targets[name], Target):
        raise targets.error(name, "is not a Target")
    return target


def legalize(graph: GraphOp, target: str, session: Session) -> None:
    """Lower `graph` in place. It stays one program for all ranks, with `onnx.dims` still in it."""
    lower_described(graph, target, session)
    if graph.unfused and graph.memory is None and not sharded_axes(graph):
        for stage in parse_pipeline(find_target(target).fusion):
            session.run_stage(stage, graph)
    graph.unfused = 0
    kinds = {op.kind for op in walk(graph.block)}
    for text, prefixes in find_target(target).pipeline.items():
        if any(kind.startswith(prefixes) for kind in kinds):
            for stage in parse_pipeline(text):
                session.run_stage(stage, graph)
            kinds = {op.kind for op in walk(graph.block)}
    remove_dead(graph)
    _remark_on_opset(graph, find_target(target), session)


def _remark_on_opset(graph: GraphOp, target: Target, session: Session) -> None:
    old = next((op for op in walk(graph.block) if op.kind in target.stops_at_opset_21), None)
    newer = (op for op in walk(graph.block) if needed_opset(op, OLD_OPSET) > OLD_OPSET)
    if old is not None and (new := next(newer, None)) is not None:
        session.remark(
            old,
            f"{target.reader} may not load the output: it runs {old.kind} up to opset {OLD_OPSET}, "
            f"and {new.kind} needs a later one; leave out the pass that makes it",
        )
