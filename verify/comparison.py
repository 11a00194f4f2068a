"""How far a result is from the expected one, and how far it may be."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable
from typing import Any, Final, cast

import numpy as np
import onnx

from ..base.dtypes import Array, DType
from ..runtime.model import all_nodes, attributes

TOLERANCES: Final = {DType.F64: 1e-9, DType.F32: 1e-4, DType.F16: 1e-2, DType.BF16: 5e-2}
_ROUNDED_ACTIVATIONS: Final = 1e-1
"""A changed order of summation flips a few roundings, each by a whole step of the format."""
_WIDE_GAP: Final = 5
"""In powers of two."""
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
    tolerances = [tolerance for dtype, tolerance in TOLERANCES.items() if dtype in numbers]
    if _rounds_activations(graph):
        tolerances.append(_ROUNDED_ACTIVATIONS)
    return max(tolerances, default=TOLERANCES[DType.F32])


def _rounds_activations(graph: onnx.GraphProto) -> bool:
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
    sizes = np.abs(as_numbers(array))
    return _size(sizes[sizes < _sentinel(array)], lossy) or 1


def difference(actual: Array, expected: Array, scale: float, lossy: bool = False) -> float:
    """The size of the differences over `scale`; for integers, the share of elements that differ.

    It is infinite unless NaNs and infinities are in the same places.
    """
    if not is_inexact(expected):
        return float(np.not_equal(actual, expected).mean()) if expected.size else 0
    limit = _sentinel(expected)
    actual, expected = as_numbers(actual), as_numbers(expected)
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


def as_numbers(array: Array) -> Array:
    """The elements in a type that numpy can compute with."""
    if array.dtype.kind in "fc" and array.itemsize >= 4:
        return array
    return array.astype(np.float64 if array.itemsize >= 4 else np.float32)


def same(actual: Array, expected: Array) -> bool:
    if actual.dtype.kind in "OSU":
        return np.array_equal(actual, expected)
    return actual.tobytes() == expected.tobytes()


def distances(actual: Array, expected: Array, scale: Array) -> Array:
    """Each difference over its `scale`. It is infinite where just one side is NaN or infinite."""
    if not is_inexact(expected):
        differs = np.not_equal(actual, expected)
        with np.errstate(all="ignore"):
            return np.where(differs, 1 / np.asarray(scale, np.float32), 0)
    actual, expected = as_numbers(actual), as_numbers(expected)
    with np.errstate(all="ignore"):
        ratios = np.asarray(np.abs(actual - expected) / scale)
    ratios[np.isnan(ratios)] = np.inf
    ratios[(actual == expected) | (np.isnan(actual) & np.isnan(expected))] = 0
    return ratios


def relative_gap(actual: Array, expected: Array) -> float:
    """The root mean square of the differences, each relative to its element and its row.

    No element counts for more than 1, so for integers it is the root of the share that differ.
    """
    scale = np.ones((), np.float32)
    if is_inexact(expected):
        sizes = np.abs(as_numbers(expected))
        scale = np.nan_to_num(sizes) / 2 + typical(sizes) / 2
    ratios = np.minimum(distances(actual, expected, scale), 1)
    return math.sqrt(np.square(ratios, dtype=np.float64).mean()) if ratios.size else 0


def typical(sizes: Array) -> Array:
    """For each of these magnitudes, the mean of those like it in its row.

    Values that stand far above the rest, as masked scores do, are averaged apart from them.
    """
    most = np.finfo(sizes.dtype).max / 2**32  # Sums of these cannot overflow.
    sizes = np.minimum(np.nan_to_num(sizes, posinf=0), most)
    if not sizes.ndim or not sizes.size:
        return sizes
    if not (bounds := _gaps(sizes)):
        return sizes.mean(axis=-1, keepdims=True)
    result = np.zeros((), sizes.dtype)
    for low, high in itertools.pairwise([0, *bounds, math.inf]):
        members = (sizes >= low) & (sizes < high)
        count = np.maximum(members.sum(axis=-1, keepdims=True), 1)
        mean = sizes.sum(axis=-1, keepdims=True, where=members) / count
        result = np.where(members, mean.astype(sizes.dtype), result)
    return result


def _gaps(sizes: Array) -> list[float]:
    """The magnitudes at which values begin again after a wide gap, with more than a few below."""
    exponents = np.frexp(sizes[sizes > 0])[1]
    if not exponents.size:
        return []
    lowest = int(exponents.min())
    counts = np.bincount(exponents - lowest)
    used = np.flatnonzero(counts)
    below = np.cumsum(counts)[used[:-1]]
    resumes = used[1:][(np.diff(used) > _WIDE_GAP) & (below > sizes.size // 1000)]
    return [math.ldexp(0.5, int(exponent) + lowest) for exponent in resumes]
