"""Ops that work element by element, and the norms and reductions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final

from ....base.dtypes import DType
from ....base.parts import Parts
from ..indices import Indices, follow, trailing
from ..step import Step, rule
from ..terms import FIRST, NOT_LINEAR, Linear, opaque
from ..values import Value, own_values, related, settled
from .routes import masked, with_range, with_route

ELEMENTWISE: Final = """Abs Acos Acosh Add And Asin Asinh Atan Atanh BitCast BitShift BitwiseAnd
    BitwiseNot BitwiseOr BitwiseXor Cast Ceil Celu Clip Cos Cosh Div Elu Equal Erf Exp Floor Gelu
    Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log
    Max Mean Min Mish Mod Mul Neg Not Or PRelu Pow Reciprocal Relu Round Selu Shrink Sigmoid Sign
    Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor"""
_LINEAR: Final = {
    "Mul": Linear(multiplies=(0, 1)),
    "Where": Linear(adds=(1, 2)),
    **dict.fromkeys(("Cast", "Div", "Identity", "Neg"), FIRST),
}
_MICROSOFT: Final = "com.microsoft"


def broadcast(step: Step, linear: Linear = NOT_LINEAR, whole: Sequence[int] = ()) -> list[Value]:
    """Operands and results that are aligned at their last axes, of which some must be `whole`."""
    count = step.results[0].ndim
    indices = [None if axis in whole else axis for axis in range(count)]
    operands = {position: trailing(v, indices) for position, v in step.operands.items()}
    return follow(step, operands, [trailing(kind, indices) for kind in step.results], linear)


@rule(ELEMENTWISE)
@rule("BiasAdd BiasGelu FastGelu Gelu QuickGelu", _MICROSOFT)
def _elementwise(step: Step) -> list[Value]:
    linear = _LINEAR.get(step.kind, NOT_LINEAR)
    if step.kind in ("Add", "Mean", "Sub", "Sum"):
        linear = Linear(adds=step.operands)
    to = step.results[0].dtype
    if step.kind == "Cast" and step[0].partial and not (to.is_float or to is DType.I32):
        linear = NOT_LINEAR  # A sum of integers may have been computed in floats.
    [result] = broadcast(step, linear)
    if step.kind == "Where" and step[0].numbers and step[0].own and not step[0].ndim:
        return [_on_some_ranks(result, step[0])]
    return [masked(step, with_route(step, with_range(step, result)))]


def _on_some_ranks(value: Value, test: Value) -> Value:
    """Ranks put what they hold in its place, and the others a filler, for a reduction to join."""
    some = Parts(1, tuple(((0, 1),) if each[0] else () for each in test.numbers or ()), "own")
    mine = [parts for parts in value.placed if related(parts, some)]
    axes = tuple(None if parts in mine else parts for parts in value.axes)
    own = (some, *(own_values(parts.classes) for parts in mine), *value.own)
    return settled(value._replace(axes=axes, own=own))


@rule("CastLike")
def _cast_like(step: Step) -> list[Value]:
    return follow(step, {0: range(step[0].ndim)}, [range(step[0].ndim)], FIRST)


@rule("Dropout")
def _dropout(step: Step) -> list[Value]:
    is_off = step.get(2) is None or step.ints(2) == [0]
    return broadcast(step, FIRST) if is_off else _each_its_own(step, broadcast(step))


@rule("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
def _random(step: Step) -> list[Value]:
    return _each_its_own(step, step.results)


def _each_its_own(step: Step, results: Sequence[Value]) -> list[Value]:
    own = [own_values(range(step.ranks))] * (step.ranks > 1)
    return [value._replace(own=(*value.own, *own), stored=False) for value in results]


@rule("Hardmax LogSoftmax LpNormalization Softmax")
def _along_one_axis(step: Step) -> list[Value]:
    return broadcast(step, whole=[step.axis(-1)])


@rule("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
@rule("SimplifiedLayerNormalization SkipLayerNormalization", _MICROSOFT)
@rule("SkipSimplifiedLayerNormalization BiasSplitGelu", _MICROSOFT)
def _normalisation(step: Step) -> list[Value]:
    if step.kind == "BiasSplitGelu":
        rows = [*range(step[0].ndim - 1)]
        return follow(step, {0: [*rows, "halves"], 1: ["halves"]}, [[*rows, None]])
    return broadcast(step, whole=range(step.axis(-1), step[0].ndim))


@rule("BatchNormalization GroupNormalization InstanceNormalization")
def _by_channel(step: Step) -> list[Value]:
    """Whether a rank has whole groups cannot be told from its own number of them."""
    is_fixed = step.kind == "BatchNormalization" and not step.attr("training_mode")
    x = ["batch", "channel", *(axis if is_fixed else None for axis in range(2, step[0].ndim))]
    operands: dict[int, Indices] = {index: ["channel"] if index else x for index in step.operands}
    return follow(step, operands, [x, ["channel"], ["channel"]])


@rule("ArgMax ArgMin ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean")
@rule("ReduceMin ReduceProd ReduceSum ReduceSumSquare")
def _reduction(step: Step) -> list[Value]:
    """Only a sum of floats must be completed: a rank may use its own maximum, or its own count."""
    x = step[0]
    axes = [step.axis(0)] if step.kind.startswith("Arg") else step.ints(1)
    if axes is None and step.get(1):
        return opaque(step, "its axes are not known")
    every = () if step.attr("noop_with_empty_axes") else range(x.ndim)
    reduced = {axis % x.ndim for axis in axes or step.attr("axes") or every}
    result = [None if axis in reduced else axis for axis in range(x.ndim)]
    result = result if step.attr("keepdims", 1) else [i for i in result if i is not None]
    is_linear = step.kind in ("ReduceMean", "ReduceSum")
    adds = x.dtype.is_float and (is_linear or step.kind in ("ReduceL1", "ReduceSumSquare"))
    linear = FIRST if is_linear else NOT_LINEAR
    return follow(step, {0: range(x.ndim)}, [result], linear, reduced if adds else ())


@rule("DequantizeLinear QuantizeLinear DynamicQuantizeLinear")
@rule("DequantizeLinear QuantizeLinear", _MICROSOFT)
@rule("TRT_FP8DequantizeLinear TRT_FP8QuantizeLinear TRT_MXFP8DequantizeLinear", "trt")
@rule("TRT_INT4DequantizeLinear TRT_INT4QuantizeLinear TRT_MXFP8QuantizeLinear", "trt")
@rule("TRT_FP4DynamicQuantize TRT_MXFP8DynamicQuantize", "trt")
def _scaling(step: Step) -> list[Value]:
    x = step[0]

    def indices(value: Value) -> Indices:
        return [step.axis(1)] if value.ndim == 1 < x.ndim else trailing(value, range(x.ndim))

    operands = {position: indices(value) for position, value in step.operands.items()}
    is_linear = step.kind == "DequantizeLinear" and x.dtype is DType.I32
    results = follow(
        step, operands, [*map(indices, step.results)], FIRST if is_linear else NOT_LINEAR
    )
    if step.kind == "DynamicQuantizeLinear":
        results[1:] = [value._replace(own=(*value.own, *x.placed)) for value in results[1:]]
    return results
