"""Reads a Hugging Face checkpoint without loading a weight.

The model is built empty and traced (`model_graphs`), which gives IR whose weights are only named.
Each name is then bound to bytes in the safetensors files (`binding`). Both steps are cached, and
only they import torch and transformers.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Final

from xdsl.dialects.builtin import ModuleOp

from ...base.dtypes import DType
from ...base.errors import Diagnostic, MeshwrightError, Place
from ...base.weights import File, Leaf, Weight
from ...base.weights.named import Named
from ...ir.core_ops import ConstantOp
from ...ir.edit import merge_duplicates
from ...ir.graph import graphs, walk
from ...ir.query import weight_of
from ...ir.weight_files import replace_leaves
from .cache import UnboundIR, cached
from .folder import Checkpoint, require
from .shards import stored_tensors

FLOAT_TYPES: Final = {"float32": DType.F32, "float16": DType.F16, "bfloat16": DType.BF16}
"""The types in which a model can be compiled, by torch's names."""


def import_checkpoint(
    checkpoint: Checkpoint, warnings: list[Diagnostic] | None = None, with_weights: bool = True
) -> ModuleOp:
    """A module with the model's graphs, of which the first gives its results."""
    config = checkpoint.config
    _check_not_quantized(checkpoint)
    require("torch", "transformers")
    stored = stored_tensors(checkpoint.folder) if with_weights else None
    dtype = element_type(checkpoint)
    # Binding goes first because it is quick, and finds most that can be wrong with a folder.
    bound = None if stored is None else _binding(checkpoint, dtype, stored)

    def trace() -> UnboundIR:
        from .model_graphs import trace_graphs

        return trace_graphs(checkpoint, dtype)

    key = ["graphs", config, str(dtype), checkpoint.logits]
    traced = trace() if _has_users_converters() else cached(key, trace)
    if stored is None or bound is None:
        _substitute(traced.module, lambda w: replace(w, name=traced.ties.get(w.name, w.name)))
    else:
        _substitute(bound.module, lambda weight: replace(stored[weight.name], dims=weight.dims))
        outputs = graphs(bound.module)[0].terminator
        weights = dict(zip(outputs.names, map(weight_of, outputs.operands), strict=True))

        def parameter(weight: Named) -> Weight:
            if (found := weights.get(weight.name)) is None:
                message = f"no stored tensor gives the model's {weight.name}"
                raise MeshwrightError(message, Place(str(checkpoint.folder)))
            return found

        _substitute(traced.module, parameter)
    if warnings is not None:
        remarks = [*(bound.remarks if bound else ()), *traced.remarks]
        warnings += (Diagnostic("remark", text, Place(str(checkpoint.folder))) for text in remarks)
    for graph in graphs(traced.module):
        graph.unfused = 1
    return traced.module


def element_type(checkpoint: Checkpoint) -> DType:
    """The user's choice, or else as transformers decides: by the configuration, then the files."""
    named = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
    if chosen := checkpoint.dtype or FLOAT_TYPES.get(str(named)):
        return chosen
    try:
        stored = stored_tensors(checkpoint.folder).values()
    except MeshwrightError:  # Only a dry run gets here without them.
        return DType.F32
    return next((each.dtype for each in stored if each.dtype in FLOAT_TYPES.values()), DType.F32)


def _has_users_converters() -> bool:
    """The cache cannot tell when those change. They can be registered only once this is loaded."""
    registry = sys.modules.get("meshwright.frontend.fx.registry")
    functions = (
        [converter.function for converter in registry.CONVERTERS.values()] if registry else []
    )
    owners = {getattr(function, "func", function).__module__ for function in functions}
    return not all(owner.startswith("meshwright.") for owner in owners)


def _check_not_quantized(checkpoint: Checkpoint) -> None:
    has_side_file = (checkpoint.folder / "hf_quant_config.json").exists()
    if checkpoint.config.get("quantization_config") or has_side_file:
        raise checkpoint.config_error(
            "the checkpoint is already quantized, and such weights cannot be read; "
            "give the original checkpoint, with --pass=quantize"
        )


def _binding(checkpoint: Checkpoint, dtype: DType, stored: Mapping[str, File]) -> UnboundIR:
    def bind() -> UnboundIR:
        from .binding import bind_parameters

        return bind_parameters(checkpoint, dtype, stored)

    layout = {key: [str(tensor.dtype), tensor.dims] for key, tensor in stored.items()}
    return cached(["binding", checkpoint.config, str(dtype), layout], bind)


def _substitute(module: ModuleOp, bind: Callable[[Named], Weight]) -> None:
    """Replace each named weight. Tied parameters then become one constant."""

    def bound(leaf: Leaf) -> Weight:
        return bind(leaf) if isinstance(leaf, Named) else leaf

    for graph in graphs(module):
        for op in walk(graph.block):
            if isinstance(op, ConstantOp):
                op.weight = replace_leaves(op.weight, bound)
        merge_duplicates(graph.block)
