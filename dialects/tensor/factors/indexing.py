"""Rows for ops that read or write at computed positions."""

from __future__ import annotations

from ....base.dims import same
from ....ir.factors import (
    Axis,
    Factor,
    FactorMap,
    NoFactorsError,
    Role,
    Sum,
    axis_of,
    factors_for,
    fresh,
    ranked,
)
from ....ir.op import Op
from ....ir.query import dims_of, ints_of
from ....ir.types import dtype_of


@factors_for("Gather")
def _gather(op: Op) -> FactorMap:
    data, indices = fresh(ranked(op.operands[0])), fresh(ranked(op.operands[1]))
    axis = axis_of(op, op.attr("axis"), len(data))
    dtype = dtype_of(op.operands[0])
    data[axis].role = Role.LOOKUP if dtype.is_float or dtype.is_integer else Role.WHOLE
    layout: list[Axis] = list(data)
    size, index = data[axis].size, ints_of(op.operands[1]) or ()
    if isinstance(size, int) and len(index) == 1 and -size <= index[0] < size:
        before, after = fresh([index[0] % size, size - index[0] % size - 1], Role.UNUSED)
        layout[axis] = Sum((before, Factor(1, Role.WHOLE), after))
    return FactorMap(
        [layout, indices], [[*data[:axis], *indices, *data[axis + 1 :]]], linear=((0,),)
    )


def _index_depth(op: Op, rank: int) -> int:
    shape = ranked(op.operands[1])
    if not shape or not isinstance(shape[-1], int):
        raise NoFactorsError
    if shape[-1] > rank:
        raise op.error(f"indices of length {shape[-1]} do not fit {op.operands[0].type}")
    return shape[-1]


@factors_for("GatherND")
def _gather_nd(op: Op) -> FactorMap:
    data, indices = fresh(ranked(op.operands[0])), fresh(ranked(op.operands[1]))
    batch = op.attr("batch_dims")
    end = batch + _index_depth(op, len(data) - batch)
    data[:batch] = indices[:batch]
    factors = FactorMap([data, indices], [[*indices[:-1], *data[end:]]], linear=((0,),))
    return factors.mark(Role.WHOLE, [*data[batch:end], indices[-1]])


@factors_for("ScatterND")
def _scatter_nd(op: Op) -> FactorMap:
    data, indices = fresh(ranked(op.operands[0])), fresh(ranked(op.operands[1]), Role.WHOLE)
    depth = _index_depth(op, len(data))
    linear = ((0, 2),) if op.attr("reduction") in ("none", "add") else ()
    factors = FactorMap([data, indices, [*indices[:-1], *data[depth:]]], [data], linear=linear)
    return factors.mark(Role.WHOLE, data[:depth])


def _along_axis(op: Op) -> tuple[list[Factor], list[Factor]]:
    """Layouts of data and indices that line up on every axis but one, where their sizes agree."""
    data, indices = fresh(ranked(op.operands[0])), fresh(ranked(op.operands[1]))
    if len(data) != len(indices):
        raise op.error("needs data and indices of one rank")
    indexed = axis_of(op, op.attr("axis"), len(data))
    for axis, (a, b) in enumerate(zip(data, indices, strict=True)):
        if axis != indexed and same(a.size, b.size):
            indices[axis] = a
        else:
            a.role = Role.WHOLE
            b.role = Role.PARALLEL if (axis, op.kind) == (indexed, "GatherElements") else Role.WHOLE
    return data, indices


@factors_for("GatherElements")
def _gather_elements(op: Op) -> FactorMap:
    data, indices = _along_axis(op)
    return FactorMap([data, indices], [indices], linear=((0,),))


@factors_for("ScatterElements")
def _scatter_elements(op: Op) -> FactorMap:
    data, indices = _along_axis(op)
    linear = ((0, 2),) if op.attr("reduction") in ("none", "add") else ()
    return FactorMap([data, indices, indices], [data], linear=linear)


@factors_for("TensorScatter")
def _tensor_scatter(op: Op) -> FactorMap:
    cache = fresh(ranked(op.operands[0]))
    axis, update = axis_of(op, op.attr("axis"), len(cache)), list(cache)
    update[axis] = Factor(None, Role.WHOLE)
    return FactorMap([cache, update, cache[:1]], [cache]).whole(axis)


@factors_for("TopK")
def _top_k(op: Op) -> FactorMap:
    data, count = fresh(ranked(op.operands[0])), dims_of(op.input("K"))
    axis, result = axis_of(op, op.attr("axis"), len(data)), list(data)
    result[axis] = Factor(count[0] if count else None, Role.WHOLE)
    return FactorMap([data], [result, result]).whole(axis)


@factors_for("OneHot")
def _one_hot(op: Op) -> FactorMap:
    indices, depth = fresh(ranked(op.operands[0])), dims_of(op.input("depth"))
    if not depth:
        raise NoFactorsError
    result: list[Axis] = list(indices)
    result.insert(axis_of(op, op.attr("axis"), len(indices) + 1), Factor(depth[0], Role.WHOLE))
    return FactorMap([indices], [result])


@factors_for("Trilu")
def _trilu(op: Op) -> FactorMap:
    layout = fresh(ranked(op.operands[0]))
    return FactorMap([layout], [layout]).mark(Role.WHOLE, layout[-2:])
