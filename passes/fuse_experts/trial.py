"""Tries a rewrite in place, and takes it back if it fails or would store experts twice."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Final, cast

from xdsl.ir import SSAValue

from ...dialects.tensor.grouped import RoutedMatMulOp
from ...ir.builder import Builder
from ...ir.core_ops import ConstantOp
from ...ir.declined import Declined
from ...ir.edit import erase, is_unused, replace
from ...ir.op import Op
from ...ir.query import producer, users
from ...ir.traits import is_repeatable
from ...ir.types import dtype_of
from ...rewrite.passes import Session
from ..analysis.graph_facts import elements

PRODUCTS: Final = ("MatMul", "Gemm", "Einsum")


def is_stored(value: SSAValue, depth: int = 8) -> bool:
    """Whether a few ops at most make `value` from constants. It holds for ops just built too."""
    op = producer(value)
    if op is None or isinstance(op, ConstantOp):
        return op is not None
    is_derived = depth > 0 and bool(op.operands) and is_repeatable(op)
    return is_derived and all(is_stored(operand, depth - 1) for operand in op.operands)


def weight_index(op: Op) -> int | None:
    """Which operand is the weight, if the op multiplies an activation by a float weight."""
    if op.kind not in PRODUCTS or not dtype_of(op.results[0]).is_float:
        return None
    stored = [is_stored(value) for value in op.operands[:2]]
    is_pair = len(op.operands) == 2 or op.kind == "Gemm"
    return stored.index(True) if is_pair and stored.count(True) == 1 else None


def attempt(root: Op, build: Callable[[Builder], SSAValue], session: Session | None = None) -> bool:
    """Replace `root` by what `build` gives, unless it declines.

    With a session, the routed matmuls that it builds must displace others with as many weights.
    """
    mark = root.prev_op
    try:
        result = build(Builder(root))
    except Declined:
        result = None
    fresh: list[Op] = []
    op = root
    while (op := cast("Op", op.prev_op)) is not mark:
        fresh.append(op)
    if result is not None and session is not None:
        added = sum(elements(op.w) for op in fresh if isinstance(op, RoutedMatMulOp))
        if added > _weights_freed(root, fresh, result):
            session.remark(root, "all experts run: other ops read their results too")
        elif added:
            session = None
    is_done = result is not None and session is None
    if is_done:
        replace(root, [result])
    for op in fresh:
        if is_unused(op):
            erase(op)
    return is_done


def _weights_freed(root: Op, fresh: Sequence[Op], result: SSAValue) -> int:
    """The elements of the weights whose matmuls nothing needs, once `result` stands for `root`."""
    dead, todo = {root}, [*fresh, *map(producer, root.operands)]
    while todo:
        op = todo.pop()
        if op is None or op in dead or result in op.results:
            continue
        if all(dead.issuperset(users(value)) for value in op.results):
            dead.add(op)
            todo += map(producer, op.operands)
    products = (op for op in dead.difference(fresh) if op.kind in PRODUCTS)
    return sum(elements(value) for op in products for value in op.operands if is_stored(value))
