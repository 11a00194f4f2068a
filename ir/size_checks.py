"""Checks that every size in a graph can be worked out when the graph runs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, cast

from ..base.dims import Expr, PerRank, Polynomial, symbols
from .core_ops import DimsOp
from .graph import GraphOp, walk
from .op import Op
from .traits import ShapeInType
from .types import TensorType, stated_dims


def check_sizes(graph: GraphOp) -> None:
    """Symbols come from an earlier value's type, and shardings and per-rank sizes fit the mesh."""
    known: set[str] = set()
    seen: set[object] = set()
    axes = graph.axes

    def note(op: Op, kind: object) -> None:
        if kind not in seen and isinstance(kind, TensorType):
            seen.add(kind)
            _check_sharding(op, kind, axes)
            for dim in kind.shape or ():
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
    if isinstance(op, DimsOp):
        return op.values
    implied = op.get_trait(ShapeInType)
    is_new = implied and implied.index == len(op.operands) and op.results[0].type not in seen
    return stated_dims(op.results[0]) if is_new else ()


def _check_sharding(op: Op, kind: TensorType, axes: Mapping[str, int]) -> None:
    if (sharding := kind.sharding) is None:
        return
    axis = sharding.mesh_axis
    for ranks in [cut.ranks for _, cut in sharding.cuts] or [axes.get(axis, 2)]:
        if axes.get(axis) != ranks:
            raise op.error(f"{kind} needs a mesh with {axis} = {ranks}")


def _check_ranks(op: Op, value: Any, axes: Mapping[str, int]) -> None:
    if isinstance(value, PerRank):
        if axes.get(value.axis) != len(value.values):
            count = len(value.values)
            raise op.error(f"{value} needs a mesh with {value.axis} = {count}")
        value = value.values
    for item in cast("tuple[Any, ...]", value) if isinstance(value, tuple) else ():
        if type(item) is not int:
            _check_ranks(op, item, axes)
