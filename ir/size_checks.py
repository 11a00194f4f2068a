"""Checks that every size in a graph can be worked out when the graph runs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, cast

from ..base.dims import Expr, PerRank, Polynomial, symbols
from .graph import GraphOp, walk
from .op import Op
from .signature import SHAPE_OPERANDS
from .types import TensorType


def check_sizes(graph: GraphOp) -> None:
    """Symbols come from an earlier value's type, and rank-dependent sizes fit the mesh."""
    known: set[str] = set()
    seen: set[object] = set()
    axes = graph.mesh.axes

    def note(op: Op, kind: object) -> None:
        if kind not in seen:
            seen.add(kind)
            for dim in kind.shape or () if isinstance(kind, TensorType) else ():
                _check_ranks(op, dim, axes)
                # The writer can solve a sum such as `S + P` for a symbol, or says that it cannot.
                terms = dim.terms if isinstance(dim, Polynomial) else ()
                known.update(t[0].name for t in terms if len(t) == 1 and not t[0].args)

    for value in graph.block.args:
        note(graph, value.type)
    for op in walk(graph.block):
        for attribute in op.attributes.values():
            if isinstance(data := getattr(attribute, "data", None), PerRank | tuple):
                _check_ranks(op, data, axes)
        for dim in _computed_sizes(op, seen):
            if isinstance(dim, Expr) and (missing := symbols(dim) - known):
                raise op.error(f"no earlier value has the size {min(missing)}")
        for value in (*op.results, *(arg for region in op.regions for arg in region.block.args)):
            note(op, value.type)


def _computed_sizes(op: Op, seen: set[object]) -> tuple[object, ...]:
    """The sizes that the written model must compute for this op."""
    if op.kind == "dims":
        return op.attr("values")
    if SHAPE_OPERANDS.get(op.kind) == len(op.operands):
        kind = op.results[0].type
        return kind.shape or () if isinstance(kind, TensorType) and kind not in seen else ()
    return ()


def _check_ranks(op: Op, value: Any, axes: Mapping[str, int]) -> None:
    if isinstance(value, PerRank):
        if axes.get(value.axis) != len(value.values):
            count = len(value.values)
            raise op.error(f"{value} needs a mesh with {value.axis} = {count}")
        value = value.values
    for item in cast("tuple[Any, ...]", value) if isinstance(value, tuple) else ():
        if type(item) is not int:
            _check_ranks(op, item, axes)
