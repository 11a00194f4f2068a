"""Experts whose weights are gathered for each token, and ONNX's GroupedMatMul."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from xdsl.ir import SSAValue

from ...base.dims import Dim, product
from ...base.dtypes import DType
from ...dialects.tensor.factors.layout import permutation
from ...dialects.tensor.routing import REGROUPINGS, checked, from_grouped_matmul
from ...ir.builder import Builder
from ...ir.declined import Declined
from ...ir.factors import Axis, Factor, Layout, Role, factors_of, size_of
from ...ir.graph import GraphOp
from ...ir.op import Op
from ...ir.query import known_dims, users
from ...ir.types import dtype_of, shape_of, stated_dims
from ...rewrite.passes import Session
from .pieces import TOKEN, Pieces, joined, labelled, permuted, spread
from .trial import attempt, is_stored

_MATRIX = ("rows", "columns")


def fuse_gathered(graph: GraphOp, _: Session) -> int:
    count = 0
    for op in graph.ops:
        if op.parent is not None and op.kind == "GroupedMatMul":
            count += attempt(op, partial(from_grouped_matmul, op))
        elif op.parent is not None and _picks_matrices(op):
            shape = stated_dims(op.results[0])
            pieces = labelled(known_dims(op.results[0]), [*[TOKEN] * (len(shape) - 2), *_MATRIX])
            for matmul, index, found in list(_matmuls(op.results[0], pieces)):
                count += attempt(matmul, partial(_routed, op, matmul, index, found))
    return count


def _picks_matrices(op: Op) -> bool:
    if op.kind not in ("Gather", "GatherND") or len(shape := stated_dims(op.operands[0])) != 3:
        return False
    stack, indices = op.operands
    if op.kind == "Gather":
        is_first = op.attr("axis") % 3 == 0
    else:
        is_first = not op.attr("batch_dims") and stated_dims(indices)[-1:] == (1,)
    is_known = None not in (shape_of(op.results[0]) or (None,)) and 1 not in shape
    return is_first and is_known and is_stored(stack) and not is_stored(indices)


def _matmuls(value: SSAValue, pieces: Pieces) -> Iterator[tuple[Op, int, list[Pieces]]]:
    """The matmuls that read the gathered matrices, with the pieces of each axis of that operand."""
    try:
        axes = spread(pieces, known_dims(value))
    except Declined:
        return
    for op in users(value):
        if op.kind in (*REGROUPINGS, "Cast"):
            yield from _matmuls(op.results[0], pieces)
        elif op.kind == "Transpose":
            yield from _matmuls(op.results[0], joined(axes[axis] for axis in permutation(op)))
        elif op.kind in ("MatMul", "Einsum") and len(op.operands) == len(set(op.operands)) == 2:
            yield op, list(op.operands).index(value), axes


def _routed(gather: Op, matmul: Op, index: int, axes: list[Pieces], b: Builder) -> SSAValue:
    factors, is_float = factors_of(matmul), dtype_of(matmul.results[0]).is_float
    if factors is None or not is_float or matmul.parent is not gather.parent:
        raise Declined("is no product of floats beside its Gather")
    own, other = factors.operands[index] or (), factors.operands[1 - index] or ()
    kinds = [{piece.label for piece in axis} for axis in axes]
    if any([kind for kind in kinds if label in kind] != [{label}] for label in _MATRIX):
        raise Declined("the matrices are reshaped")
    first, second = (own[kinds.index({label})] for label in _MATRIX)
    is_turned = isinstance(second, Factor) and second.role is Role.REDUCED
    inner, columns = (second, first) if is_turned else (first, second)
    result = list(factors.results[0] or ())
    if columns not in result or columns in other or inner in result:
        raise Declined("is no product by each matrix")
    rows = [axis for axis in result if axis is not columns]
    sizes = _sizes(rows)
    count = product(sizes)

    stack = _stack_as(b, gather, matmul.operands[index])
    shape, order = known_dims(stack), [0, 2, 1] if is_turned else [0, 1, 2]
    w = permuted(b, stack, shape, order, [shape[axis] for axis in order])
    tokens = [piece for piece in joined(axes) if piece.label == TOKEN]
    stored = sorted(tokens, key=lambda piece: piece.key)
    layout = [axis for axis, kind in zip(own, kinds, strict=True) if kind == {TOKEN}]
    order = [stored.index(piece) for piece in tokens]
    chosen = checked(b, gather.operands[1], shape[0])
    chosen = permuted(b, chosen, [piece.size for piece in stored], order, _sizes(layout))
    experts = b.reshape(_lined_up(b, chosen, layout, rows), [count])
    x = _lined_up(b, matmul.operands[1 - index], other, [*rows, inner])
    y = b.op("tensor.routed_matmul", b.reshape(x, [count, known_dims(w)[1]]), w, experts)
    y = b.reshape(y, [*sizes, known_dims(w)[2]])
    return _lined_up(b, y, [*rows, columns], result)


def _stack_as(b: Builder, gather: Op, operand: SSAValue) -> SSAValue:
    """The stack, with the casts that its gathered matrices go through."""
    casts: list[DType] = []
    while operand is not gather.results[0]:
        casts.append(dtype_of(operand))
        assert isinstance(operand.owner, Op)
        operand = operand.owner.operands[0]
    stack = gather.operands[0]
    for dtype in reversed(casts):
        stack = b.cast(stack, dtype)
    return stack


def _sizes(layout: Sequence[Axis]) -> list[Dim]:
    sizes = [size for size in map(size_of, layout) if size is not None]
    if len(sizes) != len(layout):
        raise Declined("a dim is unknown")
    return sizes


def _lined_up(b: Builder, value: SSAValue, layout: Layout, target: Sequence[Axis]) -> SSAValue:
    """`value` with the axes of `target`, repeated along those that it lacks."""
    present = [axis for axis in layout if size_of(axis) != 1]
    is_plain = all(isinstance(axis, Factor) and axis.role is not Role.WHOLE for axis in present)
    if not is_plain or any(axis not in target for axis in present):
        raise Declined("sums over more than the matrices' rows")
    order = [present.index(axis) for axis in target if axis in present]
    sizes = _sizes(target)
    shape = [size if axis in present else 1 for axis, size in zip(target, sizes, strict=True)]
    return b.expand(permuted(b, value, _sizes(present), order, shape), sizes)
