"""Runs a component in diffusers itself, as the reference for verification."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ....base.dtypes import Array, DType
from ....ir.graph import GraphOp
from ....ir.types import dtype_of
from ...fx.eager import to_numpy, to_torch
from .. import element_type, parameters_of
from ..empty_model import explained, quiet
from ..folder import Checkpoint
from ..shards import variant_in
from ..unread_tensor import is_large, leave_unread
from .call import Input
from .graph import call_of
from .model import forget_results, loaded_dtype, meta_model, model_class


def diffusers_reference(
    checkpoint: Checkpoint, graph: GraphOp
) -> Callable[[Sequence[Array]], list[Array]]:
    """From the graph's inputs to its outputs, in their order.

    The weights are rounded as the compiled ones were, and all arithmetic is in f32.
    """
    dtype = element_type(checkpoint)
    with quiet(), explained(checkpoint, "load the model in diffusers"), torch.no_grad():
        call = call_of(checkpoint, dtype)
        model = _load(checkpoint, dtype)

    def run(arrays: Sequence[Array]) -> list[Array]:
        feeds = dict(zip(call.ports, map(to_torch, arrays), strict=True))

        def tensor(each: Input) -> torch.Tensor:
            return feeds[each].float() if feeds[each].is_floating_point() else feeds[each]

        forget_results(model)
        with quiet(), explained(checkpoint, "run the model in diffusers"), torch.no_grad():
            results = call.run(model, tensor).values()
        pairs = zip(results, graph.terminator.operands, strict=True)
        return [to_numpy(result).astype(dtype_of(port).numpy) for result, port in pairs]

    return run


def _load(checkpoint: Checkpoint, dtype: DType) -> Any:
    if is_large(parameters := parameters_of(checkpoint)):
        empty = meta_model(checkpoint, dtype, with_tables=True)
        return leave_unread(empty, parameters, widened=True)
    cls = model_class(checkpoint)
    # Where all is f32 nothing needs keeping so, for which diffusers would ask for accelerate.
    plain = type(cls.__name__, (cls,), {"_keep_in_fp32_modules": None})
    variant = variant_in(checkpoint.folder)
    model = plain.from_pretrained(checkpoint.folder, use_safetensors=True, variant=variant)  # pyright: ignore
    for name, tensor in model.float().state_dict().items():
        tensor.copy_(tensor.to(loaded_dtype(cls, name, tensor.dtype, dtype)))
    return model
