"""The `sink-split` pass."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from importlib import import_module

from ...ir.graph import GraphOp, walk
from ...ir.op import Op
from ...rewrite.passes import Pass, Session
from ...rewrite.rules import apply_rules
from ..canonicalize import CANONICAL_RULES, Canonicalize, tidy
from .pieces import RULES
from .run_time import restore_totals

for _functions in ("grouping", "hidden_splits", "parallel"):
    import_module(f"{__name__}.{_functions}")


@dataclass(frozen=True)
class SinkSplit(Pass):
    """Moves splits past the ops on their pieces, and groups the pieces' matmuls.

    One op on a tensor replaces one on each piece, until the split meets a concat and both go. So a
    block of experts, as in `examples/experts.mlir`, becomes two grouped matmuls and one activation.
    Adjacent Slices count as a split, and pieces may be empty, unused or of symbolic size. The
    rewrites are in `sink_split.rules`.

    Quantized weights stay quantized. The quantization of activations moves only where that is
    exact, and so never with a dynamic scale for each piece.

    A split stays, with a remark, if the ops on its pieces need the whole axis, differ in another
    operand or depend on one another, if a Gemm has an `alpha` or `beta` other than 1, or if
    stacking would store a weight twice.
    """

    name = "sink-split"

    def run(self, graph: GraphOp, session: Session) -> None:
        Canonicalize().run(graph, session)
        restore_totals(graph)
        before = _census(graph)
        while apply_rules([*CANONICAL_RULES, RULES], graph, session.rules) and tidy(graph):
            pass
        after = _census(graph)
        grouped = sum(n for kind, n in (after - before).items() if "_matmul" in kind)
        session.summaries.append(
            f"sink-split: ops {before.total()} -> {after.total()}, "
            f"splits {before['Split']} -> {after['Split']}, grouped matmuls {grouped}"
        )
        _remark_on_stuck_splits(graph, session)


def _census(graph: GraphOp) -> Counter[str]:
    return Counter(op.kind for op in walk(graph.block) if op.kind not in ("Constant", "return"))


def _remark_on_stuck_splits(graph: GraphOp, session: Session) -> None:
    """One remark for each reason, since every layer of a model has the same."""
    stuck: dict[str, list[Op]] = {}
    for op in walk(graph.block):
        if op.kind == "Split" and (reason := session.rules.declined.get(op)):
            stuck.setdefault(reason, []).append(op)
    for reason, ops in stuck.items():
        others = f" (likewise {len(ops) - 1} more)" * (len(ops) > 1)
        session.remark(ops[0], f"the split stays: {reason}{others}")
