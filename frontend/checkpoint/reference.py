"""Runs a checkpoint in transformers itself, as the reference for verification."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from ...base.dtypes import Array
from ..fx.eager import to_numpy, to_torch
from . import element_type
from .empty_model import (
    accepts,
    conv1d_keys,
    explained,
    meta_model,
    model_class,
    quiet,
    torch_dtype,
)
from .folder import Checkpoint
from .quantized.configuration import quantization_of
from .stored_weights import StoredWeights


def _dequantized(checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    """transformers needs a library for each format, and most of those a GPU."""
    dtype = element_type(checkpoint)
    stored = StoredWeights.of(checkpoint, dtype)
    weights = stored.oriented(stored.weights, conv1d_keys(meta_model(checkpoint, dtype)))
    return {key: to_torch(weight.array()).contiguous() for key, weight in weights.items()}


class TransformersReference:
    """The weights are rounded as the compiled ones were, and all arithmetic is in f32."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        dtype = torch_dtype(element_type(checkpoint))
        with quiet(), explained(checkpoint, "load the model in transformers"):
            cls, config = model_class(checkpoint)
            if quantization_of(checkpoint) is None:
                folder, options = checkpoint.folder, {"use_safetensors": True}
            else:
                folder, options = None, {"state_dict": _dequantized(checkpoint)}
            loaded = cls.from_pretrained(folder, config=config, dtype=dtype, **options)
            self._model = loaded.float().eval()

    @property
    def vocabulary_size(self) -> int:
        return self._model.config.get_text_config().vocab_size

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """Each tensor that the model returns. No cache is used, so that none is trusted."""
        tensors = {name: to_torch(array) for name, array in feeds.items()}
        arguments = {n: t.float() if t.is_floating_point() else t for n, t in tensors.items()}
        options = {"use_cache": False} if accepts(self._model.forward, "use_cache") else {}
        with quiet(), explained(self._checkpoint, "run the model in transformers"), torch.no_grad():
            outputs = self._model(**arguments, **options, return_dict=True)
        return {n: to_numpy(v) for n, v in outputs.items() if isinstance(v, torch.Tensor)}
