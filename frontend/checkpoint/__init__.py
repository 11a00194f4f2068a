"""Reads a Hugging Face checkpoint without loading a weight.

The model is built empty and traced (`model_graphs`), which gives IR whose weights are only named.
Each name is then bound to bytes in the safetensors files (`binding`). Both steps are cached, and
only they import torch and transformers.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Final

from xdsl.dialects.builtin import ModuleOp

from ...base.dtypes import DType
from ...base.errors import Diagnostic, MeshwrightError, Place
from ...base.weights import Leaf, Weight
from ...base.weights.named import Named
from ...ir.core_ops import ConstantOp
from ...ir.edit import merge_duplicates
from ...ir.graph import graphs, ops_of
from ...ir.query import weight_of
from ...ir.weight_files import replace_leaves
from .cache import UnboundIR, cached, cached_json
from .folder import Checkpoint, require
from .quantized.configuration import quantization_of
from .quantized.expansion import set_weight
from .quantized.prediction import predictor
from .quantized.schemes import Module
from .shards import stored_tensors
from .stored_weights import StoredWeights

FLOAT_TYPES: Final = {"float32": DType.F32, "float16": DType.F16, "bfloat16": DType.BF16}
"""The types in which a model can be compiled, by torch's names."""


def import_checkpoint(
    checkpoint: Checkpoint, warnings: list[Diagnostic] | None = None, with_weights: bool = True
) -> ModuleOp:
    """A module with the model's graphs, of which the first gives its results."""
    config = checkpoint.config
    if checkpoint.is_component and config.get("quantization_config"):
        message = (
            "a quantized diffusers model cannot be read; give the original, with --pass=quantize"
        )
        raise checkpoint.config_error(message)
    quantization = quantization_of(checkpoint)
    require("torch", "transformers", *["diffusers"] * checkpoint.is_component)
    dtype = element_type(checkpoint)
    # The files say more exactly than the configuration how a checkpoint is quantized.
    with_weights = with_weights or (quantization is not None and _has_files(checkpoint))
    stored = StoredWeights.of(checkpoint, dtype) if with_weights else None
    # Binding goes first because it is quick, and finds most that can be wrong with a folder.
    bound = None if stored is None else _binding(checkpoint, dtype, stored)

    def trace() -> UnboundIR:
        if checkpoint.is_component:
            from .diffusion.graph import trace_graphs
        else:
            from .model_graphs import trace_graphs

        return trace_graphs(checkpoint, dtype)

    key = ["graphs", config, str(dtype), checkpoint.logits, checkpoint.shapes]
    traced = trace() if _has_users_converters() else cached(key, trace)
    if stored is None or bound is None:
        _substitute(traced.module, lambda w: replace(w, name=traced.ties.get(w.name, w.name)))
        if quantization is not None:
            own_dtype = element_type(replace(checkpoint, dtype=None))
            modules = _matrix_modules(checkpoint, dtype)
            _substitute(traced.module, predictor(quantization, modules, traced.module, own_dtype))
    else:
        weights = _parameters(bound, stored)

        def parameter(weight: Named) -> Weight:
            if (found := weights.get(weight.name)) is None:
                message = f"no stored tensor gives the model's {weight.name}"
                raise MeshwrightError(message, Place(str(checkpoint.folder)))
            return found

        _substitute(traced.module, parameter)
    if warnings is not None:
        remarks = [*(bound.remarks if bound else ()), *traced.remarks]
        if quantization is not None and quantization.scheme.rounds_activations:
            remarks.append("the checkpoint's scheme also rounds activations; here they stay float")
        warnings += (Diagnostic("remark", text, Place(str(checkpoint.folder))) for text in remarks)
    for graph in graphs(traced.module):
        graph.unfused = 1
    return traced.module


def parameters_of(checkpoint: Checkpoint) -> dict[str, Weight]:
    """Each of the model's parameters by its name in torch, as a view of the files."""
    stored = StoredWeights.of(checkpoint, dtype := element_type(checkpoint))
    return _parameters(_binding(checkpoint, dtype, stored), stored)


def _parameters(bound: UnboundIR, stored: StoredWeights) -> dict[str, Weight]:
    outputs, bind = graphs(bound.module)[0].terminator, _only_named(stored.bound)
    weights = zip(outputs.names, map(weight_of, outputs.operands), strict=True)
    return {name: replace_leaves(weight, bind) for name, weight in weights if weight is not None}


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


def _has_files(checkpoint: Checkpoint) -> bool:
    try:
        return bool(stored_tensors(checkpoint.folder))
    except MeshwrightError:
        return False


def _binding(checkpoint: Checkpoint, dtype: DType, stored: StoredWeights) -> UnboundIR:
    def bind() -> UnboundIR:
        if checkpoint.is_component:
            from .diffusion.binding import bind_parameters
        else:
            from .binding import bind_parameters

        return bind_parameters(checkpoint, dtype, stored)

    return cached(["binding", checkpoint.config, str(dtype), stored.layout], bind)


def _matrix_modules(checkpoint: Checkpoint, dtype: DType) -> dict[str, Module]:
    def find() -> dict[str, Module]:
        from .quantized.modules import matrix_modules

        return matrix_modules(checkpoint, dtype)

    found = cached_json(["modules", checkpoint.config], find)
    return {name: Module(*fields) for name, fields in found.items()}


def _only_named(bind: Callable[[Named], Weight]) -> Callable[[Leaf], Weight]:
    return lambda leaf: bind(leaf) if isinstance(leaf, Named) else leaf


def _substitute(module: ModuleOp, bind: Callable[[Named], Weight]) -> None:
    """Replace each named weight. Tied parameters then become one constant."""
    for graph in graphs(module):
        for op in ops_of(graph, ConstantOp):
            set_weight(op, replace_leaves(op.weight, _only_named(bind)))
        merge_duplicates(graph.block)
