"""The mask of a dropout in training. It has torch's distribution, but not its numbers."""

from __future__ import annotations

from ....base.dtypes import DType
from ..call import Call, Value
from ..registry import aten


@aten("bernoulli.p", "bernoulli.float")
def bernoulli(c: Call, x: Value, p: float = 0.5) -> Value:
    """Dropout is the one random op that onnxruntime has at this opset."""
    if p in (0, 1):
        return c.full(c.shape, p, c.dtype)
    inputs = [c.full(c.shape, 1, DType.F32), c.tensor(1 - p, DType.F32), c.constant(True)]
    return c.create("Dropout", inputs, results=2).results[1]
