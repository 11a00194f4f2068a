"""Weights that are known only by name."""

from __future__ import annotations

from dataclasses import dataclass

from ..dtypes import Array
from ..errors import MeshwrightError
from . import Box, Leaf, Weight


@dataclass(frozen=True)
class Named(Leaf):
    """A checkpoint's tensor before it is bound to bytes in a file, as it stays in a dry run."""

    kind = "named"
    name: str

    def read(self, box: Box) -> Array:
        raise MeshwrightError(f"{self.name} has no values, since a dry run opens no weights")


def has_values(weight: Weight) -> bool:
    return not any(isinstance(leaf, Named) for leaf in weight.leaves())
