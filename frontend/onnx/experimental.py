"""The experimental ops that ONNX withdrew by opset 10, in standard ops.

onnxruntime still runs them in models of that age, and so they mean what its kernels do.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Final, TypeAlias

from xdsl.ir import SSAValue

from ...base.errors import MeshwrightError
from .emitter import Emitter
from .upgrade import PendingOp

Expansion: TypeAlias = Callable[[PendingOp, Emitter], SSAValue]

_END: Final = 2**63 - 1


def _factor(call: PendingOp, out: Emitter, name: str, default: float = 1.0) -> SSAValue:
    [value] = call.take(name, float)[:1] or [default]
    return out.like(value, call.operand(0))


def _scale(call: PendingOp, out: Emitter) -> SSAValue:
    return out.op("Mul", call.operand(0), _factor(call, out, "scale"))


def _affine(call: PendingOp, out: Emitter) -> SSAValue:
    scaled = out.op("Mul", call.operand(0), _factor(call, out, "alpha"))
    return out.op("Add", scaled, _factor(call, out, "beta", 0.0))


def _image_scaler(call: PendingOp, out: Emitter) -> SSAValue:
    bias = [[[value]] for value in call.take("bias", float) or [0.0]]
    return out.op("Add", _scale(call, out), out.like(bias, call.operand(0)))


def _between_factors(kind: str) -> Expansion:
    def expand(call: PendingOp, out: Emitter) -> SSAValue:
        inner = out.op(kind, out.op("Mul", call.operand(0), _factor(call, out, "beta")))
        return out.op("Mul", inner, _factor(call, out, "alpha"))

    return expand


def _renamed(kind: str) -> Expansion:
    return lambda call, out: out.op(kind, *call.inputs, **call.attributes)


def _crop(call: PendingOp, out: Emitter) -> SSAValue:
    match call.take("border", int), call.take("scale", int):
        case [left, top, right, bottom], []:
            ends = [-bottom or _END, -right or _END]
        case [left, top, _, _], [height, width]:
            ends = [top + height, left + width]
        case _:
            raise MeshwrightError("Crop: needs a border of 4 numbers, and a scale of 2 or none")
    return out.op("Slice", call.operand(0), [top, left], ends, [2, 3])


def _mean_variance_normalization(call: PendingOp, out: Emitter) -> SSAValue:
    x, axes = call.operand(0), (0, 1, 2, 3) if call.take_int("across_channels", 0) else (0, 2, 3)
    if call.take_int("normalize_variance", 1):
        return out.op("MeanVarianceNormalization", x, axes=axes)
    return out.op("Sub", x, out.op("ReduceMean", x, axes))


_EXPANSIONS: Final[dict[str, Expansion]] = {
    "Affine": _affine,
    "Crop": _crop,
    "DynamicSlice": _renamed("Slice"),
    "ImageScaler": _image_scaler,
    "MeanVarianceNormalization": _mean_variance_normalization,
    "ParametricSoftplus": _between_factors("Softplus"),
    "Scale": _scale,
    "ScaledTanh": _between_factors("Tanh"),
    "ThresholdedRelu": _renamed("ThresholdedRelu"),
}


def find_expansion(kind: str, opset: int) -> Expansion | None:
    withdrawn = 9 if kind == "MeanVarianceNormalization" else 10
    return _EXPANSIONS.get(kind) if opset < withdrawn else None
