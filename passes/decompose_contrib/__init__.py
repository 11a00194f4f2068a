"""Spells onnxruntime's contrib ops in standard ops, for targets that do not have them."""

from __future__ import annotations

from ...ir.edit import merge_duplicates, remove_dead
from ...ir.graph import GraphOp, walk
from . import attention, group_query
from .builders import RULES
from .features import check_features

__all__ = ["RULES", "attention", "decompose_contrib", "group_query"]


def decompose_contrib(graph: GraphOp) -> None:
    for op in walk(graph.block):
        check_features(op)
    if RULES.apply(graph):
        merge_duplicates(graph.block)  # Every layer has built the same masks and positions.
        remove_dead(graph)
