"""The functions that `local.rules` and `collectives.rules` call."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Final

import numpy as np
from xdsl.ir import SSAValue

from ...base.dims import Dim
from ...base.dtypes import DType
from ...base.weights import views
from ...dialects.collective.ops import AllGatherOp, AllReduceOp, BroadcastOp, MeshOp
from ...ir.builder import Builder
from ...ir.graph import GraphOp
from ...ir.names import name_of
from ...ir.per_rank import depends_on_rank
from ...ir.query import known_weight, producer
from ...ir.traits import is_repeatable
from ...ir.types import shape_of
from ...rewrite.rules import RuleSet
from ...rewrite.rules.builtins import dim, splat

LOCAL_RULES: Final = RuleSet(Path(__file__).with_name("local.rules"))
COLLECTIVE_RULES: Final = RuleSet(Path(__file__).with_name("collectives.rules"))

_SEARCH_LIMIT: Final = 2000  # Keeps the pass linear; beyond it the answer is "not proven".


@LOCAL_RULES.function
def is_all(value: SSAValue, number: float) -> bool:
    return splat(value) == number


@LOCAL_RULES.function
def is_identity(perm: Sequence[int] | None) -> bool:
    return perm is not None and list(perm) == list(range(len(perm)))


@LOCAL_RULES.function
def composed(first: Sequence[int], second: Sequence[int]) -> list[int]:
    return [first[axis] for axis in second]


@LOCAL_RULES.function
def nonempty(values: Sequence[SSAValue], axis: int) -> Sequence[SSAValue]:
    return [value for value in values if dim(value, axis) != 0] or values[:1]


@LOCAL_RULES.function
def is_plain_number(dtype: DType) -> bool:
    """Whether a cast to or from the type depends on nothing but the number."""
    if dtype.is_float:
        return dtype.bits >= 16
    return dtype is DType.BOOL or (dtype.is_integer and dtype.bits >= 8)


@LOCAL_RULES.function
def is_exact_cast(source: DType, target: DType) -> bool:
    if not (is_plain_number(source) and is_plain_number(target)):
        return False
    if source is DType.BOOL:
        return True
    # Out of range, an integer wraps and a float is undefined, so the two are never mixed.
    return source.is_float == target.is_float and bool(np.can_cast(source.numpy, target.numpy))


@LOCAL_RULES.builder
def transposed_weight(builder: Builder, value: SSAValue, perm: Sequence[int]) -> SSAValue:
    view = views.transposed(known_weight(value), tuple(axis % len(perm) for axis in perm))
    return builder.constant(view, name=name_of(value))


@LOCAL_RULES.builder
def reshaped_weight(builder: Builder, value: SSAValue, shape: tuple[Dim, ...]) -> SSAValue:
    return builder.constant(views.reshaped(known_weight(value), shape), name=name_of(value))


@COLLECTIVE_RULES.function
def is_replicated(x: SSAValue, over: str) -> bool:
    """Whether every rank of a group provably holds the same `x`."""
    waiting, seen = [x], {x}
    while waiting:
        value = waiting.pop()
        op = producer(value)
        if op is None:
            graph = value.owner.parent_op()
            if not isinstance(graph, GraphOp):
                return False
            if name_of(value) in graph.ports_over(over):
                return False
        elif isinstance(op, MeshOp) and op.over == over:
            if not isinstance(op, AllReduceOp | AllGatherOp | BroadcastOp):
                return False
        else:
            said = (*op.attrs.values(), *(shape_of(result) for result in op.results))
            if len(seen) > _SEARCH_LIMIT or not is_repeatable(op) or depends_on_rank(said):
                return False
            waiting += [operand for operand in op.operands if operand not in seen]
            seen.update(op.operands)
    return True
