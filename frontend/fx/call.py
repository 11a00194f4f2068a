"""What a converter builds with."""

from __future__ import annotations

import math
from collections.abc import Sequence, Set
from typing import Any, Final, TypeAlias, cast

import numpy as np
from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Block, SSAValue

from ...base.dims import Dim, Expr, product, symbols
from ...base.dtypes import DType
from ...base.dtypes import limits as limits
from ...base.errors import MeshwrightError
from ...ir.builder import Builder
from ...ir.types import TensorType, dtype_of, shape_of, tensor
from .program import Node
from .sizes import Sizes

Value: TypeAlias = SSAValue
Number: TypeAlias = Dim | float | bool
Operand: TypeAlias = Value | Number
"""A tensor or a Python number. A number that depends on data is a value too."""

_NUMBER_TYPES: Final[dict[type, DType]] = {bool: DType.BOOL, float: DType.F32}
_NORMAL_HALF_RANGE: Final = (6.2e-5, 65504)


def shape(x: Value) -> tuple[Dim, ...]:
    """The dims of a value in an imported graph, where all are known."""
    return cast("tuple[Dim, ...]", shape_of(x))


def rank(x: Value) -> int:
    return len(shape(x))


def replaced(dims: Sequence[Dim], axis: int, *sizes: Dim) -> tuple[Dim, ...]:
    return (*dims[:axis], *sizes, *dims[axis + 1 :])


def widened(dtype: DType) -> DType:
    """The type in which torch computes for a narrow float."""
    return DType.F32 if dtype.is_float and dtype.bits < 32 else dtype


def _kind(dtype: DType) -> int:
    return 2 if dtype.is_float else int(dtype.is_integer)


def _join(a: DType, b: DType) -> DType:
    if a == b or _kind(a) != _kind(b):
        return max(a, b, key=_kind)
    if a.is_float:
        return DType.F32 if a.bits == b.bits else max(a, b, key=lambda dtype: dtype.bits)
    return DType.of(np.promote_types(a.numpy, b.numpy))


