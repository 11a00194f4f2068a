"""What is left to say after a pipeline: requests that no pass took up, and the model's limits."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp

from ..base.wording import counted
from ..dialects.collective.ops import ShardOp, annotated_ranks
from ..ir.graph import GraphOp, Mesh, graphs, ops_of, sharded_axes
from ..ir.regions import open_ops
from ..ir.stages import whole_mesh
from ..rewrite.passes import Pass, Session

_MOST_NAMED = 3


def warn_of_unmet(
    module: ModuleOp, passes: Sequence[Pass], session: Session, *, lowers: bool = False
) -> None:
    """Call this after the passes. `lowers` says that lowering follows, which drops annotations."""
    for graph in graphs(module):
        axes = _annotated_mesh(graph, graph.annotated) if graph.annotated else whole_mesh(graph)
        ranks, is_first = Mesh(axes).ranks, graph.stage is None or graph.stage.index == 0
        if is_first and session.ranks not in (None, 1, ranks, *axes.values()):
            session.warn(
                None,
                f"no pass used the {session.ranks} ranks that were asked for, and the model has "
                f"{counted(ranks, 'rank')}; tp-shard and cp-shard divide a model",
            )
        if not (lowers or any(each.reads_shardings for each in passes)):
            continue
        if graph.annotated:
            continue
        if graph.placement and lowers:
            session.warn(None, "no pass follows the model's pipeline stages; add pp-shard")
        left = [op for op in ops_of(graph, ShardOp) if op.axis is not None or op.sharding]
        if left and not (graph.seeded or sharded_axes(graph)):
            inside = set(open_ops(graph.block))
            for op in left[:_MOST_NAMED]:
                advice = f"add tp-shard{{over={op.over}}} or cp-shard{{over={op.over}}}"
                if op not in inside:
                    advice = "only the regions of If, Loop and Scan are divided"
                session.warn(op, f"no pass follows this annotation over {op.over}; {advice}")
            if left[_MOST_NAMED:]:
                session.warn(None, f"no pass follows {len(left) - _MOST_NAMED} more annotations")


def _annotated_mesh(graph: GraphOp, axis: str) -> dict[str, int]:
    stages = max(graph.placement.values(), default=0) + 1
    return {"within": annotated_ranks(graph, axis) or 1, "across": stages}


def summarise_conditions(module: ModuleOp, session: Session) -> None:
    for graph in graphs(module):
        if graph.conditions:
            session.summaries.append("\n  ".join(["the inputs must satisfy:", *graph.conditions]))
