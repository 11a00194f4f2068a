"""The table of layers, and how their settings become numpy's."""

import ctypes

import numpy as np
from meshwright.base.dtypes import DType, unpack

LAYERS = {}
"""By TensorRT's name for the type of a layer: its class, and `function(layer, *inputs)`."""

DTYPES = {
    "BF16": DType.BF16, "BOOL": DType.BOOL, "E8M0": DType.F8E8M0, "FLOAT": DType.F32,
    "FP4": DType.F4E2M1, "FP8": DType.F8E4M3FN, "HALF": DType.F16, "INT4": DType.I4,
    "INT8": DType.I8, "INT32": DType.I32, "INT64": DType.I64, "UINT8": DType.U8,
}  # fmt: skip


class Unjudged(Exception):
    """This evaluator cannot tell what the network gives."""


class Undefined(Exception):
    """TensorRT promises no result for these values, or promises an error."""


def evaluates(kind, class_name=None):
    def register(function):
        name = class_name or kind.title().replace("_", "")
        LAYERS[kind] = (f"I{name}Layer", function)
        return function

    return register


def axes_of(bits):
    return tuple(axis for axis in range(bits.bit_length()) if bits >> axis & 1)


def wide(x):
    """Floats as f64. Each layer's results are rounded to their own type afterwards."""
    return x if x.dtype.kind in "biu" else x.astype(np.float64)


def along(vector, axis, rank):
    return np.reshape(vector, [-1 if each == axis % rank else 1 for each in range(rank)])


def setting(dims):
    """A layer's `Dims` as a list, or None if they were never set."""
    try:
        return None if dims is None else list(dims)
    except ValueError:
        return None


class _Weights(ctypes.Structure):
    """`nvinfer1::Weights`."""

    _fields_ = (("type", ctypes.c_int32), ("values", ctypes.c_void_p), ("count", ctypes.c_int64))


def array_of(weights):
    """The elements of a layer's weights."""
    if isinstance(weights, np.ndarray):
        return weights
    if weights is None or not weights.size:
        return np.zeros(0)
    # The bindings give no array for a type that numpy lacks. The struct that they wrap is public,
    # and pybind11 keeps its address right after the object's header.
    address = ctypes.c_void_p.from_address(id(weights) + object.__basicsize__).value
    struct = _Weights.from_address(address)
    assert (struct.type, struct.count) == (int(weights.dtype), weights.size)
    dtype = DTYPES[weights.dtype.name]
    data = ctypes.string_at(struct.values, -(-weights.size * dtype.bits // 8))
    return unpack(np.frombuffer(data, np.uint8), dtype, weights.size)
