"""Folding: what an op's operands and types prove about it, applied one op at a time.

Frontends fold each op as they make it, and `canonicalize` folds what other rewrites expose.
"""

from __future__ import annotations

from typing import cast

from xdsl.ir import SSAValue
from xdsl.traits import HasFolder

from ....base.dtypes import DType
from ....ir.builder import Builder
from ....ir.core_ops import ConstantOp, DimsOp
from ....ir.op import Op
from ....ir.types import dtype_of
from ..shape_operands import proven_types, without_shape
from .equalities import apply_equalities
from .evaluate import evaluate
from .forms import HasPlainerForm

__all__ = ["apply_equalities", "fold"]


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
