"""Which quantize and dequantize ops each target runs as they are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from xdsl.ir import SSAValue

from ...base.dims import exact_div, is_nonnegative, product, symbols
from ...base.dtypes import DType
from ...base.quant_formats import COMPUTE_TYPES, LIMITS
from ...base.weights import Weight
from ...dialects.quant.ops import QuantizeBlocksOp, QuantizeOp, ScalingOp
from ...ir.op import Op
from ...ir.query import known_shape, producer, weight_of
from ...ir.traits import MovesData
from ...ir.types import dtype_of, shape_of, stated_dims
from ...rewrite.rules.builtins import dim
from .contents import bare_parameter, positive

DOCUMENTED_BLOCKS: Final = {DType.I4: (128, 64), DType.F4E2M1: (16,)}
"""By TensorRT, for float scales."""


def moved_operands(op: Op | None) -> Sequence[SSAValue]:
    """The operands whose elements the op only picks and moves, as a MaxPool does too."""
    trait = op and (MovesData() if op.kind == "MaxPool" else op.get_trait(MovesData))
    return op.operands[: trait.operands] if op and trait else ()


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

    def runs(self, op: ScalingOp) -> bool:
        """Whether one op of the target does what `op` does, given float scales."""
        data = op.operands[0]
        is_quantize = isinstance(op, QuantizeOp)
        element = op.to if is_quantize else dtype_of(data)
        if element and element not in self.elements:
            return False
        if op.axis is None and shape_of(op.scale) not in ((), (1,), None):
            return False
        if op.zero is not None and (self.strict or dtype_of(op.zero) in COMPUTE_TYPES):
            return False
        if not is_quantize and not self._arrives_intact(data):
            return False
        if is_quantize and not op.precision and precision_of(op) not in self.scales:
            return False
        if not self.strict:
            return True
        if is_quantize and (op.precision or (element.is_float and not op.saturate)):
            return False
        if op.axis is not None and symbols(dim(data, op.axis)):  # Its scales are counted at build.
            return False
        scale = bare_parameter(op.scale)
        usable = (weight_of(scale) is None or positive(scale)) and self.packs(element, data)
        return usable and has_full_blocks(op) and (op.block is None or _builds_in_blocks(op))

    def packs(self, element: DType, data: SSAValue | Weight) -> bool:
        """TensorRT refuses four-bit tensors that end in half a byte."""
        if not self.strict or not element or element.bits >= 8:
            return True
        count = product(data.shape if isinstance(data, Weight) else stated_dims(data))
        return count is None or bool(symbols(count)) or exact_div(count, 2) is not None

    def _arrives_intact(self, q: SSAValue) -> bool:
        source = producer(q)
        if isinstance(source, QuantizeOp):
            return self.runs(source)
        is_moved = moved_operands(source) or producer(q, "BitCast")
        return not is_moved or dtype_of(q) in self.movable


def precision_of(op: QuantizeOp) -> DType:
    """The type in which a quantize divides."""
    x, scale = dtype_of(op.x), dtype_of(op.scale)
    return DType(op.precision or (x if x is scale and x in COMPUTE_TYPES else DType.F32))


def has_full_blocks(op: ScalingOp | QuantizeBlocksOp) -> bool:
    """Whether the blocked axis, if there is one, is a static multiple of the block."""
    if op.block is None or op.axis is None:
        return True
    size = dim(op.operands[0], op.axis)
    return size is not None and not symbols(size) and exact_div(size, op.block) is not None


def _has_several_blocks(scales: SSAValue) -> bool:
    """TensorRT takes a vector of scales for one per element, and a single scale for no blocks."""
    shape = stated_dims(scales)
    count = product(shape)
    return len(shape) > 1 and (count is None or bool(symbols(count)) or is_nonnegative(count - 2))


def is_blocks_wide(scales: SSAValue, axis: int) -> bool:
    """Whether `axis` has at least two blocks on every rank."""
    return is_nonnegative((dim(scales, axis) or 0) - 2)


def is_documented(op: ScalingOp) -> bool:
    """Whether TensorRT documents the op's blocks. It builds others too, with no promise."""
    element = op.to if isinstance(op, QuantizeOp) else dtype_of(op.operands[0])
    is_mx = (element, op.block, dtype_of(op.scale)) == (DType.F8E4M3FN, 32, DType.F8E8M0)
    return op.block is None or is_mx or op.block in DOCUMENTED_BLOCKS.get(element, ())


def _builds_in_blocks(op: ScalingOp) -> bool:
    x, scales = op.operands[:2]
    rank, axis = len(known_shape(x)), int(op.attr("axis"))
    if not _has_several_blocks(scales) or axis % rank < rank - 2 or not is_documented(op):
        return False
    if not isinstance(op, QuantizeOp) or weight_of(x) is not None:
        return True
    # The builder crashes where such activations are split after their dequantize.
    return op.to is not DType.I4 and is_blocks_wide(scales, axis)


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
