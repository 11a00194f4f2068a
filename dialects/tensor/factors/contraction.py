"""Rows for matrix products, grouped ones included, and reductions."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Final

from ....base.dims import Shape
from ....base.dtypes import DType
from ....ir.factors import (
    Axis,
    Factor,
    FactorMap,
    NoFactorsError,
    Role,
    aligned,
    axis_of,
    broadcast_operand,
    broadcast_shapes,
    factors_for,
    fresh,
    ranked,
    unify,
)
from ....ir.op import Op
from ....ir.types import dtype_of
from .layout import static_ints

_BILINEAR: Final = ((0,), (1,))


def matmul(op: Op, a: Shape, b: Shape) -> FactorMap:
    """The factors of numpy's matmul on two shapes."""
    if not a or not b:
        raise op.error("cannot multiply scalars")
    inner = Factor(unify(op, a[-1], b[-2 if len(b) > 1 else 0]), Role.REDUCED)
    rows, columns = fresh(a[-2:-1]), fresh(b[-1:] if len(b) > 1 else ())
    batch = fresh(broadcast_shapes(op, [a[:-2], b[:-2]]))
    return FactorMap(
        [[*aligned(a[:-2], batch), *rows, inner], [*aligned(b[:-2], batch), inner, *columns]],
        [[*batch, *rows, *columns]],
        linear=_BILINEAR,
        is_matmul=True,
    )


@factors_for("MatMul")
def _matmul(op: Op) -> FactorMap:
    return matmul(op, ranked(op.operands[0]), ranked(op.operands[1]))


@factors_for("MatMulInteger")
def _matmul_integer(op: Op) -> FactorMap:
    factors = matmul(op, ranked(op.operands[0]), ranked(op.operands[1]))
    result = factors.results[0] or ()
    layouts = list(factors.operands)
    for index in (2, 3):
        shape = () if op.input(index) is None else ranked(op.input(index))
        layouts.append(aligned(shape, result[:-1] if index == 2 and len(shape) == 1 else result))
    return replace(factors, operands=layouts, linear=())


@factors_for("Gemm")
def _gemm(op: Op) -> FactorMap:
    a, b = ranked(op.operands[0]), ranked(op.operands[1])
    if len(a) != 2 or len(b) != 2:
        raise NoFactorsError
    flips = [-1 if op.attr(name) else 1 for name in ("transA", "transB")]
    factors = matmul(op, a[:: flips[0]], b[:: flips[1]])
    layouts = [(layout or ())[::flip] for layout, flip in zip(factors.operands, flips, strict=True)]
    if op.input("C") is not None:
        layouts.append(aligned(ranked(op.input("C")), factors.results[0] or ()))
        factors.bias, factors.bias_scale, factors.linear = 2, op.attr("beta"), ()
    return replace(factors, operands=layouts)


def einsum_labels(op: Op) -> tuple[list[str], str]:
    """A label for each axis of the operands and of the result, those of an ellipsis included."""
    equation = op.attr("equation").replace(" ", "")
    written, arrow, output = equation.partition("->")
    terms, shapes = written.split(","), [ranked(value) for value in op.operands]
    if len(terms) != len(shapes) or not re.fullmatch(r"([A-Za-z,]|\.\.\.)*", written + output):
        raise op.error(f'"{equation}" is not an equation for {len(shapes)} operands')
    if not arrow:
        once = sorted(c for c in written if c.isalpha() and written.count(c) == 1)
        output = "..." * ("..." in written) + "".join(once)
    spreads = [len(shape) - len(term) + 3 for term, shape in zip(terms, shapes, strict=True)]
    spread = max((n for n, term in zip(spreads, terms, strict=True) if "..." in term), default=0)

    def labels(term: str, count: int) -> str:
        return term.replace("...", "".join(chr(0x100 + i) for i in range(count)[::-1]))

    terms, output = list(map(labels, terms, spreads)), labels(output, spread)
    if any(len(term) != len(shape) for term, shape in zip(terms, shapes, strict=True)):
        raise op.error(f'"{equation}" does not fit the ranks of the operands')
    if not set(output) <= set("".join(terms)):
        raise op.error(f'"{equation}" has an output label that no operand has')
    return terms, output


@factors_for("Einsum")
def _einsum(op: Op) -> FactorMap:
    (terms, output), shapes = einsum_labels(op), map(ranked, op.operands)
    pairs = [list(zip(term, shape, strict=True)) for term, shape in zip(terms, shapes, strict=True)]
    by_label: dict[str, Factor] = {}
    for label in dict.fromkeys("".join(terms)):
        [size] = broadcast_shapes(op, [(d,) for term in pairs for c, d in term if c == label])
        role = Role.PARALLEL if label in output else Role.REDUCED
        is_diagonal = any(term.count(label) > 1 for term in terms)
        by_label[label] = Factor(size, Role.WHOLE if is_diagonal else role)
    return FactorMap(
        [[aligned((dim,), [by_label[label]])[0] for label, dim in term] for term in pairs],
        [[by_label[label] for label in output]],
        linear=tuple((index,) for index in range(len(terms))),
        is_matmul=len(terms) == 2,
    )


