"""Which quantize and dequantize ops each target runs as they are."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Final

from xdsl.ir import SSAValue

from ...base.dims import exact_div, is_nonnegative, product, symbols
from ...base.dtypes import DType
from ...base.quant_formats import COMPUTE_TYPES, LIMITS
from ...base.weights import Weight
from ...ir.op import Op
from ...ir.query import producer, weight_of
from ...ir.types import dtype_of, shape_of
from .inspect import is_positive

MOVES: Final = {
    **dict.fromkeys(("Expand", "Flatten", "Identity", "Reshape", "Slice", "Split"), 1),
    **dict.fromkeys(("Gather", "GatherElements", "GatherND", "MaxPool", "Tile"), 1),
    **dict.fromkeys(("Squeeze", "Transpose", "Unsqueeze", "DepthToSpace", "SpaceToDepth"), 1),
    **{f"collective.{name}": 1 for name in ("all_gather", "all_to_all", "broadcast", "slice")},
    "Concat": None,
}
"""Ops that only pick and move elements, and how many of their first operands hold them."""


@dataclass(frozen=True)
class Support:
    name: str
    elements: frozenset[DType]
    """The types that it quantizes to and dequantizes from."""
    movable: frozenset[DType]
    """Those that any op may move between the two."""
    scales: tuple[DType, ...]
    strict: bool
    """Whether it needs positive scales, full blocks and no zero points."""

    def runs(self, op: Op) -> bool:
        """Whether one op of the target does what `op` does, given float scales."""
        is_quantize = op.kind == "quant.quantize"
        element = op.attr("to") if is_quantize else dtype_of(op.operands[0])
        scale, zero = op.operands[1], op.input(2)
        if element and element not in self.elements:
            return False
        if op.attr("axis") is None and shape_of(scale) not in ((), (1,), None):
            return False
        if zero is not None and (self.strict or dtype_of(zero) in COMPUTE_TYPES):
            return False
        if not is_quantize and not self._arrives_intact(op.operands[0]):
            return False
        if is_quantize and not op.attr("precision") and precision_of(op) not in self.scales:
            return False
        if not self.strict:
            return True
        if is_quantize and element.is_float and not op.attr("saturate"):
            return False
        weight = weight_of(origin_of(scale))
        usable = (weight is None or is_positive(weight)) and self.packs(element, op.operands[0])
        if not usable or not has_full_blocks(op) or op.attr("precision"):
            return False
        return op.attr("block") is None or _builds_in_blocks(op)

    def packs(self, element: DType, data: SSAValue | Weight) -> bool:
        """TensorRT refuses four-bit tensors that end in half a byte."""
        if not self.strict or not element or element.bits >= 8:
            return True
        count = product((data.shape if isinstance(data, Weight) else shape_of(data)) or ())
        return count is None or bool(symbols(count)) or exact_div(count, 2) is not None

    def _arrives_intact(self, q: SSAValue) -> bool:
        source = producer(q)
        if source is not None and source.kind == "quant.quantize":
            return self.runs(source)
        is_moved = source is not None and source.kind in (*MOVES, "BitCast")
        return not is_moved or dtype_of(q) in self.movable


def origin_of(parameter: SSAValue) -> SSAValue:
    """A scale or zero point before the casts and changes of shape that exporters leave on it."""
    while (op := producer(parameter, "Cast", "Expand", "Reshape", "Unsqueeze")) is not None:
        parameter = op.operands[0]
    return parameter


def precision_of(op: Op) -> DType:
    """The type in which a quantize divides."""
    x, scale = map(dtype_of, op.operands[:2])
    return DType(op.attr("precision") or (x if x is scale and x in COMPUTE_TYPES else DType.F32))


def has_full_blocks(op: Op) -> bool:
    """Whether the blocked axis, if there is one, is a static multiple of the block."""
    if op.attr("block") is None:
        return True
    shape = shape_of(op.operands[0])
    size = None if shape is None else shape[int(op.attr("axis"))]
    return size is not None and not symbols(size) and exact_div(size, op.attr("block")) is not None


def _has_several_blocks(scales: SSAValue) -> bool:
    """TensorRT takes a vector of scales for one per element, and a single scale for no blocks."""
    shape = shape_of(scales) or ()
    count = product(shape)
    return len(shape) > 1 and (count is None or bool(symbols(count)) or is_nonnegative(count - 2))


def is_blocks_wide(scales: SSAValue, axis: int) -> bool:
    """Whether `axis` has at least two blocks on every rank."""
    shape = shape_of(scales)
    return bool(shape) and is_nonnegative((shape[axis] or 0) - 2)


def _builds_in_blocks(op: Op) -> bool:
    x, scales = op.operands[:2]
    rank, axis = len(shape_of(x) or ()), int(op.attr("axis"))
    if not _has_several_blocks(scales) or axis % rank < rank - 2:
        return False
    if op.kind != "quant.quantize" or weight_of(x) is not None:
        return True
    # The builder crashes where such activations are split after their dequantize.
    return op.attr("to") is not DType.I4 and is_blocks_wide(scales, axis)


ONNXRUNTIME: Final = Support(
    "onnxruntime",
    elements=frozenset({*LIMITS, DType.I32} - {DType.F4E2M1}),
    movable=frozenset({DType.I8, DType.U8, DType.I16, DType.U16, DType.I32, DType.UNKNOWN}),
    scales=(DType.F32, DType.F16),
    strict=False,
)

TENSORRT: Final = Support(
    "TensorRT",
    elements=frozenset({DType.I8, DType.I4, DType.F8E4M3FN, DType.F4E2M1}),
    movable=frozenset(),
    scales=COMPUTE_TYPES,
    strict=True,
)
