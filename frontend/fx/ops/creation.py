"""Ops that make, convert or overwrite whole tensors."""

from __future__ import annotations

from functools import partial
from typing import Any

from ....base.dims import Dim, maximum
from ....base.dtypes import DType
from ....ir.types import dtype_of
from ..aliases import reshape_back
from ..call import Call, Operand, Value, in_kind_of_result, shape
from ..registry import Alias, aten


def _filled(value: Operand, c: Call, *_: Any, dtype: DType | None = None) -> Value:
    return c.full(c.shape, value, c.dtype)


aten("zeros", "zeros_like", "new_zeros", "zero")(partial(_filled, 0))
aten("empty", "empty_like", "new_empty")(partial(_filled, 0))
aten("empty_strided", "new_empty_strided", "empty_permuted")(partial(_filled, 0))
aten("ones", "ones_like", "new_ones")(partial(_filled, 1))


@aten("full", "full_like", "fill")
def full(c: Call, like: Any, fill_value: Operand, dtype: DType | None = None) -> Value:
    return _filled(fill_value, c)


@aten("new_full")
def new_full(
    c: Call, x: Value, size: Any, fill_value: Operand, dtype: DType | None = None
) -> Value:
    return _filled(fill_value, c)


@aten("scalar_tensor")
def scalar_tensor(c: Call, value: Operand, dtype: DType | None = None) -> Value:
    # A copy, because the number itself would still promote as a number.
    return c.op("Identity", value) if isinstance(value, Value) else _filled(value, c)


@aten("arange")
def arange(c: Call, *bounds: Operand, dtype: DType | None = None, step: Operand = 1) -> Value:
    start, _, step = (0, *bounds, step) if len(bounds) == 1 else (*bounds, step)[:3]
    start, step = (in_kind_of_result(c, number) for number in (start, step))
    values = c.iota(c.shape[0])
    if c.promote(start, step).is_float:
        values = c.cast(values, DType.F64 if c.dtype is DType.F64 else DType.F32)
    values = c.scaled(values, step)
    return values if start == 0 else c.add(values, start)


@aten("linspace.default")
def linspace(c: Call, start: float, end: float, steps: Dim, dtype: DType | None = None) -> Value:
    """Each half counts from its own end, as in torch, so that integers round alike."""
    first, last = (c.tensor(in_kind_of_result(c, number), DType.F64) for number in (start, end))
    step = c.div(c.sub(last, first), c.apply("Max", steps - 1, 1, dtype=DType.F64))
    done = c.cast(c.iota(steps), DType.F64)
    rising, falling = (
        c.add(first, c.mul(step, done)),
        c.sub(last, c.mul(step, c.sub(steps - 1, done))),
    )
    return c.choose(c.apply("Less", done, maximum(steps // 2, 1)), rising, falling)


@aten("eye")
def eye(c: Call, *_: Dim, dtype: DType | None = None) -> Value:
    return c.op("Equal", c.unsqueeze(c.iota(c.shape[0]), 1), c.iota(c.shape[1]))


@aten("one_hot")
def one_hot(c: Call, x: Value, num_classes: Dim = -1) -> Value:
    if num_classes == -1:
        raise c.refuse("the number of classes must be given")
    return c.op("Equal", c.unsqueeze(x, -1), c.iota(c.shape[-1]))


def _triangle(kind: str, c: Call, x: Value, diagonal: Operand = 0) -> Value:
    rows, columns = map(c.iota, shape(x)[-2:])
    edge = c.unsqueeze(rows if diagonal == 0 else c.add(rows, diagonal), 1)
    return c.choose(c.op(kind, columns, edge), x, 0, dtype_of(x))


# Comparing positions, unlike Trilu, can be divided along the rows.
aten("tril")(partial(_triangle, "LessOrEqual"))
aten("triu")(partial(_triangle, "GreaterOrEqual"))


@aten("to", "type_as", "contiguous", alias=Alias.IF_UNCHANGED, write_back=reshape_back)
@aten("alias", "detach", "requires_grad", alias=Alias.ALWAYS, write_back=reshape_back)
@aten("resolve_conj", "resolve_neg", alias=Alias.ALWAYS, write_back=reshape_back)
@aten("_to_copy", "clone", "lift_fresh", "lift_fresh_copy")
def unchanged(c: Call, x: Value, *_: Any, dtype: DType | None = None, copy: bool = False) -> Value:
    return x


@aten("copy")
def copy(c: Call, x: Value, source: Operand, non_blocking: bool = False) -> Value:
    return c.expand(c.tensor(source, c.dtype), c.shape)
