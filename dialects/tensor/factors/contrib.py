"""Rows for onnxruntime's fused norms, activations and matmuls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final

from xdsl.ir import SSAValue

from ....base import dims
from ....base.dtypes import DType
from ....ir.factors import (
    Axis,
    Factor,
    FactorMap,
    NoFactorsError,
    Role,
    aligned,
    axis_of,
    factors_for,
    fresh,
    ranked,
)
from ....ir.op import Op
from ....ir.types import dtype_of
from .contraction import matmul
from .elementwise import elementwise

MICROSOFT: Final = "com.microsoft::"


def contrib(names: str) -> list[str]:
    return [MICROSOFT + name for name in names.split()]


def required(op: Op, index: int) -> SSAValue:
    """An operand of an op that has no signature to vouch for it."""
    value = op.input(index)
    if value is None:
        raise op.error(f"operand {index} is required")
    return value


@factors_for(*contrib("Gelu BiasGelu FastGelu QuickGelu BiasAdd"))
def _activation(op: Op) -> FactorMap:
    required(op, 0)
    return elementwise(op)


@factors_for(*contrib("BiasSplitGelu"))
def _bias_split_gelu(op: Op) -> FactorMap:
    shape = ranked(required(op, 0))
    half = dims.exact_div(shape[-1], 2) if shape and shape[-1] is not None else None
    if half is None:
        raise NoFactorsError
    rows, halves = fresh(shape[:-1]), (Factor(2, Role.WHOLE), Factor(half))
    return FactorMap([[*rows, halves], [halves]], [[*rows, halves[1]]])


def _norm(op: Op, axis: int, dtypes: Sequence[DType | None], count: int) -> FactorMap:
    """A norm from `axis` on. Its `count` results are the output, two statistics and a sum."""
    layout = fresh(ranked(required(op, 0)))
    axis = axis_of(op, axis, len(layout))
    statistic: list[Axis] = [*layout[:axis], *[()] * (len(layout) - axis)]
    rest = [None if value is None else aligned(ranked(value), layout) for value in op.inputs[1:]]
    results = [layout, statistic, statistic, layout][:count]
    return FactorMap([layout, *rest], results, dtypes).mark(Role.WHOLE, layout[axis:])


@factors_for("::SimplifiedLayerNormalization", *contrib("SimplifiedLayerNormalization"))
def _simplified_layer_norm(op: Op) -> FactorMap:
    return _norm(op, op.attr("axis", -1), [dtype_of(required(op, 1)), DType.F32], 2)


@factors_for(*contrib("SkipLayerNormalization SkipSimplifiedLayerNormalization"))
def _skip_layer_norm(op: Op) -> FactorMap:
    return _norm(op, -1, [None, DType.F32, DType.F32], 4)


@factors_for(*contrib("EmbedLayerNormalization"))
def _embed_layer_norm(op: Op) -> FactorMap:
    ids, table = ranked(required(op, 0)), ranked(required(op, 2))
    if len(ids) != 2 or len(table) != 2:
        raise op.error("needs ids and a word embedding of rank 2")
    # Positions and the mask's length both count along the sequence.
    tokens, hidden = [Factor(ids[0]), Factor(ids[1], Role.WHOLE)], Factor(table[1], Role.WHOLE)
    positions = None if op.input(8) is None else aligned(ranked(op.input(8)), tokens)
    dtype = dtype_of(required(op, 2))
    return FactorMap(
        [tokens, tokens, None, None, None, None, None, tokens, positions][: len(op.inputs)],
        [[*tokens, hidden], tokens[:1], [*tokens, hidden]],
        [dtype, DType.I32, dtype],
    )


def matmul_order(op: Op, side: str, rank: int) -> list[int]:
    """The permutation that FusedMatMul applies to operand `side`, "A" or "B"."""
    order = list(range(rank))
    if rank > 2 and op.attr(f"transBatch{side}"):
        order = [*order[1:-1], 0, rank - 1]
    if rank > 1 and op.attr(f"trans{side}"):
        order[-2:] = order[:-3:-1]
    return order


@factors_for(*contrib("FusedMatMul"))
def _fused_matmul(op: Op) -> FactorMap:
    shapes = [ranked(required(op, index)) for index in (0, 1)]
    orders = [matmul_order(op, side, len(shape)) for side, shape in zip("AB", shapes, strict=True)]
    a, b = (tuple(s[axis] for axis in order) for s, order in zip(shapes, orders, strict=True))
    factors = matmul(op, a, b)
    factors.operands = [
        [(layout or ())[order.index(axis)] for axis in range(len(order))]
        for layout, order in zip(factors.operands, orders, strict=True)
    ]
    return factors


@factors_for(*contrib("GemmFastGelu"))
def _gemm_fast_gelu(op: Op) -> FactorMap:
    product = matmul(op, ranked(required(op, 0)), ranked(required(op, 1)))
    bias = [aligned(ranked(v), product.results[0] or ()) for v in op.operands[2:]]
    return FactorMap([*product.operands, *bias], product.results, is_matmul=True).whole(-1)