class Call(Builder):
    """A builder for one node, which knows the result types that torch recorded for it."""

    def __init__(
        self,
        block: Block,
        location: LocationAttr | None,
        node: Node,
        types: Sequence[TensorType | None],
        sizes: Sizes,
        numbers: Set[SSAValue],
    ) -> None:
        super().__init__(block, location)
        self.node, self.types, self.sizes, self.numbers = node, types, sizes, numbers

    @property
    def dtype(self) -> DType:
        """The element type of the first result."""
        return next(kind for kind in self.types if kind is not None).dtype

    @property
    def shape(self) -> tuple[Dim, ...]:
        """The shape of the first result."""
        return self.shape_at(0)

    def shape_at(self, index: int) -> tuple[Dim, ...]:
        return cast("tuple[Dim, ...]", cast("TensorType", self.types[index]).shape)

    def refuse(self, reason: str) -> MeshwrightError:
        """The error for a form of the op that cannot be converted."""
        return MeshwrightError(
            f"{self.node.target} in {self.node.label}: {reason}", self.node.place
        )

    def tensor(self, x: Operand, dtype: DType) -> Value:
        """A tensor or number as a tensor of `dtype`."""
        if isinstance(x, SSAValue):
            return self.cast(x, dtype)
        if isinstance(x, Expr):
            return self.cast(self.dims(x), dtype)
        with np.errstate(over="ignore"):
            return self.constant(np.asarray(x).astype(dtype.numpy))

    def promote(self, *operands: Operand) -> DType:
        """torch's type promotion: scalar tensors, then numbers, count only for a higher kind."""
        tiers: dict[int, DType] = {}
        for x in operands:
            if isinstance(x, SSAValue) and x not in self.numbers:
                tier, dtype = int(rank(x) == 0), dtype_of(x)
            elif isinstance(x, SSAValue):
                tier, dtype = 2, DType.F32 if dtype_of(x).is_float else dtype_of(x)
            else:
                tier, dtype = 2, _NUMBER_TYPES.get(type(x), DType.I64)
            tiers[tier] = _join(tiers.get(tier, dtype), dtype)
        return max((tiers[tier] for tier in sorted(tiers)), key=_kind)

    def apply(
        self, kind: str, *operands: Operand, dtype: DType | None = None, **attrs: Any
    ) -> Value:
        """An op on operands that are brought to `dtype`, or else to their promoted type."""
        dtype = dtype or self.promote(*operands)
        return self.op(kind, *(self.tensor(x, dtype) for x in operands), **attrs)

    def arithmetic(self, kind: str, a: Operand, b: Operand, dtype: DType | None = None) -> Value:
        dtype = dtype or self.promote(a, b)
        if dtype is DType.BOOL:
            return self.cast(self.apply(kind, a, b, dtype=DType.I32), dtype)
        # torch does not round a number to a narrow float, in which it might overflow or vanish.
        if dtype is DType.F16 and not all(map(_fits_half, (a, b))):
            return self.cast(self.apply(kind, a, b, dtype=DType.F32), dtype)
        return self.apply(kind, a, b, dtype=dtype)

    def add(self, a: Operand, b: Operand) -> Value:
        return self.arithmetic("Add", a, b)

    def sub(self, a: Operand, b: Operand) -> Value:
        return self.arithmetic("Sub", a, b)

    def mul(self, a: Operand, b: Operand) -> Value:
        return self.arithmetic("Mul", a, b)

    def div(self, a: Operand, b: Operand) -> Value:
        """True division."""
        dtype = self.promote(a, b)
        return self.arithmetic("Div", a, b, dtype if dtype.is_float else DType.F32)

    def scaled(self, x: Value, factor: Operand) -> Value:
        return x if factor == 1 else self.mul(x, factor)

    def choose(self, condition: Value, a: Operand, b: Operand, dtype: DType | None = None) -> Value:
        dtype, condition = dtype or self.promote(a, b), self.cast(condition, DType.BOOL)
        # onnxruntime selects only among the common types.
        inner = DType.I32 if dtype in (DType.BOOL, DType.I8, DType.I16) else dtype
        chosen = self.op("Where", condition, self.tensor(a, inner), self.tensor(b, inner))
        return self.cast(chosen, dtype)

    def wide(self, x: Value) -> Value:
        return self.cast(x, widened(dtype_of(x)))

    def full(self, dims: Sequence[Dim], value: Operand, dtype: DType) -> Value:
        return self.expand(self.tensor(value, dtype), dims)

    def iota(self, size: Dim) -> Value:
        """0, 1, ... `size - 1`."""
        return self.range(0, size)

    def typed(
        self, kind: str, inputs: Sequence[Any], dtype: DType, dims: Sequence[Dim], **attrs: Any
    ) -> Value:
        """An op whose result type is given, not inferred."""
        return self.create(kind, inputs, attrs, [tensor(dtype, dims)]).results[0]

    def vector(self, items: Sequence[Dim | Value]) -> Value:
        """An i64 vector of sizes, of which some may depend on data."""
        sizes = [item for item in items if not isinstance(item, SSAValue)]
        if len(sizes) == len(items):
            return self.dims(sizes)
        return self.concat([self.reshape(self.tensor(item, DType.I64), [1]) for item in items], 0)

    def as_size(self, number: Value, symbol: Dim | None = None) -> Dim:
        """A symbol for a computed number. Lowering reads symbols from shapes, so it gets one."""
        symbol = self.sizes.fresh() if symbol is None else symbol
        self.typed("ConstantOfShape", [self.vector([number, 0])], DType.F32, [symbol, 0])
        return symbol

    def unsqueeze(self, x: Value, *axes: int) -> Value:
        return self.op("Unsqueeze", x, list(axes)) if axes else x

    def reduce(self, kind: str, x: Value, axes: Sequence[int], keep: bool = True) -> Value:
        """Reduce over `axes`; with none, over nothing."""
        if not axes:
            return x
        count = product(shape(x)[axis] for axis in axes) or 0
        if kind == "ReduceMean" and (count == 0 or any(s[0] == "?" for s in symbols(count))):
            # The mean of nothing is NaN in torch, and 0 in onnxruntime.
            total = self.reduce("ReduceSum", self.wide(x), axes, keep)
            return self.cast(self.div(total, count), dtype_of(x))
        return self.op(kind, x, list(axes), keepdims=int(keep))


def in_kind_of_result(c: Call, number: Operand) -> Operand:
    """An op with integer results truncates its float arguments first."""
    return int(number) if isinstance(number, float) and c.dtype.is_integer else number


def _fits_half(x: Operand) -> bool:
    if isinstance(x, SSAValue):
        return True
    low, high = _NORMAL_HALF_RANGE
    return not isinstance(x, Expr) and (x == 0 or not math.isfinite(x) or low < abs(x) <= high)
