"""Lists the model's modules that a library might quantize, by their names in the files."""

from __future__ import annotations

from typing import Any

import torch

from ....base.dtypes import DType
from ....base.weights.named import Named
from ..empty_model import explained, hf, loader, meta_model, quiet
from ..folder import Checkpoint
from ..lazy_tensor import LazyTensor
from .schemes import Module
from .tensors import module_of


def matrix_modules(checkpoint: Checkpoint, dtype: DType) -> dict[str, Module]:
    """By the name of the parameter. A stack of experts goes by the name of its first matrix."""
    with quiet(), explained(checkpoint, "tell which weights are quantized"):
        model = meta_model(checkpoint, dtype)
        decoder = set(model.get_decoder().modules())
        lists = (each for each in decoder if isinstance(each, torch.nn.ModuleList))
        in_layers = {module for layers in lists for module in layers.modules()}
        head, tied = model.get_output_embeddings(), model.all_tied_weights_keys
        modules: dict[str, Module] = {}
        stand_ins: dict[str, LazyTensor] = {}
        for name, parameter in model.named_parameters():
            owner = model.get_submodule(name.rpartition(".")[0])
            if name not in tied and (kind := _kind(owner, parameter)):
                modules[name] = Module(name, kind, 0, owner is head, owner in in_layers)
                dims = (1,) * (parameter.ndim - 2) + tuple(parameter.shape[-2:])
                stand_ins[name] = LazyTensor(Named(dtype, dims, name))
        saved = loader.revert_weight_conversion(model, stand_ins)
    keys = {leaf.name: key for key, tensor in saved.items() for leaf in tensor.weight.leaves()}
    return {n: each._replace(name=module_of(keys.get(n, n))) for n, each in modules.items()}


def _kind(owner: Any, parameter: torch.Tensor) -> str | None:
    if parameter.ndim == 3 and hasattr(owner, "num_experts"):
        return "experts"
    if parameter.ndim != 2:
        return None
    if isinstance(owner, torch.nn.Linear | hf.pytorch_utils.Conv1D):
        return "Linear"
    return "Embedding" if isinstance(owner, torch.nn.Embedding) else None
