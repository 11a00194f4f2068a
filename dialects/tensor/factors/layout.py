"""Rows for ops that move elements without computing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import chain, repeat
from typing import Final

from ....base import dims
from ....base.dims import Dim, Shape
from ....base.dtypes import DType
from ....ir.factors import (
    Axis,
    Factor,
    FactorMap,
    NoFactorsError,
    Role,
    Sum,
    aligned,
    axis_of,
    broadcast_shapes,
    factors_for,
    fresh,
    ranked,
    unify,
)
from ....ir.op import Op
from ....ir.query import dims_of, ints_of
from ....ir.types import shape_of

_LINEAR: Final = ((0,),)
_ROUND_SIZE: Final = math.lcm(*range(1, 65)) << 16
"""Every usual window and stride divides it."""


def regroup(source: Shape, target: Sequence[Dim | None]) -> FactorMap:
    """The factors of a reshape: the common refinement of two shapes with equally many elements."""
    if 0 in source or 0 in target:
        return FactorMap([None], [fresh(target, Role.WHOLE)])
    left = [list(source), list(target)]
    layouts: list[list[list[Factor]]] = [[[] for _ in shape] for shape in left]
    for backwards in (True, False):
        ends: list[list[list[Factor]]] = [[[] for _ in shape] for shape in left]
        while True:
            open_axes = [[i for i, dim in enumerate(shape) if dim != 1] for shape in left]
            if not all(open_axes):
                break
            i, j = (axes[-1 if backwards else 0] for axes in open_axes)
            a, b = left[0][i], left[1][j]
            if a is None or b is None:
                break
            size = b if dims.exact_div(a, b) is not None else a
            if dims.exact_div(b, size) is None:
                break
            factor = Factor(size)
            for side, axis, dim in ((0, i, a), (1, j, b)):
                ends[side][axis].append(factor)
                left[side][axis] = dims.exact_div(dim, size)
        for side, shape in enumerate(left):
            for axis, dim in enumerate(shape):
                if backwards:
                    layouts[side][axis] = ends[side][axis][::-1]
                else:
                    middle = [] if dim == 1 else [Factor(dim, Role.WHOLE)]
                    layouts[side][axis][:0] = [*ends[side][axis], *middle]
    return FactorMap([[*map(tuple, layouts[0])]], [[*map(tuple, layouts[1])]], linear=_LINEAR)


def _declared(op: Op) -> Shape:
    shape = shape_of(op.results[0])
    if shape is None or None in shape:
        raise op.error("without a shape operand, the result type must give every dim")
    return shape


def _unproven(op: Op, shape: Sequence[Dim | None] | None = None) -> FactorMap:
    """The factors of an op that still reads its shape operand, and so cannot be divided."""
    if shape is None:
        length = ranked(op.operands[-1])
        if len(length) != 1 or not isinstance(length[0], int):
            raise NoFactorsError
        shape = [None] * length[0]
    return FactorMap([], [fresh(shape, Role.WHOLE)])


def reshape_target(op: Op) -> list[Dim | None] | None:
    """The shape that a Reshape's second operand asks for, with 0 and -1 resolved."""
    written, source = dims_of(op.input("shape")), shape_of(op.operands[0])
    if written is None:
        return None
    target: list[Dim | None] = list(written)
    for axis, dim in enumerate(written):
        if dim == 0 and not op.attr("allowzero"):
            target[axis] = source[axis] if source is not None and axis < len(source) else None
        elif source is not None and _may_be_a_mark(op, source, written, axis):
            target[axis] = None
    if written.count(-1) > 1 or any(isinstance(dim, int) and dim < -1 for dim in written):
        raise op.error(f"{list(written)} is not a valid shape")
    if -1 in written:
        axis = written.index(-1)
        total = None if source is None else dims.product(source)
        rest = dims.product(target[:axis] + target[axis + 1 :])
        target[axis] = None if total is None or rest is None else dims.exact_div(total, rest)
    return target


def _may_be_a_mark(op: Op, source: Shape, written: Sequence[Dim], axis: int) -> bool:
    """Whether a computed size can come out as 0 ("copy") or -1 ("the rest") if there is data."""
    size, total = written[axis], dims.product(source)
    if isinstance(size, int) or total is None or dims.exact_div(total, size) is not None:
        return False
    names = dims.symbols(total)
    # A size without a name is most often another spelling of the written ones.
    if any(name.startswith("?") for name in names):
        return False
    least = dims.substitute(size, {name: dims.symbol(name) + 1 for name in names})
    if -1 not in written and not dims.is_nonnegative(least):
        return True
    if op.attr("allowzero") or axis >= len(source):
        return False
    is_regrouping = dims.symbols(size) <= names and _regroups(source, written)
    return not is_regrouping and not dims.is_nonnegative(least - 1)


