"""Folds a Mul by a constant vector into the constants that its operand is computed with."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Final, NamedTuple

import numpy as np
from xdsl.ir import SSAValue

from ...base.dtypes import DType
from ...base.quant_formats import COMPUTE_TYPES
from ...base.weights import Dense, Weight
from ...base.weights.scaled import Scaled
from ...base.weights.views import reshaped
from ...dialects.quant.ops import DequantizeOp
from ...ir.builder import Builder
from ...ir.edit import replace
from ...ir.factors import FactorMap, factors_in, factors_of
from ...ir.names import name_of
from ...ir.op import Op
from ...ir.per_rank import depends_on_rank
from ...ir.query import known_weight, producer, weight_of
from ...ir.types import dtype_of, stated_dims
from .rescaling import rename

_LEAST_F16_FACTOR: Final = 1 / 16
"""Scales in f16 are near its smallest numbers already."""


class _Fold(NamedTuple):
    """An operand to scale along `axis`. It is a constant, or a value that is scaled by others."""

    op: Op
    operand: int
    axis: int


def fold_factors(product: SSAValue) -> bool:
    """Remove the Mul that gives `product`, if norms, biases and weights' scales can take it on."""
    mul = producer(product)
    assert mul is not None
    x, factors = mul.operands[0], known_weight(mul.operands[1])
    if depends_on_rank(factors):
        return False
    vector = reshaped(factors, factors.shape[:1])
    folds = _folds(_Fold(mul, 0, len(stated_dims(x)) - len(factors.shape)), vector)
    if folds is None:
        return False
    for op, index, axis in folds:
        value = op.input(index)
        assert value is not None
        if (weight := weight_of(value)) is not None:
            new = Builder(op).constant(_scaled(weight, vector, axis), name=name_of(value))
            op.set_input(index, value := new)
        rename(value)
    replace(mul, [mul.operands[0]])
    return True


def _scaled(weight: Weight, vector: Weight, axis: int) -> Weight:
    if weight.shape:
        return Scaled(weight, vector, axis)
    product = vector.array().astype(np.float32) * weight.array().astype(np.float32)
    return Dense.of(product.astype(weight.dtype.numpy))


def _folds(fold: _Fold, vector: Weight) -> list[_Fold] | None:
    """All operands that change if this one is scaled, or None if some other op would notice."""
    value = fold.op.input(fold.operand)
    if value is None or dtype_of(value) not in COMPUTE_TYPES:
        return None
    if (weight := weight_of(value)) is not None:
        # A scalar becomes a vector, which is broadcast along the last axis.
        is_last = fold.axis == len(stated_dims(fold.op.results[0])) - 1
        fits = weight.shape[fold.axis] == vector.shape[0] if weight.shape else is_last
        is_small = len(weight.shape) < 2 or isinstance(fold.op, DequantizeOp)
        return [fold] if fits and is_small else None
    op = producer(value)
    if op is None or len(op.results) > 1 or not (value.has_one_use() and stated_dims(value)):
        return None
    if isinstance(op, DequantizeOp):
        ways = _through_scales(op, fold.axis, vector)
    else:
        ways = _through(op, factors_of(op), fold.axis)
    for way in ways:
        found = [_folds(each, vector) for each in way]
        if way and None not in found:
            return [*(each for folds in found for each in folds or ()), fold]
    return None


def _through_scales(op: DequantizeOp, axis: int, vector: Weight) -> Iterator[list[_Fold]]:
    """Scales can take the factors if there are different ones for each place on the axis."""
    if op.axis is None or (op.axis % len(stated_dims(op.q)) == axis) == bool(op.block):
        return
    least = vector.array().astype(np.float32).min()
    if dtype_of(op.scale) is not DType.F16 or least >= _LEAST_F16_FACTOR:
        yield [_Fold(op, 1, axis if op.block else 0)]


def _through(op: Op, factors: FactorMap | None, axis: int) -> Iterator[list[_Fold]]:
    """Each set of operands that, scaled by positive factors, scale the result along `axis`."""
    if factors is None or len(along := [*factors_in((factors.results[0] or ())[axis])]) != 1:
        return
    sets = factors.linear
    if op.kind in ("LayerNormalization", "RMSNormalization") or factors.bias is not None:
        sets = ((1, 2)[: len(op.operands) - 1],)
    elif op.kind in ("Cast", "LeakyRelu", "Relu"):
        sets = ((0,),)
    for indices in sets:
        way: list[_Fold] = []
        for index in indices:
            layout = factors.operands[index]
            axes = [i for i, each in enumerate(layout or ()) if [*factors_in(each)] == along]
            if len(axes) == 1 or (layout is not None and not layout):
                way.append(_Fold(op, index, axes[0] if axes else axis))
        if len(way) == len(indices):
            yield way
