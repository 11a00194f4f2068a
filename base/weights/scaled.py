"""A lazy view that multiplies a weight by a vector."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..dtypes import Array
from ..errors import MeshwrightError
from . import Box, Weight
from .views import View


@dataclass(frozen=True)
class Scaled(View):
    """The source times `factors` along `axis`. The product is taken in f32."""

    kind = "scaled"
    factors: Weight
    axis: int

    def __post_init__(self) -> None:
        shape = self.source.shape
        if not 0 <= self.axis < len(shape) or self.factors.shape != (shape[self.axis],):
            raise MeshwrightError(f"scaled: needs one factor for each place on axis {self.axis}")

    def read(self, box: Box) -> Array:
        factors = self.factors.read((box[self.axis],)).astype(np.float32)
        column = factors.reshape(-1, *[1] * (len(box) - self.axis - 1))
        values = self.source.read(box).astype(np.float32, copy=False)
        return (values * column).astype(self.dtype.numpy, copy=False)