def _regroups(source: Shape, written: Sequence[Dim]) -> bool:
    """Whether the sizes fit wherever they divide, as `[S // 4, 4]` does. No copy fits there."""
    copied = (new or old for new, old in zip(written, chain(source, repeat(0)), strict=False))
    before, after = (dims.estimate(dims.product(each), _ROUND_SIZE) for each in (source, copied))
    return before == after


def _differ_in_size(source: Shape, target: Shape) -> bool:
    """Whether one shape always has more elements, by a fixed number or by a fixed ratio."""
    a, b = dims.product(source), dims.product(target)
    if a is None or b is None or a == b:
        return False
    m, n = dims.estimate(a), dims.estimate(b)
    return dims.differ(a, b) or (m != n and m * n != 0 and a * n == b * m)


@factors_for("Reshape")
def _reshape(op: Op) -> FactorMap:
    if op.input("shape") is not None:
        return _unproven(op, reshape_target(op))
    source, target = shape_of(op.operands[0]), _declared(op)
    if source is None:
        return FactorMap([], [fresh(target, Role.WHOLE)])
    if _differ_in_size(source, target):
        raise op.error(f"{op.operands[0].type} and {op.results[0].type} differ in size")
    return regroup(source, target)


@factors_for("Flatten")
def _flatten(op: Op) -> FactorMap:
    layout, axis = fresh(ranked(op.operands[0])), op.attr("axis")
    axis = axis if axis == len(layout) else axis_of(op, axis, len(layout))
    return FactorMap([layout], [[tuple(layout[:axis]), tuple(layout[axis:])]], linear=_LINEAR)


def static_ints(op: Op, operand: str) -> tuple[int, ...]:
    values = ints_of(op.input(operand))
    if values is None:
        raise NoFactorsError
    return values


@factors_for("Unsqueeze")
def _unsqueeze(op: Op) -> FactorMap:
    layout, written = fresh(ranked(op.operands[0])), static_ints(op, "axes")
    result: list[Axis] = list(layout)
    for axis in sorted(axis_of(op, axis, len(layout) + len(written)) for axis in written):
        result.insert(axis, ())
    return FactorMap([layout], [result], linear=_LINEAR)


@factors_for("Squeeze")
def _squeeze(op: Op) -> FactorMap:
    shape = ranked(op.operands[0])
    if ints_of(op.input("axes")) == ():  # ONNX then squeezes no axis, and onnxruntime every one.
        return FactorMap([], [None])
    if op.input("axes") is not None:
        axes = {axis_of(op, axis, len(shape)) for axis in static_ints(op, "axes")}
    elif all(isinstance(dim, int) for dim in shape):
        axes = {axis for axis, dim in enumerate(shape) if dim == 1}
    else:
        raise NoFactorsError
    layout = fresh(shape)
    for axis in axes:
        unify(op, shape[axis], 1)
    # Without axes, a part of size 1 would be squeezed too.
    whole = axes if op.input("axes") is not None else range(len(shape))
    result = [factor for axis, factor in enumerate(layout) if axis not in axes]
    return FactorMap([layout], [result], linear=_LINEAR).whole(*whole)


def permutation(op: Op) -> tuple[int, ...]:
    rank = len(ranked(op.operands[0]))
    perm = tuple(axis_of(op, axis, rank) for axis in op.attr("perm", range(rank)[::-1]))
    if sorted(perm) != list(range(rank)):
        raise op.error(f"perm {list(perm)} is not an order of {rank} axes")
    return perm


@factors_for("Transpose")
def _transpose(op: Op) -> FactorMap:
    layout = fresh(ranked(op.operands[0]))
    return FactorMap([layout], [[layout[axis] for axis in permutation(op)]], linear=_LINEAR)


@factors_for("Expand")
def _expand(op: Op) -> FactorMap:
    source = ranked(op.operands[0])
    if op.input("shape") is not None:
        written = dims_of(op.input("shape"))
        if written is None:
            written = (None,) * len(_unproven(op).results[0] or ())
        return _unproven(op, broadcast_shapes(op, [source, written]))
    target = _declared(op)
    spread = broadcast_shapes(op, [source, target])
    if len(spread) != len(target) or any(map(dims.differ, spread, target)):
        raise op.error(f"{op.operands[0].type} does not broadcast to {op.results[0].type}")
    result = fresh(target)
    return FactorMap([aligned(source, result)], [result], linear=_LINEAR)


