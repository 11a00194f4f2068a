"""Puts a graph in a form that TensorRT builds and reads correctly, or names the obstacle."""

from __future__ import annotations

from ...ir.edit import merge_duplicates, remove_dead
from ...ir.graph import GraphOp, walk
from ...rewrite.rules import apply_rules
from . import attention, ops
from .limits import check_op


def lower_for_tensorrt(graph: GraphOp) -> None:
    remove_dead(graph)
    if apply_rules([attention.RULES, ops.RULES], graph):
        merge_duplicates(graph.block)  # Every layer has built the same mask.
        remove_dead(graph)
    for op in walk(graph.block):
        check_op(op)
