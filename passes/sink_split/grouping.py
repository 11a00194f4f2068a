"""The functions with which the rules build grouped ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final, TypeAlias, cast

import numpy as np
from xdsl.ir import SSAValue

from ...base.dims import Dim
from ...dialects.tensor.routing import experts_along, routed_bias, routed_product
from ...dialects.tensor.stacking import stack, stored_source
from ...ir.builder import Builder
from ...ir.declined import Declined
from ...ir.names import name_of
from ...ir.query import SMALL_CONSTANT_BYTES, array_of, known_shape, users, weight_of
from ...ir.types import dtype_of, shape_of
from ...rewrite.rules.builtins import single_use
from ...rewrite.rules.operators import equal
from .pieces import RULES

_SCALINGS: Final = ("quant.quantize", "quant.dequantize")
_Sizes: TypeAlias = Sequence[Dim] | SSAValue
"""Of the groups: as the types give them, or a vector that is computed at run time."""


@RULES.function
def all_equal(*values: SSAValue | None) -> bool:
    return all(equal(values[0], value) for value in values)


def _feeds(value: SSAValue, kinds: Sequence[str]) -> bool:
    """Whether `value`, perhaps quantized on the way, is the left operand of one of `kinds`."""
    return any(
        user.kind in kinds or (user.kind in _SCALINGS and _feeds(user.results[0], kinds))
        for user in users(value)
        if user.operands[0] is value and user.results
    )


@RULES.function
def feeds_matmul(*values: SSAValue) -> bool:
    return all(_feeds(value, ("MatMul", "Gemm")) for value in values)


@RULES.function
def feeds_grouped_matmul(value: SSAValue) -> bool:
    blocks = [user.results[0] for user in users(value) if user.kind == "quant.quantize_blocks"]
    kinds = ("tensor.grouped_matmul", "tensor.routed_matmul")
    return any(_feeds(each, kinds) for each in (value, *blocks))


@RULES.builder
def stacked(builder: Builder, *values: SSAValue) -> SSAValue:
    if len({value.type for value in values}) != 1 or None in (shape_of(values[0]) or (None,)):
        raise Declined("the weights are not known to have one shape")
    for value in values:
        source = stored_source(value)
        weight = weight_of(source)
        is_large = weight is not None and weight.nbytes > SMALL_CONSTANT_BYTES
        if is_large and not (single_use(source) and single_use(value)):
            name = name_of(source) or "a weight"
            raise Declined(f"{name} has other users, so a stack would store it twice")
    return stack(builder, values)


@RULES.builder
def stacked_vectors(builder: Builder, *values: SSAValue | None) -> SSAValue | None:
    """`[N]` or `[1, N]` operands as `[groups, N]`, and scalars as `[groups, 1]`."""
    present = [value for value in values if value is not None]
    if not present:
        return None
    shape = shape_of(present[0])
    if len(present) != len(values) or len({value.type for value in present}) != 1:
        raise Declined("the biases or zero points differ in shape")
    if shape is None or None in shape or any(size != 1 for size in shape[:-1]):
        raise Declined("a bias or zero point is not known to be a vector")
    return stack(builder, present, shape[-1:] or (1,))


@RULES.builder
def product_by_group(
    builder: Builder, x: SSAValue, stack: SSAValue, sizes: _Sizes, axis: int | None = None
) -> SSAValue:
    if isinstance(sizes, SSAValue):
        return routed_product(builder, x, stack, experts_along(builder, x, axis or 0, sizes))
    return builder.op("tensor.grouped_matmul", x, stack, sizes=sizes, axis=axis)


@RULES.builder
def sum_by_group(
    builder: Builder, x: SSAValue, stack: SSAValue, sizes: _Sizes, axis: int | None = None
) -> SSAValue:
    if isinstance(sizes, SSAValue):
        return routed_bias(builder, x, stack, experts_along(builder, x, axis or 0, sizes))
    return builder.op("tensor.grouped_bias", x, stack, sizes=sizes, axis=axis)


@RULES.builder
def grouped_gemm(
    builder: Builder,
    x: SSAValue,
    sizes: _Sizes,
    weights: Sequence[SSAValue],
    biases: Sequence[SSAValue | None],
    transposed: int,
    alpha: float,
    beta: float,
) -> SSAValue:
    present = [bias for bias in biases if bias is not None]
    if alpha != 1 or (present and beta != 1):
        raise Declined("the Gemm ops scale by alpha or beta")
    columns = known_shape(weights[0])[0 if transposed else 1]
    are_vectors = all(shape_of(bias) in ((columns,), (1, columns)) for bias in present)
    if len(present) not in (0, len(biases)) or not are_vectors:
        raise Declined("the Gemm ops do not all add one vector to every row")
    if all_equal(*weights):
        y = builder.op("Gemm", x, weights[0], transB=transposed or None)
    else:
        w = builder.transpose(stacked(builder, *weights), [0, 2, 1] if transposed else [0, 1, 2])
        y = product_by_group(builder, x, w, sizes)
    vectors = stacked_vectors(builder, *present)
    return y if vectors is None else sum_by_group(builder, y, vectors, sizes)


@RULES.builder
def per_row(builder: Builder, sizes: Sequence[Dim], *values: SSAValue | None) -> SSAValue | None:
    """A vector in which each one-element constant is repeated as often as its group has rows."""
    if all(value is None for value in values):
        return None
    arrays = [array for array in map(array_of, values) if array is not None and array.size == 1]
    if len(arrays) != len(values) or len({array.dtype for array in arrays}) != 1:
        raise Declined("the scales and zero points are not all constants of one type")
    if not all(isinstance(size, int) for size in sizes):
        raise Declined("the groups have scales of their own, and sizes that are not fixed")
    items = np.concatenate([array.reshape(1) for array in arrays])
    dtype = dtype_of(cast("SSAValue", values[0]))
    return builder.constant(np.repeat(items, cast("Sequence[int]", sizes)), dtype)