@factors_for("ConstantOfShape")
def _constant_of_shape(op: Op) -> FactorMap:
    if op.operands:
        factors = _unproven(op, dims_of(op.operands[0]))
    else:
        factors = FactorMap([], [fresh(_declared(op))])
    value = op.attr("value")
    factors.dtypes = [DType.F32 if value is None else value.dtype]
    return factors


@factors_for("Tile")
def _tile(op: Op) -> FactorMap:
    layout, repeats = fresh(ranked(op.operands[0])), dims_of(op.input("repeats"))
    if repeats is None:
        return FactorMap([], [fresh([None] * len(layout), Role.WHOLE)])
    if len(repeats) != len(layout):
        raise op.error(f"needs {len(layout)} repeats, not {len(repeats)}")
    copies = fresh(repeats, Role.POSITIONAL)
    return FactorMap([layout], [list(zip(copies, layout, strict=True))], linear=_LINEAR)


@factors_for("Concat")
def _concat(op: Op) -> FactorMap:
    shapes = [ranked(value) for value in op.operands]
    if len({len(shape) for shape in shapes}) != 1:
        raise op.error("needs operands of one rank")
    axis = axis_of(op, op.attr("axis"), len(shapes[0]))
    shared = fresh(shapes[0])
    for shape in shapes[1:]:
        for index, factor in enumerate(shared):
            if index != axis:
                factor.size = unify(op, factor.size, shape[index])
    pieces = fresh(shape[axis] for shape in shapes)
    return FactorMap(
        [[*shared[:axis], piece, *shared[axis + 1 :]] for piece in pieces],
        [[*shared[:axis], Sum(tuple(pieces)), *shared[axis + 1 :]]],
        linear=(tuple(range(len(pieces))),),
    )


def split_sizes(op: Op) -> list[Dim | None]:
    """The pieces' sizes: from the operand, `num_outputs`, or else the result types."""
    shape, count = ranked(op.operands[0]), len(op.results)
    axis = axis_of(op, op.attr("axis"), len(shape))
    total = shape[axis]
    if op.input("split") is not None:
        return list(dims_of(op.input("split")) or [None] * count)
    if op.attr("num_outputs") is None:
        pieces = [shape_of(result) for result in op.results]
        return [piece[axis] if piece and len(piece) == len(shape) else None for piece in pieces]
    if total is None:
        return [None] * count
    chunk = dims.ceil_div(total, count)
    return [*[chunk] * (count - 1), total - chunk * (count - 1)]


@factors_for("Split")
def _split(op: Op) -> FactorMap:
    shared = fresh(ranked(op.operands[0]))
    axis, sizes = axis_of(op, op.attr("axis"), len(shared)), split_sizes(op)
    if len(sizes) != len(op.results):
        raise op.error(f"has {len(sizes)} sizes for {len(op.results)} results")
    known = [size for size in sizes if size is not None]
    if len(known) == len(sizes) and dims.differ(sum(known), shared[axis].size):
        raise op.error(f"sizes {known} do not add up to {shared[axis].size}")
    in_types = len(op.operands) == 1 and op.attr("num_outputs") is None
    pieces = fresh(sizes, Role.PARALLEL if in_types else Role.WHOLE)
    return FactorMap(
        [[*shared[:axis], Sum(tuple(pieces)), *shared[axis + 1 :]]],
        [[*shared[:axis], piece, *shared[axis + 1 :]] for piece in pieces],
        linear=_LINEAR,
    )


@factors_for("Pad")
def _pad(op: Op) -> FactorMap:
    shape, pads = ranked(op.operands[0]), dims_of(op.input("pads"))
    axes = range(len(shape)) if op.input("axes") is None else static_ints(op, "axes")
    if pads is None or len(pads) != 2 * len(axes):
        raise NoFactorsError
    source = fresh(shape)
    result = list(source)
    for index, written in enumerate(axes):
        axis, (before, after) = axis_of(op, written, len(shape)), pads[index :: len(axes)]
        if before != 0 or after != 0:
            size = shape[axis]
            source[axis].role = Role.WHOLE
            result[axis] = Factor(None if size is None else size + before + after, Role.WHOLE)
    return FactorMap([source], [result])


@factors_for("Range")
def _range(op: Op) -> FactorMap:
    start, limit, step = (dims_of(value) for value in op.operands)
    if not (start and limit and step and isinstance(step[0], int) and step[0]):
        raise NoFactorsError
    gap = limit[0] - start[0] if step[0] > 0 else start[0] - limit[0]
    return FactorMap([], [[Factor(dims.maximum(dims.ceil_div(gap, abs(step[0])), 0), Role.WHOLE)]])
