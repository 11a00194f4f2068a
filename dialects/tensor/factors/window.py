"""Rows for convolution and pooling.

Resize and ConvTranspose have only result types, since ONNX's inference drops their symbolic sizes.
"""

from __future__ import annotations

from collections.abc import Sequence

from ....base import dims
from ....base.dims import Dim
from ....ir.factors import (
    Factor,
    FactorMap,
    NoFactorsError,
    Role,
    axis_of,
    factors_for,
    fresh,
    ranked,
)
from ....ir.inference import HasResultTypes
from ....ir.op import Op
from ....ir.query import array_of, dims_of
from ....ir.types import ValueType, dtype_of, shape_of, tensor
from ..standard import infer_with_onnx


def _spatial(op: Op, source: list[Factor], kernel: Sequence[Dim | None]) -> list[Factor]:
    """The result's spatial factors. An axis on which the window is a single point is parallel."""
    count = len(source)
    strides, dilations = op.attr("strides", [1] * count), op.attr("dilations", [1] * count)
    pads, mode = op.attr("pads", [0] * 2 * count), op.attr("auto_pad")
    rounds_up = op.attr("ceil_mode") and not mode.startswith("SAME")
    if rounds_up or not count == len(kernel) == len(strides) == len(dilations):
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
            # onnxruntime pads a pool as if its window had no dilation, and so gives fewer.
            is_agreed = op.kind == "Conv" or dilations[axis] == 1
            size = dims.ceil_div(factor.size, strides[axis]) if is_agreed else None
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
        x[1].role, out = Role.REDUCED, Factor(w[0])
        operands = [x, [out, x[1], *kernel], [out]]
        return FactorMap(operands, [[x[0], out, *spatial]], bias=2, is_convolution=True)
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


def _scaled(size: Dim | None, scale: float) -> Dim | None:
    """Runtimes round the product as a float, so only scales that leave it exact are proven."""
    if size is None or not 0 < scale < 1 << 20 or not (scale * 64).is_integer():
        return None
    return size * int(scale * 64) // 64


@HasResultTypes.on("Resize")
def _resize(op: Op) -> list[ValueType]:
    source, dtype = shape_of(op.operands[0]), dtype_of(op.operands[0])
    if source is None:
        return [tensor(dtype, None)]
    axes = [axis_of(op, axis, len(source)) for axis in op.attr("axes", range(len(source)))]
    sizes, scales = dims_of(op.input("sizes")), array_of(op.input("scales"))
    targets: list[Dim | None] = [None] * len(axes)
    if sizes is not None and op.attr("keep_aspect_ratio_policy") == "stretch":
        targets = list(sizes)
    elif scales is not None and op.attr("coordinate_transformation_mode") != "tf_crop_and_resize":
        pairs = zip(axes, scales.reshape(-1).tolist(), strict=False)
        targets = [_scaled(source[axis], scale) for axis, scale in pairs]
    if len(targets) != len(axes):
        raise op.error(f"needs a size or a scale for each of {len(axes)} axes")
    resized = dict(zip(axes, targets, strict=True))
    return [tensor(dtype, [resized.get(axis, size) for axis, size in enumerate(source)])]


@HasResultTypes.on("ConvTranspose")
def _conv_transpose(op: Op) -> list[ValueType]:
    x, w, dtype = shape_of(op.operands[0]), shape_of(op.operands[1]), dtype_of(op.operands[0])
    if x and op.attr("auto_pad").startswith("SAME") and any(op.attr("output_padding", ())):
        # ONNX's inference adds that padding to the size, and onnxruntime does not.
        return [tensor(dtype, [x[0], *[None] * (len(x) - 1)])]
    if x is None or w is None or op.attr("output_shape") or op.attr("auto_pad") != "NOTSET":
        return infer_with_onnx(op) or [tensor(dtype, None)]
    count = len(x) - 2
    strides, dilations = (op.attr(name, [1] * count) for name in ("strides", "dilations"))
    pads, extra = op.attr("pads", [0] * 2 * count), op.attr("output_padding", [0] * count)
    counts = {len(w) - 2, len(strides), len(dilations), len(extra), len(pads) / 2}
    if count < 1 or counts != {count}:
        raise op.error("needs a kernel, strides, dilations and pads that fit the input's rank")
    shape = [x[0], dims.product([w[1], op.attr("group")])]
    for axis, (size, width) in enumerate(zip(x[2:], w[2:], strict=True)):
        margin = extra[axis] + 1 - pads[axis] - pads[axis + count]
        if size is None or width is None:
            shape.append(None)
        else:
            shape.append(strides[axis] * (size - 1) + dilations[axis] * (width - 1) + margin)
    return [tensor(dtype, shape)]
