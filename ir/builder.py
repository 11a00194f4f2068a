"""Builds ops with their types inferred."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, cast

import numpy.typing as npt
from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Block, Region, SSAValue

from ..base.dims import Dim
from ..base.dtypes import DType
from ..base.weights import Dense, Weight
from .inference import infer
from .lookup import create_op
from .names import set_name
from .op import Op
from .query import known_shape
from .types import UNKNOWN, ValueType, dtype_of, shape_of, tensor
from .xdsl_internals import set_type

Operand: TypeAlias = SSAValue | Sequence[Dim] | None
"""A value, an omitted operand, or a list that stands for an i64 vector."""


class Builder:
    """Inserts ops before an op, taking its location, or at the end of a block."""

    def __init__(self, where: Op | Block, location: LocationAttr | None = None) -> None:
        self.where = where
        self.location = location or (where.location if isinstance(where, Op) else None)

    @classmethod
    def after(cls, value: SSAValue) -> Builder:
        """A builder that inserts just after the definition of `value`."""
        owner = value.owner
        if isinstance(owner, Block):
            return cls(cast("Op | None", owner.first_op) or owner)
        assert owner.parent is not None
        return cls(cast("Op | None", owner.next_op) or owner.parent, owner.location)

    def insert(self, op: Op) -> Op:
        if self.location is not None:
            op.location = self.location
        if isinstance(self.where, Block):
            self.where.add_op(op)
        else:
            assert self.where.parent is not None
            self.where.parent.insert_op_before(op, self.where)
        return op

    def create(
        self,
        kind: str,
        inputs: Sequence[Operand],
        attributes: Mapping[str, Any] | None = None,
        results: int | Sequence[ValueType] = 1,
        regions: Mapping[str, Region] | None = None,
    ) -> Op:
        """Insert an op. `results` is its result types, or how many to infer."""
        values = [v if v is None or isinstance(v, SSAValue) else self.dims(v) for v in inputs]
        types = [UNKNOWN] * results if isinstance(results, int) else results
        op = self.insert(create_op(kind, values, types, attributes, regions))
        if isinstance(results, int):
            for result, inferred in zip(op.results, infer(op), strict=True):
                set_type(result, inferred)
        return op

    def op(self, kind: str, /, *inputs: Operand, **attributes: Any) -> SSAValue:
        """Insert an op with one result, and return that."""
        return self.create(kind, inputs, attributes).results[0]

    def constant(
        self, value: Weight | npt.ArrayLike, dtype: DType | None = None, name: str | None = None
    ) -> SSAValue:
        weight = value if isinstance(value, Weight) else Dense.of(value, dtype)
        kind = tensor(weight.dtype, weight.shape)
        [result] = self.create("Constant", (), {"value": weight}, [kind]).results
        set_name(result, name)
        return result

    def like(self, value: npt.ArrayLike, other: SSAValue) -> SSAValue:
        """A constant of the element type of `other`."""
        return self.constant(value, dtype_of(other))

    def dims(self, values: Dim | Sequence[Dim], dtype: DType = DType.I64) -> SSAValue:
        """An integer scalar or vector whose elements may be symbolic or depend on the rank."""
        items = tuple(values) if isinstance(values, Sequence) else (values,)
        if all(isinstance(item, int) for item in items):
            return self.constant(cast("Any", values), dtype)
        kind = tensor(dtype, [len(items)] if isinstance(values, Sequence) else [])
        return self.create("dims", (), {"values": items}, [kind]).results[0]

    def range(self, start: Dim, stop: Dim) -> SSAValue:
        """The i64 vector from `start` up to `stop`. The caller vouches for `start <= stop`."""
        bounds = [self.dims(bound) for bound in (start, stop, 1)]
        return self.create("Range", bounds, results=[tensor(DType.I64, [stop - start])]).results[0]

    def reshape(self, x: SSAValue, shape: Sequence[Dim | None]) -> SSAValue:
        return self._to_shape("Reshape", x, shape)

    def expand(self, x: SSAValue, shape: Sequence[Dim | None]) -> SSAValue:
        """Broadcast to `shape`, which is the whole shape of the result."""
        return self._to_shape("Expand", x, shape)

    def _to_shape(self, kind: str, x: SSAValue, shape: Sequence[Dim | None]) -> SSAValue:
        if shape_of(x) == tuple(shape):
            return x
        return self.create(kind, [x], results=[tensor(dtype_of(x), shape)]).results[0]

    def transpose(self, x: SSAValue, perm: Sequence[int]) -> SSAValue:
        return x if list(perm) == sorted(perm) else self.op("Transpose", x, perm=perm)

    def move(self, x: SSAValue, source: int, destination: int) -> SSAValue:
        """`x` with one axis moved, and the others in their order."""
        perm = list(range(len(known_shape(x))))
        perm.insert(destination % len(perm), perm.pop(source))
        return self.transpose(x, perm)

    def cast(self, x: SSAValue, to: DType) -> SSAValue:
        return x if dtype_of(x) == to else self.op("Cast", x, to=to)

    def times(self, x: SSAValue, factor: float) -> SSAValue:
        return x if factor == 1 else self.op("Mul", x, self.like(factor, x))

    def slice(self, x: SSAValue, axis: int, start: Dim, stop: Dim) -> SSAValue:
        """`x[start:stop]` along `axis`. The caller vouches that `0 <= start <= stop <= size`."""
        shape = list(known_shape(x))
        if start == 0 and stop == shape[axis]:
            return x
        shape[axis] = stop - start
        kind = tensor(dtype_of(x), shape)
        return self.create("Slice", [x, [start], [stop], [axis]], results=[kind]).results[0]

    def split(self, x: SSAValue, axis: int, sizes: Sequence[Dim]) -> list[SSAValue]:
        shape = known_shape(x)
        axis %= len(shape)
        types = [tensor(dtype_of(x), (*shape[:axis], n, *shape[axis + 1 :])) for n in sizes]
        return list(self.create("Split", [x], {"axis": axis}, types).results)

    def concat(self, values: Sequence[SSAValue], axis: int) -> SSAValue:
        return values[0] if len(values) == 1 else self.op("Concat", *values, axis=axis)
