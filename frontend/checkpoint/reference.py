"""Runs a checkpoint in transformers itself, as the reference for verification."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from functools import cached_property
from typing import Any, Final

import numpy as np
import torch

from ...base.dtypes import Array
from ..fx.eager import to_numpy, to_torch
from . import element_type, parameters_of
from .empty_model import (
    accepts,
    compute_buffers,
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
from .unread_tensor import is_large, leave_unread

_COPIES: Final = 16


def _dequantized(checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    """transformers needs a library for each format, and most of those a GPU."""
    dtype = element_type(checkpoint)
    stored = StoredWeights.of(checkpoint, dtype)
    weights = stored.oriented(stored.weights, conv1d_keys(meta_model(checkpoint, dtype)))
    return {key: to_torch(weight.array()).contiguous() for key, weight in weights.items()}


class TransformersReference:
    """The weights are rounded as the compiled ones were, and all arithmetic is in f32."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._dtype = checkpoint, torch_dtype(element_type(checkpoint))
        self._parameters = parameters_of(checkpoint)
        self._model = self._load(widened=True)
        self.is_narrow = self._dtype != torch.float32

    def _load(self, *, widened: bool) -> Any:
        checkpoint = self._checkpoint
        with quiet(), explained(checkpoint, "load the model in transformers"):
            if is_large(self._parameters):
                return self._unread(widened)
            cls, config = model_class(checkpoint)
            if quantization_of(checkpoint) is None:
                folder, options = checkpoint.folder, {"use_safetensors": True}
            else:
                folder, options = None, {"state_dict": _dequantized(checkpoint)}
            model = cls.from_pretrained(folder, config=config, dtype=self._dtype, **options).eval()
            return model.float() if widened else model

    def _unread(self, widened: bool) -> Any:
        """The model with its weights left on disk. It shares their binding with the compiler."""
        model = meta_model(self._checkpoint, element_type(self._checkpoint))
        compute_buffers(model)
        model.set_experts_implementation("eager")  # The others take all experts' weights at once.
        return leave_unread(model, self._parameters, widened=widened)

    @cached_property
    def _narrow_model(self) -> Any:
        return self._load(widened=False)

    @property
    def vocabulary_size(self) -> int:
        return self._model.config.get_text_config().vocab_size

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """Each tensor that the model returns. No cache is used, so that none is trusted."""
        return self._run(self._model, torch.float32, feeds)

    def run_narrow(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """The same in the compiled model's element type, to see what its rounding does."""
        return self._run(self._narrow_model, self._dtype, feeds)

    def run_disturbed(self, feeds: Mapping[str, Array], seed: int) -> list[dict[str, Array]]:
        """Several runs, in which each module's result is off by about one of those roundings."""
        random, step = torch.Generator().manual_seed(seed), torch.finfo(self._dtype).eps

        def disturb(_module: object, _operands: object, y: object) -> object:
            if not (isinstance(y, torch.Tensor) and y.is_floating_point()):
                return y
            return y * (1 + step * (torch.rand(y.shape, generator=random) - 0.5))

        with ExitStack() as hooks:
            for module in self._model.modules():
                hooks.enter_context(module.register_forward_hook(disturb))
            outputs = self.run({name: np.concatenate([a] * _COPIES) for name, a in feeds.items()})
        batched = {
            n: np.split(a, _COPIES) for n, a in outputs.items() if a.ndim and not len(a) % _COPIES
        }
        return [{name: parts[index] for name, parts in batched.items()} for index in range(_COPIES)]

    def _run(self, model: Any, dtype: torch.dtype, feeds: Mapping[str, Array]) -> dict[str, Array]:
        tensors = {name: to_torch(array) for name, array in feeds.items()}
        arguments = {n: t.to(dtype) if t.is_floating_point() else t for n, t in tensors.items()}
        options = {"use_cache": False} if accepts(model.forward, "use_cache") else {}
        with quiet(), explained(self._checkpoint, "run the model in transformers"), torch.no_grad():
            outputs = model(**arguments, **options, return_dict=True)
        return {n: to_numpy(v) for n, v in outputs.items() if isinstance(v, torch.Tensor)}