def _reduce(op: Op, axes: set[int], role: Role) -> FactorMap:
    layout = fresh(ranked(op.operands[0]))
    result: list[Axis] = []
    for axis, factor in enumerate(layout):
        if axis in axes:
            factor.role = role
        if axis not in axes or op.attr("keepdims"):
            result.append(() if axis in axes else factor)
    return FactorMap([layout], [result])


def reduced_axes(op: Op) -> set[int]:
    rank = len(ranked(op.operands[0]))
    written = () if op.input("axes") is None else static_ints(op, "axes")
    if not written and not op.attr("noop_with_empty_axes"):
        return set(range(rank))
    return {axis_of(op, axis, rank) for axis in written}


_REDUCTIONS: Final = {
    "ReduceSum": "sum",
    "ReduceSumSquare": "sum",
    "ReduceL1": "sum",
    "ReduceMax": "max",
    "ReduceMin": "min",
    "ReduceProd": "prod",
}


@factors_for(*_REDUCTIONS)
def _combinable_reduction(op: Op) -> FactorMap:
    factors = _reduce(op, reduced_axes(op), Role.REDUCED)
    linear = ((0,),) if op.kind == "ReduceSum" else ()
    return replace(factors, reduction=_REDUCTIONS[op.kind], linear=linear)


@factors_for("ReduceMean", "ReduceL2")
def _statistic(op: Op) -> FactorMap:
    exact = dtype_of(op.operands[0]).is_float
    return _reduce(op, reduced_axes(op), Role.STATISTIC if exact else Role.WHOLE)


@factors_for("ReduceLogSum", "ReduceLogSumExp")
def _other_reduction(op: Op) -> FactorMap:
    return _reduce(op, reduced_axes(op), Role.WHOLE)


@factors_for("ArgMax", "ArgMin")
def _arg_extreme(op: Op) -> FactorMap:
    factors = _reduce(op, {axis_of(op, op.attr("axis"), len(ranked(op.operands[0])))}, Role.WHOLE)
    return replace(factors, dtypes=[DType.I64])


def _grouped(op: Op, stack_rank: int) -> tuple[list[Factor], Factor, Shape]:
    """The layout of `x`, the factor that counts groups, and the shape of one group's operand."""
    shape, stack, sizes = ranked(op.operands[0]), ranked(op.operands[1]), op.attr("sizes")
    if len(shape) < 2 or len(stack) != stack_rank:
        raise op.error(f"needs operands of rank 2 or more and of rank {stack_rank}")
    layout, axis = fresh(shape), axis_of(op, op.attr("axis"), len(shape))
    if axis == len(shape) - 1:
        raise op.error("the groups cannot lie along the last axis")
    unify(op, shape[axis], sum(sizes))
    layout[axis].role = Role.WHOLE
    layout[-1].size = unify(op, shape[-1], stack[1])
    return layout, Factor(unify(op, stack[0], len(sizes)), Role.WHOLE), stack[1:]


@factors_for("tensor.grouped_matmul")
def _grouped_matmul(op: Op) -> FactorMap:
    """The columns and the contraction divide as a MatMul's do."""
    layout, groups, matrix = _grouped(op, 3)
    inner, columns = layout[-1], Factor(matrix[1])
    inner.role = Role.REDUCED
    return FactorMap(
        [layout, [groups, inner, columns]],
        [[*layout[:-1], columns]],
        linear=_BILINEAR,
        is_matmul=True,
    )


@factors_for("tensor.grouped_matmul_integer")
def _grouped_matmul_integer(op: Op) -> FactorMap:
    factors = _grouped_matmul(op)
    groups_and_columns = (factors.operands[1] or ())[::2]
    zeros = broadcast_operand(op.input("w_zeros"), groups_and_columns)
    return replace(
        factors, operands=[*factors.operands, None, zeros], dtypes=[DType.I32], linear=()
    )


@factors_for("tensor.grouped_bias")
def _grouped_bias(op: Op) -> FactorMap:
    layout, groups, _ = _grouped(op, 2)
    return FactorMap([layout, [groups, layout[-1]]], [layout])


@factors_for("tensor.routed_matmul")
def _routed_matmul(op: Op) -> FactorMap:
    """Whole experts are placed by `ep-shard`, which must see all of a block's matmuls at once."""
    x, w, experts = map(ranked, op.operands)
    if (len(x), len(w), len(experts)) != (2, 3, 1):
        raise op.error("needs operands of rank 2, 3 and 1")
    rows, inner = Factor(unify(op, x[0], experts[0])), Factor(unify(op, x[1], w[1]), Role.REDUCED)
    columns = Factor(w[2])
    return FactorMap(
        [[rows, inner], [Factor(w[0], Role.WHOLE), inner, columns], [rows]],
        [[rows, columns]],
        linear=_BILINEAR,
        is_matmul=True,
    )
