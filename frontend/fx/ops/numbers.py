"""Python numbers that depend on data, or that dims cannot hold. They become scalar tensors.

Sizes that the inputs determine never get here: the importer takes torch's expression for them.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Final

from ....base.dims import Dim, product
from ....base.dtypes import DType
from ....ir.types import dtype_of
from ..call import Call, Operand, Value, shape
from ..registry import aten, register_converter
from .arithmetic import bitwise, compare, direct, floor_divide, not_equal, remainder, trunc
from .creation import unchanged
from .unary import rounding


@aten("sym_size", "sym_numel")
def size(c: Call, x: Value, dim: int | None = None) -> Dim | None:
    return product(shape(x)) if dim is None else shape(x)[dim]


@aten("item", "_local_scalar_dense")
def item(c: Call, x: Value) -> Value:
    # A value of its own, because a number promotes differently from the tensor that held it.
    return c.typed("Reshape", [x], dtype_of(x), [])


def _sum(c: Call, *terms: Dim | Value | list[Dim | Value]) -> Value:
    items = [item for term in terms for item in (term if isinstance(term, list) else [term])]
    return c.reduce("ReduceSum", c.vector(items), [0], keep=False)


_FUNCTIONS: Final[dict[str, Callable[..., Value]]] = {
    "operator.add": partial(direct, "Add"),
    "operator.sub": partial(direct, "Sub"),
    "operator.mul": partial(direct, "Mul"),
    "operator.neg": partial(direct, "Neg"),
    "operator.abs": partial(direct, "Abs"),
    "operator.pos": unchanged,
    "operator.truediv": partial(direct, "Div", dtype=DType.F64),
    "operator.floordiv": floor_divide,
    "operator.mod": remainder,
    "operator.pow": partial(direct, "Pow"),
    "operator.eq": partial(compare, "Equal"),
    "operator.ne": not_equal,
    "operator.lt": partial(compare, "Less"),
    "operator.le": partial(compare, "LessOrEqual"),
    "operator.gt": partial(compare, "Greater"),
    "operator.ge": partial(compare, "GreaterOrEqual"),
    "operator.and_": partial(bitwise, "And"),
    "operator.or_": partial(bitwise, "Or"),
    "math.floor": partial(rounding, "Floor"),
    "math.ceil": partial(rounding, "Ceil"),
    "math.trunc": trunc,
    "builtins.round": partial(rounding, "Round"),
    "torch.sym_int": trunc,
    "torch.sym_float": unchanged,
    "torch.sym_not": partial(direct, "Not"),
    "torch.sym_max": partial(direct, "Max"),
    "torch.sym_min": partial(direct, "Min"),
    "torch._sym_sqrt": partial(direct, "Sqrt", dtype=DType.F64),
    "torch.sym_sqrt": partial(direct, "Sqrt", dtype=DType.F64),
}


def _with_python_types(function: Callable[..., Value], c: Call, *operands: Operand) -> Value:
    """Python computes in 64 bits, so the operands are made plain tensors of that width."""
    dtype = c.promote(*operands)
    dtype = DType.F64 if dtype.is_float else dtype
    return function(c, *(c.op("Identity", c.tensor(x, dtype)) for x in operands))


for _name, _function in _FUNCTIONS.items():
    register_converter(_name)(partial(_with_python_types, _function))
register_converter("torch.sym_sum")(_sum)
