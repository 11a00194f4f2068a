"""Replaces a float weight by lazy views that quantize it, and the ops that dequantize those."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.ir import SSAValue

from ...base.dims import Dim, ceil_div, exact_div
from ...base.dtypes import DType
from ...base.quant_formats import Format, Scheme
from ...base.weights import Weight
from ...base.weights.quantized import Extreme, Quantized, Scales
from ...base.weights.views import Reshape, Take
from ...dialects.quant.build import dequantize_to
from ...ir.builder import Builder
from ...ir.core_ops import ConstantOp
from ...ir.edit import replace
from ...ir.names import name_of
from .selection import Chosen


@dataclass(frozen=True)
class _Parts:
    """What is stored of a weight. Scales and zero points have the data's rank."""

    data: Weight
    scales: Weight
    zeros: tuple[Weight, ...]
    upper: Weight | None


class _Quantizer:
    """Quantizes the parts of one weight, so that they share its statistics."""

    def __init__(self, form: Format, per_tensor: bool, rank: int, axis: int) -> None:
        self.format, block = form, form.block
        channel = rank - 1 if axis != rank - 1 else rank - 2
        self.axis = axis if block else None if per_tensor else channel
        if block:
            self.group = tuple(block if i == axis else 1 for i in range(rank))
        else:
            self.group = tuple(int(i == self.axis) for i in range(rank))
        self._made: dict[Weight, _Parts] = {}

    def stored(self, weight: Weight) -> _Parts:
        """A part that is made of whole groups is a part of the whole weight's quantized form.

        So the results are the same whether sharding came first or comes later.
        """
        if weight not in self._made:
            part = self._part(weight) if isinstance(weight, Take) else None
            self._made[weight] = part or self._quantize(weight)
        return self._made[weight]

    def _part(self, take: Take) -> _Parts | None:
        size = self.group[take.axis]
        groups: list[tuple[Dim, Dim]] = []
        for index, (start, stop) in enumerate(take.ranges if size else ()):
            first, is_last = exact_div(start, size), index == len(take.ranges) - 1
            ends_weight = is_last and stop == take.source.shape[take.axis]
            if first is None or not (ends_weight or exact_div(stop, size) is not None):
                return None
            groups.append((first, ceil_div(stop, size)))
        whole = self.stored(take.source)
        scales, *zeros = (
            Take(parameter, take.axis, tuple(groups)) if size else parameter
            for parameter in (whole.scales, *whole.zeros)
        )
        return _Parts(Take(whole.data, take.axis, take.ranges), scales, tuple(zeros), whole.upper)

    def _quantize(self, weight: Weight) -> _Parts:
        form, group = self.format, self.group
        to, scale_type = form.element, form.scale_type or weight.dtype
        amax, upper, zeros = Extreme(weight, "amax", group), None, ()
        if form.scheme is Scheme.TWO_LEVELS:
            upper = Scales("tensor", (Extreme(weight, "amax", (0,) * len(group)),), to, DType.F32)
            scales = Scales("relative", (amax, upper), to, scale_type)
        elif form.scheme is Scheme.RANGE:
            ends = (Extreme(weight, "max", group), Extreme(weight, "min", group))
            scales = Scales("range", ends, to, scale_type)
            zeros = (Scales("zero", ends, to, scale_type),)
        else:
            scales = Scales("symmetric", (amax,), to, scale_type)
        factors = (scales,) if upper is None else (scales, upper)
        return _Parts(Quantized(weight, to, group, factors, zeros), scales, zeros, upper)

    def rewrite(self, op: ConstantOp) -> int:
        """Dequantize in place of the constant, and return the bytes that are then stored."""
        b, stored, block = Builder(op), self.stored(op.weight), self.format.block
        name, sizes = name_of(op.results[0]) or "weight", list[int]()

        def constant(weight: Weight, suffix: str) -> SSAValue:
            sizes.append(weight.nbytes)
            return b.constant(weight, name=f"{name}_{suffix}")

        def shaped(weight: Weight) -> Weight:
            kept = () if self.axis is None else (weight.shape[self.axis],)
            return weight if block else Reshape(weight, kept)

        q, scales = constant(stored.data, "quantized"), constant(shaped(stored.scales), "scale")
        zeros = [constant(shaped(zero), "zero_point") for zero in stored.zeros]
        if stored.upper is not None:
            upper = constant(Reshape(stored.upper, ()), "tensor_scale")
            scales = b.op("quant.dequantize", scales, upper)
        dtype = op.weight.dtype
        replace(op, [dequantize_to(b, dtype, q, scales, *zeros, axis=self.axis, block=block)])
        return sum(sizes)


def quantize_weight(weight: Chosen, form: Format, per_tensor: bool) -> int:
    """Returns the bytes that are stored for it afterwards."""
    rank, axis = len(weight.constants[0].weight.shape), weight.uses[0].axis
    return sum(map(_Quantizer(form, per_tensor, rank, axis).rewrite, weight.constants))
