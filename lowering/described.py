"""Lowers the ops that plugins describe."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

from ..base.registry import registry
from ..ir.builder import Builder
from ..ir.edit import replace
from ..ir.graph import GraphOp, walk
from ..ir.types import dtype_of
from ..rewrite.passes import Session


def lower_described(graph: GraphOp, target: str, session: Session) -> None:
    """An op with no lowering for the target is written as it is.

    A reference keeps the ops that have kernels, so that their lowerings are verified too.
    """
    ops = registry().ops
    for op in [op for op in walk(graph.block) if op.kind in ops] if ops else ():
        description = ops[op.kind]
        if target not in description.lowering or (session.is_reference and description.kernel):
            continue
        build = ops.guarded(op.kind, description.lowering[target])
        built = build(Builder(op), *op.inputs, **op.attrs)
        values = cast("Sequence[Any]", built) if isinstance(built, Sequence) else [built]
        types = [dtype_of(each) if hasattr(each, "type") else None for each in values]
        if types != [*map(dtype_of, op.results)]:
            message = f"is lowered for {target} to {types}, which are not its results' types"
            raise op.error(ops.error(op.kind, message).message)
        replace(op, values)
