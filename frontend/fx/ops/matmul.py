"""Matrix products. Operands take the result's type, which is what autocast does to them."""

from __future__ import annotations

import string
from collections.abc import Sequence
from typing import Any

from ....base.dims import product
from ....base.dtypes import DType
from ....dialects.tensor.routing import experts_of_runs
from ..call import Call, Operand, Value, in_kind_of_result, rank, shape
from ..registry import aten, register_converter


@aten("matmul", "mm", "bmm", "mv", "dot", "linalg_matmul")
def matmul(c: Call, a: Value, b: Value, out_dtype: DType | None = None) -> Value:
    return c.apply("MatMul", a, b, dtype=c.dtype)


@aten("linear")
def linear(c: Call, x: Value, weight: Value, bias: Value | None = None) -> Value:
    """The weight keeps torch's layout: it is copied, not transposed, and tied ones stay one."""
    y = matmul(c, x, c.transpose(c.cast(weight, c.dtype), [1, 0] if rank(weight) == 2 else [0]))
    return y if bias is None else c.apply("Add", y, bias, dtype=c.dtype)


@aten("addmm", "baddbmm", "addmv")
def addmm(
    c: Call,
    bias: Value,
    a: Value,
    b: Value,
    beta: Operand = 1,
    alpha: Operand = 1,
    out_dtype: DType | None = None,
) -> Value:
    alpha, beta = (in_kind_of_result(c, number) for number in (alpha, beta))
    y = c.scaled(matmul(c, a, b), alpha)
    return c.apply("Add", y, c.scaled(c.cast(bias, c.dtype), beta), dtype=c.dtype) if beta else y


@aten("outer", "ger")
def outer(c: Call, a: Value, b: Value) -> Value:
    return c.mul(c.unsqueeze(a, 1), b)


@aten("tensordot")
def tensordot(c: Call, a: Value, b: Value, dims_a: Sequence[int], dims_b: Sequence[int]) -> Value:
    def matrix(x: Value, dims: Sequence[int]) -> Value:
        inner = [dim % rank(x) for dim in dims]
        kept = [axis for axis in range(rank(x)) if axis not in inner]
        sizes = [product(shape(x)[axis] for axis in axes) for axes in (kept, inner)]
        return c.reshape(c.transpose(x, [*kept, *inner]), sizes)

    return c.reshape(matmul(c, matrix(a, dims_a), c.transpose(matrix(b, dims_b), [1, 0])), c.shape)


@aten("einsum")
def einsum(c: Call, equation: str, tensors: Sequence[Value], path: Any = None) -> Value:
    equation = equation.replace(" ", "")
    if "->" not in equation:
        once = sorted(label for label in equation if label.isalpha() and equation.count(label) == 1)
        equation += "->" + "..." * ("..." in equation) + "".join(once)
    if "..." in equation:
        equation = _without_odd_ellipses(equation, [*map(rank, tensors)])
    # TensorRT takes lower-case labels only.
    labels = dict.fromkeys(filter(str.isalpha, equation))
    if len(labels) <= len(string.ascii_lowercase):
        names = dict(zip(map(ord, labels), string.ascii_lowercase, strict=False))
        equation = equation.translate(names)
    return c.apply("Einsum", *tensors, dtype=c.dtype, equation=equation)


def _without_odd_ellipses(equation: str, ranks: Sequence[int]) -> str:
    """ONNX's ellipses stand for equally many axes, and are not summed. Others become labels."""
    operands, result = equation.split("->")
    terms = operands.split(",")
    counts = [n + 3 - len(term) for term, n in zip(terms, ranks, strict=True) if "..." in term]
    if len(set(counts)) == 1 and "..." in result:
        return equation
    labels = "".join(c for c in string.ascii_letters if c not in equation)[: max(counts, default=0)]
    for count in (*counts, len(labels)):
        equation = equation.replace("...", labels[len(labels) - count :], 1)
    return equation


@aten("_grouped_mm")
def grouped_mm(
    c: Call,
    x: Value,
    weights: Value,
    offs: Value | None = None,
    bias: None = None,
    out_dtype: DType | None = None,
) -> Value:
    """Consecutive rows, ending at `offs`, each times their own matrix."""
    if offs is None:
        return matmul(c, x, weights)
    count = shape(weights)[0]
    if (rank(x), rank(weights)) != (2, 3) or not isinstance(count, int) or bias is not None:
        raise c.refuse("only rows of a matrix times a fixed number of matrices are supported")
    experts = experts_of_runs(c, offs, shape(x)[0])
    return c.op("tensor.routed_matmul", c.cast(x, c.dtype), c.cast(weights, c.dtype), experts)


register_converter("transformers.grouped_mm_fallback")(grouped_mm)
