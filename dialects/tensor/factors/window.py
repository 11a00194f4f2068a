"""Rows for convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence

from ....base import dims
from ....base.dims import Dim
from ....ir.factors import Factor, FactorMap, NoFactorsError, Role, factors_for, fresh, ranked
from ....ir.op import Op


def _spatial(op: Op, source: list[Factor], kernel: Sequence[Dim | None]) -> list[Factor]:
    """The result's spatial factors. An axis on which the window is a single point is parallel."""
    count = len(source)
    strides, dilations = op.attr("strides", [1] * count), op.attr("dilations", [1] * count)
    pads, mode = op.attr("pads", [0] * 2 * count), op.attr("auto_pad")
    if op.attr("ceil_mode") or not count == len(kernel) == len(strides) == len(dilations):
        raise NoFactorsError
    if len(pads) != 2 * count or min(strides, default=1) < 1:
        raise op.error(f"needs {2 * count} pads and positive strides")
    result: list[Factor] = []
    for axis, (factor, width) in enumerate(zip(source, kernel, strict=True)):
        padding = pads[axis] + pads[axis + count] if mode == "NOTSET" else 0
        if width == 1 and strides[axis] == 1 and padding == 0:
            result.append(factor)
            continue
        size: Dim | None = None
        if factor.size is not None and mode.startswith("SAME"):
            size = dims.ceil_div(factor.size, strides[axis])
        elif factor.size is not None and width is not None:
            room = factor.size + padding - (width - 1) * dilations[axis] - 1
            if isinstance(room, int) and room < 0:
                raise NoFactorsError
            size = room // strides[axis] + 1
        factor.role = Role.WHOLE
        result.append(Factor(size, Role.WHOLE))
    return result


@factors_for("Conv")
def _conv(op: Op) -> FactorMap:
    x, w = fresh(ranked(op.operands[0])), ranked(op.operands[1])
    if len(x) != len(w) or len(x) < 3:
        raise op.error("needs an input and a kernel of one rank, at least 3")
    spatial, kernel = _spatial(op, x[2:], w[2:]), fresh(w[2:], Role.WHOLE)
    group = op.attr("group")
    if group == 1:
        x[1].role, out = Role.REDUCED if op.input("B") is None else Role.WHOLE, Factor(w[0])
        return FactorMap([x, [out, x[1], *kernel], [out]], [[x[0], out, *spatial]])
    each = None if w[0] is None else dims.exact_div(w[0], group)
    groups, inputs, outputs = Factor(group), Factor(w[1], Role.WHOLE), Factor(each, Role.WHOLE)
    return FactorMap(
        [
            [x[0], (groups, inputs), *x[2:]],
            [(groups, outputs), inputs, *kernel],
            [(groups, outputs)],
        ],
        [[x[0], (groups, outputs), *spatial]],
        counts={"group": groups},
    )


@factors_for("MaxPool", "AveragePool", "LpPool")
def _pool(op: Op) -> FactorMap:
    x = fresh(ranked(op.operands[0]))
    result = [*x[:2], *_spatial(op, x[2:], op.attr("kernel_shape"))]
    factors = FactorMap([x], [result, result])
    # MaxPool's indices count positions in the whole tensor.
    return factors if len(op.results) == 1 else factors.mark(Role.WHOLE, x)


@factors_for("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def _global_pool(op: Op) -> FactorMap:
    x = fresh(ranked(op.operands[0]))
    return FactorMap([x], [[*x[:2], *[()] * len(x[2:])]]).mark(Role.WHOLE, x[2:])
