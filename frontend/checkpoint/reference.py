"""Runs a checkpoint in transformers itself, as the reference for verification."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from ...base.dtypes import Array
from ..fx.eager import to_numpy, to_torch
from . import element_type
from .empty_model import accepts, explained, model_class, quiet, torch_dtype
from .folder import Checkpoint


class TransformersReference:
    """The weights are rounded as the compiled ones were, and all arithmetic is in f32."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        dtype = torch_dtype(element_type(checkpoint))
        with quiet(), explained(checkpoint, "load the model in transformers"):
            cls, config = model_class(checkpoint)
            loaded = cls.from_pretrained(
                checkpoint.folder, config=config, dtype=dtype, use_safetensors=True
            )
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
