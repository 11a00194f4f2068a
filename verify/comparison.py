"""How far a result is from the expected one, and how far it may be."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any, Final, cast

import numpy as np
import onnx

from ..base.dtypes import Array, DType
from ..runtime.model import all_nodes, attributes

_TOLERANCES: Final = {DType.F64: 1e-9, DType.F32: 1e-4, DType.F16: 1e-2, DType.BF16: 5e-2}
_ROUNDED_ACTIVATIONS: Final = 1e-1
"""A changed order of summation flips a few roundings, each by a whole step of the format."""
_LOSSY_8_BITS: Final = 0.3
_LOSSY_4_BITS: Final = 0.8
"""Above what sound quantization gives, and below the 1 that an output of zeros would."""


def lossy_tolerance(written: onnx.GraphProto) -> float:
    """By the narrowest format that the weights were rounded to."""
    narrow = any(t.data_type in (DType.I4, DType.U4, DType.F4E2M1) for t in written.initializer)
    kernels = (node for node in all_nodes(written) if node.op_type == "MatMulNBits")
    # The two halves of an 8-bit weight share their scales.
    halves = Counter(node.input[2] for node in kernels if attributes(node).get("bits", 4) < 8)
    packed = any(count % 2 for count in halves.values())
    return _LOSSY_4_BITS if narrow or packed else _LOSSY_8_BITS


def default_tolerance(graph: onnx.GraphProto) -> float:
    """By the narrowest type that the source computes in, whatever its outputs are cast to."""
    nodes = list(all_nodes(graph))
    # Weights that are only stored narrow are widened exactly, and do not count.
    widened = {node.input[0] for node in nodes if node.op_type == "Cast"}
    numbers = {tensor.data_type for tensor in graph.initializer if tensor.name not in widened}
    numbers.update(value.type.tensor_type.elem_type for value in (*graph.input, *graph.output))
    numbers.update(a.i for node in nodes for a in node.attribute if a.name == "to")
    tolerances = [tolerance for dtype, tolerance in _TOLERANCES.items() if dtype in numbers]
    if rounds_activations(graph):
        tolerances.append(_ROUNDED_ACTIVATIONS)
    return max(tolerances, default=_TOLERANCES[DType.F32])


def rounds_activations(graph: onnx.GraphProto) -> bool:
    stored = {tensor.name for tensor in graph.initializer}
    return any(_rounds(node) and node.input[0] not in stored for node in all_nodes(graph))


def _rounds(node: onnx.NodeProto) -> bool:
    is_quantize = "Quantize" in node.op_type and node.op_type != "GatherBlockQuantized"
    return is_quantize or node.op_type == "Round"  # Lowering spells some formats with Round.


def tensors_in(value: object) -> list[Array]:
    """The tensors of an output, which may be a sequence, a map or absent."""
    if isinstance(value, dict):
        value = list(cast("dict[Any, Any]", value).values())
    if isinstance(value, list):
        return [tensor for item in cast("list[Any]", value) for tensor in tensors_in(item)]
    return [] if value is None else [np.asarray(value)]


def is_inexact(array: Array) -> bool:
    return array.dtype.kind == "c" or (array.dtype.kind in "fV" and DType.of(array.dtype).is_float)


def has_nan(value: object) -> bool:
    return any(is_inexact(array) and np.isnan(array).any() for array in tensors_in(value))


def count_numbers(value: object) -> int:
    """The elements that a comparison can tell anything from: all but NaN."""
    return sum(a.size - (int(np.isnan(a).sum()) if is_inexact(a) else 0) for a in tensors_in(value))


def scale_of(array: Array, lossy: bool = False) -> float:
    """The size of the ordinary values, or 1 if they have none."""
    if not is_inexact(array):
        return 1
    sizes = np.abs(_wide(array))
    return _size(sizes[sizes < _sentinel(array)], lossy) or 1


def difference(actual: Array, expected: Array, scale: float, lossy: bool = False) -> float:
    """The size of the differences over `scale`; for integers, the share of elements that differ.

    It is infinite unless NaNs and infinities are in the same places.
    """
    if not is_inexact(expected):
        return float(np.not_equal(actual, expected).mean()) if expected.size else 0
    limit = _sentinel(expected)
    actual, expected = _wide(actual), _wide(expected)
    equal = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    with np.errstate(all="ignore"):
        sizes = np.abs(expected)
        errors = np.abs(actual - expected) / np.where(sizes < limit, scale, sizes)
        return worst([_size(np.where(equal, 0, errors), lossy)])


def _sentinel(array: Array) -> float:
    """From here on a value stands for infinity, as in a mask, and must not set the scale."""
    return 6e4 if array.dtype == np.float16 else 1e30


def _size(magnitudes: Array, lossy: bool) -> float:
    """The largest; or for a lossy pipeline, whose outliers say little, the root mean square."""
    if lossy and magnitudes.size:
        return math.sqrt(np.square(magnitudes, dtype=np.float64).mean())
    return float(magnitudes.max(initial=0))


def worst(errors: Iterable[float]) -> float:
    return max((math.inf if math.isnan(error) else error for error in errors), default=0)


def _wide(array: Array) -> Array:
    return array if array.itemsize >= 4 else array.astype(np.float32)
