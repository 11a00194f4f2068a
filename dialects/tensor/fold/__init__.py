"""Folding: what an op's operands and types prove about it, applied one op at a time.

Frontends fold each op as they make it, and `canonicalize` folds what other rewrites expose.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import cast

from xdsl.ir import Operation, SSAValue
from xdsl.traits import HasFolder

from ....base.dims import Dim
from ....base.dtypes import DType
from ....ir.builder import Builder
from ....ir.core_ops import ConstantOp, DimsOp
from ....ir.op import Op
from ....ir.query import dims_of, ints_of, known_shape, producer
from ....ir.traits import Hook, attach
from ....ir.types import dtype_of, shape_of
from ..shape_operands import proven_types, without_shape
from .equalities import apply_equalities, fix_cache_widths
from .evaluate import evaluate

__all__ = ["apply_equalities", "fix_cache_widths", "fold"]


def fold(op: Op) -> list[SSAValue] | None:
    """Simpler values for the results of `op`, or None if there are none.

    New ops go before `op`, which must be in a block; the caller then uses `edit.replace`.
    """
    if isinstance(op, ConstantOp | DimsOp):
        return None
    if (folder := op.get_trait(HasFolder)) and (kept := folder.fold(op)) is not None:
        return cast("list[SSAValue]", kept)
    if (form := op.get_trait(HasPlainerForm)) and (values := form.function(op)) is not None:
        return values
    if (values := _as_constants(op)) is not None:
        return values
    if (types := proven_types(op)) is not None:
        inputs, attributes = without_shape(op)
        return list(Builder(op).create(op.kind, inputs, attributes, types).results)
    return None


def _as_constants(op: Op) -> list[SSAValue] | None:
    arrays = evaluate(op)
    if arrays is None:
        return None
    dtypes = [dtype_of(result) for result in op.results]
    for array, dtype in zip(arrays, dtypes, strict=True):
        if array.dtype == object and (array.ndim > 1 or dtype not in (DType.I64, DType.I32)):
            return None
    builder = Builder(op)
    return [
        builder.dims(array.tolist(), dtype)
        if array.dtype == object
        else builder.constant(array, dtype)
        for array, dtype in zip(arrays, dtypes, strict=True)
    ]


class HasPlainerForm(Hook[Callable[[Op], list[SSAValue] | None]]):
    """Builds simpler ops for the results, if there are any. xDSL's `HasFolder` may build none."""


class _KeepsOperand(HasFolder):
    """An Identity, or a Cast to the type that the operand has."""

    @classmethod
    def fold(cls, op: Operation) -> list[SSAValue] | None:
        [x], to = op.operands, cast("Op", op).attr("to")
        # Saturation changes the infinities of an 8-bit float even when it is cast to its own type.
        is_kept = to is None or (to and to == dtype_of(x) and not to.name.startswith("F8"))
        return [x] if is_kept else None

    def verify(self, op: Operation) -> None:
        pass


attach(_KeepsOperand(), "Identity", "Cast")


@HasPlainerForm.on("CastLike")
def _cast_like(op: Op) -> list[SSAValue] | None:
    x, like = op.operands
    if not dtype_of(like):
        return None
    return [Builder(op).op("Cast", x, to=dtype_of(like), **op.attrs)]


@HasPlainerForm.on("SequenceAt")
def _sequence_at(op: Op) -> list[SSAValue] | None:
    source, position = producer(op.operands[0]), ints_of(op.operands[1])
    if source is None or position is None or len(position) != 1:
        return None
    [index] = position
    if source.kind == "SequenceConstruct":
        count = len(source.operands)
        return [source.operands[index]] if -count <= index < count else None
    sizes = _piece_sizes(source) if source.kind == "SplitToSequence" else None
    if sizes is None or not -len(sizes) <= index < len(sizes):
        return None
    x, builder = source.operands[0], Builder(op)
    axis, start = source.attr("axis") % len(known_shape(x)), sum(sizes[: index % len(sizes)])
    piece = builder.slice(x, axis, start, start + sizes[index])
    keep = source.input("split") is not None or source.attr("keepdims")
    return [piece if keep else builder.op("Squeeze", piece, [axis])]


def _piece_sizes(op: Op) -> list[Dim] | None:
    axis: int = op.attr("axis")
    shape, split = shape_of(op.operands[0]), op.input("split")
    written = (1,) if split is None else dims_of(split)
    if shape is None or not -len(shape) <= axis < len(shape) or written is None:
        return None
    if split is not None and shape_of(split):
        return list(written) if sum(written) == shape[axis] else None
    total, [chunk] = shape[axis], written
    if not isinstance(total, int) or not isinstance(chunk, int) or not 0 < total <= 4096 * chunk:
        return None
    return [min(chunk, total - start) for start in range(0, total, chunk)]
