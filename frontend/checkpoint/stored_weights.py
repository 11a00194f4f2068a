"""A checkpoint's stored tensors, with those of each quantized weight joined into a float one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, replace
from typing import Self

from ...base.dtypes import DType
from ...base.errors import MeshwrightError, Place
from ...base.weights import File, Stored, Weight
from ...base.weights.named import Named
from ...base.weights.views import reshaped
from .folder import Checkpoint
from .quantized.configuration import Quantization, quantization_of
from .quantized.layouts import turned
from .quantized.stored import check_not_quantized, float_weights
from .shards import stored_tensors


@dataclass(frozen=True)
class StoredWeights:
    weights: Mapping[str, Weight]
    quantization: Quantization | None

    @classmethod
    def of(cls, checkpoint: Checkpoint, dtype: DType) -> Self:
        quantization, files = quantization_of(checkpoint), stored_tensors(checkpoint.folder)
        if quantization is not None:
            return cls(float_weights(quantization, files, dtype), quantization)
        check_not_quantized(files)
        return cls(files, None)

    @property
    def layout(self) -> object:
        """All that binding depends on, as JSON values."""
        forms = {k: [str(w.dtype), w.shape, isinstance(w, File)] for k, w in self.weights.items()}
        return [forms, self.quantization and type(self.quantization.scheme).__name__]

    def bound(self, weight: Named) -> Weight:
        found = self.weights[weight.name]
        is_plain = isinstance(found, File)
        return replace(found, dims=weight.dims) if is_plain else reshaped(found, weight.dims)

    def oriented(self, weights: Mapping[str, Weight], inputs_first: Set[str]) -> dict[str, Weight]:
        """Some libraries store every matrix as a Linear's, even those that the model transposes."""
        if self.quantization is None or not self.quantization.scheme.covers_conv1d:
            return dict(weights)
        keys = {
            key for key in inputs_first & weights.keys() if not isinstance(self.weights[key], File)
        }
        return {key: turned(weight) if key in keys else weight for key, weight in weights.items()}

    def place_of(self, key: str) -> Place | None:
        leaves = self.weights[key].leaves() if key in self.weights else ()
        return next((Place(str(leaf.path)) for leaf in leaves if isinstance(leaf, Stored)), None)

    def check_unused(self, keys: Iterable[str]) -> None:
        """A scale that nothing applies would change the results."""
        for key in sorted(keys) if self.quantization else ():
            if "scale" in key.rpartition(".")[2]:
                message = f"{key} is a scale that belongs to no quantized weight that can be read"
                raise MeshwrightError(message, self.place_of(key))
