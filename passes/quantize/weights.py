"""Replaces a float weight by lazy views that quantize it, and the ops that dequantize those."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.ir import SSAValue

from ...base.dims import Dim, ceil_div, exact_div
from ...base.dtypes import Array
from ...base.quant_formats import Format
from ...base.weights import Weight
from ...base.weights.quantized import Extreme, Quantized
from ...base.weights.scratch import Scratch
from ...base.weights.views import Reshape, Take
from ...dialects.quant.build import dequantize_to
from ...ir.builder import Builder
from ...ir.core_ops import ConstantOp
from ...ir.edit import replace
from ...ir.names import name_of
from ...rewrite.passes import Session
from ..analysis.weight_uses import MatmulWeight
from .clipping import best_ends
from .gptq import Compensation
from .grid import Grid


@dataclass(frozen=True)
class _Parts:
    """What is stored of a weight. Scales and zero points have the data's rank."""

    data: Weight
    scales: Weight
    zeros: tuple[Weight, ...]
    upper: Weight | None


@dataclass(frozen=True)
class Fit:
    """What is done to a whole weight beyond rounding it to nearest. Results go to `scratch`."""

    scratch: Scratch
    importance: Array | None = None
    """If it is given, ranges are clipped for the least error, with this weight on each channel."""
    compensation: Compensation | None = None


class _Quantizer:
    """Quantizes the parts of one weight, so that they share its statistics."""

    def __init__(self, weight: MatmulWeight, form: Format, per_tensor: bool, fit: Fit) -> None:
        self.format, block, self._fit = form, form.block, fit
        self._whole, self._contracted = weight.whole, weight.axis
        rank, axis = len(weight.whole.shape), weight.axis
        channel = rank - 1 if axis != rank - 1 else rank - 2
        self.axis = axis if block else None if per_tensor else channel
        if block:
            self.group = tuple(block if i == axis else 1 for i in range(rank))
        else:
            self.group = tuple(int(i == self.axis) for i in range(rank))
        self._made: dict[Weight, _Parts] = {}
        self.cuts_blocks = False
        """Whether some part had to start blocks of its own."""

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
        group, fit, axis = self.group, self._fit, self._contracted
        is_whole = weight == self._whole
        self.cuts_blocks |= not is_whole
        grid = Grid.of(self.format, weight)
        ends: tuple[Weight, ...] = tuple(Extreme(weight, end, group) for end in grid.ends)
        spans_columns = any(size != 1 for i, size in enumerate(group) if i != axis)
        if is_whole and fit.importance is not None and not spans_columns:
            ends = best_ends(weight, axis, grid, fit.importance, fit.scratch)
        scales, zeros = grid.parameters(ends)
        factors = (scales,) if grid.upper is None else (scales, grid.upper)
        data: Weight = Quantized(weight, self.format.element, group, factors, zeros)
        if is_whole and fit.compensation is not None:
            data = fit.compensation.codes(data, axis, fit.scratch)
        return _Parts(data, scales, zeros, grid.upper)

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


def quantize_weight(
    weight: MatmulWeight, form: Format, per_tensor: bool, fit: Fit, session: Session
) -> int:
    """Returns the bytes that are stored for it afterwards."""
    quantizer, label = _Quantizer(weight, form, per_tensor, fit), weight.constants[0].label
    size = sum(map(quantizer.rewrite, weight.constants))
    if quantizer.cuts_blocks and (fit.importance is not None or fit.compensation is not None):
        message = f"{label} is only rounded to nearest, since its parts are not whole blocks"
        session.warn(weight.uses[0].matmul, f"{message}; quantize the undivided model")
    return size
