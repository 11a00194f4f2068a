"""Matmuls, convolutions and their kin."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Final

from ..findings import Fault
from ..indices import Indices, follow, trailing
from ..step import Step, rule
from ..terms import FIRST, NOT_LINEAR, Linear, opaque
from ..values import Value, Zeros
from .routes import with_experts

_MICROSOFT: Final = "com.microsoft"


def _product(
    step: Step, operands: Mapping[int, Indices], result: Indices, bias: int | None = None
) -> list[Value]:
    summed = {index for indices in operands.values() for index in indices} - {*result}
    [y] = follow(step, operands, [result], Linear(multiplies=operands), summed)
    added = None if bias is None else step.get(bias)
    if bias is not None and added and added.zeros is not Zeros.EVERYWHERE:
        if y.partial and not added.partial:
            message = "adds its bias to a partial sum, so that counts once for each rank"
            raise Fault(message, certain=y.of_weights)
        indices = ["n"] if added.ndim == 1 else trailing(added, result)
        addition = replace(step, inputs=[y, added])
        [y] = follow(addition, {0: result, 1: indices}, [result], Linear(adds=(0, 1)))
    return [with_experts(step, y)]


def _matrix(value: Value, rows: str, columns: str, is_turned: bool = False) -> Indices:
    if value.ndim == 1:
        return ["k"]
    return [*range(2 - value.ndim, 0), *((columns, rows) if is_turned else (rows, columns))]


@rule("Gemm MatMul MatMulInteger")
@rule("FusedMatMul GemmFastGelu", _MICROSOFT)
def _matmul(step: Step) -> list[Value]:
    if step.attr("transBatchA") or step.attr("transBatchB"):
        return opaque(step, "it transposes batch axes")
    a = _matrix(step[0], "m", "k", step.attr("transA"))
    b = _matrix(step[1], "k", "n", step.attr("transB"))
    result = [*max(a, b, key=len)[:-2], *(index for index in "mn" if index in (*a, *b))]
    operands = {0: a, 1: b}
    if step.kind == "MatMulInteger":
        for index, (data, vector) in enumerate(((a, "m"), (b, "n")), 2):
            if zero := step.get(index):
                operands[index] = [vector] if zero.ndim == 1 else trailing(zero, data)
        return _product(step, operands, result)
    return _product(step, operands, result, 2)


@rule("MatMulNBits", _MICROSOFT)
def _matmul_nbits(step: Step) -> list[Value]:
    """Scales and zero points may be flat, and the weight may have one block of the contraction."""
    rows: list[Hashable] = [*range(step[0].ndim - 1)]
    operands: dict[int, Indices] = {0: [*rows, "k"], 1: ["n", "k", "k"][: step[1].ndim], 4: ["k"]}
    inputs = list(step.inputs)
    for index in (2, 3):
        if value := step.get(index):
            operands[index] = ["n", "k"] if value.ndim == 2 else [None] * value.ndim
            if value.ndim != 2:
                axes = (None,) * value.ndim
                inputs[index] = value._replace(axes=axes, own=(*value.own, *value.placed))
    operands[1] = [*operands[1][:2], "bytes"][: step[1].ndim]
    return _product(replace(step, inputs=inputs), operands, [*rows, "n"], 5)


@rule("Einsum")
def _einsum(step: Step) -> list[Value]:
    terms, arrow, result = step.attr("equation").replace(" ", "").partition("->")

    def indices(term: str, value: Value) -> Indices:
        before, _, after = term.partition("...")
        return [*before, *range(len(before) + len(after) - value.ndim, 0), *after]

    if not arrow:
        once = sorted(letter for letter in terms if letter.isalpha() and terms.count(letter) == 1)
        result = "..." + "".join(once)
    operands = {i: indices(term, step[i]) for i, term in enumerate(terms.split(","))}
    return _product(step, operands, indices(result, step.results[0]))


@rule("Conv ConvTranspose")
def _convolution(step: Step) -> list[Value]:
    """With groups, a rank's channels give its own channels, and nothing is summed over ranks."""
    x, w = step[0], step[1]
    is_forward, space = step.kind == "Conv", [None] * (x.ndim - 2)
    is_grouped = any(each.get("group", 1) > 1 for each in step.attributes)
    outer, inner = w.parts(0), w.parts(1)
    if is_grouped or (is_forward and outer and x.parts(1) and not inner):
        channels, kernel = "n", ["n", "k"]
    else:
        channels, kernel = "k", ["n", "k"] if is_forward else ["k", "n"]
    is_pointwise = (
        {n for lengths in w.known_sizes[2:] for n in lengths} | {*step.attr("strides", ())} == {1}
    ) and not any(step.attr("pads", ()))
    positions = [*range(2, x.ndim)] if is_pointwise else space
    operands = {0: ["batch", channels, *positions], 1: [*kernel, *space]}
    [y] = _product(step, operands, ["batch", "n", *positions], 2)
    if (parts := y.parts(1)) and parts.lengths != y.known_sizes[1]:
        y = y._replace(axes=(y.axes[0], None, *y.axes[2:]), own=(*y.own, parts))
    # One group on each rank looks the same as a divided contraction of a ConvTranspose.
    return [y._replace(of_weights=y.of_weights and is_forward)]


@rule("CausalConvWithState")
@rule("CausalConvWithState", _MICROSOFT)
def _causal_convolution(step: Step) -> list[Value]:
    x = ["batch", "channel", None]
    return follow(step, {0: x, 1: ["channel", None, None], 2: ["channel"], 3: x}, [x, x])


@rule("AveragePool GlobalAveragePool GlobalLpPool GlobalMaxPool LpPool MaxPool Resize")
def _window(step: Step) -> list[Value]:
    x, y = step[0], step.results[0]
    same = [a == b for a, b in zip(x.known_sizes, y.known_sizes, strict=True)]
    is_kept = same if step.kind == "Resize" else [axis < 2 for axis in range(x.ndim)]
    indices = [axis if kept else None for axis, kept in enumerate(is_kept)]
    is_linear = "Average" in step.kind or step.kind == "Resize"
    return follow(step, {0: indices}, [indices] * 2, FIRST if is_linear else NOT_LINEAR)
