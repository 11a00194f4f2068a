"""Result types of Resize and ConvTranspose, whose symbolic sizes ONNX's inference drops."""

from __future__ import annotations

from ....base import dims
from ....base.dims import Dim
from ....ir.factors import axis_of
from ....ir.inference import HasResultTypes
from ....ir.op import Op
from ....ir.query import array_of, dims_of
from ....ir.types import ValueType, dtype_of, shape_of, tensor
from ..onnx_inference import infer_with_onnx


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
