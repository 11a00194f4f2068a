"""Decides which graphs a checkpoint's model needs, and traces them."""

from __future__ import annotations

from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ...base.dtypes import DType
from ...base.errors import MeshwrightError
from .cache import UnboundIR
from .decoder import DecoderTracer
from .empty_model import explained, quiet, traceable_model
from .encoder import plain_graph
from .folder import Checkpoint
from .seq2seq import Seq2SeqTracer
from .vision import VisionTracer, takes_images


def trace_graphs(checkpoint: Checkpoint, dtype: DType) -> UnboundIR:
    with quiet():
        model, ties = traceable_model(checkpoint, dtype)
        with explained(checkpoint, f"trace {type(model).__name__}"):
            if not model.can_generate():
                remarks: list[str] = []
                return UnboundIR(ModuleOp([plain_graph(model, remarks)]), remarks, ties)
            tracer = _tracer_class(model)(model, checkpoint.logits)
            return UnboundIR(ModuleOp([*tracer.graphs()]), tracer.remarks, ties)


def _tracer_class(model: Any) -> type[DecoderTracer]:
    if model.config.is_encoder_decoder:
        return Seq2SeqTracer
    if _attends_both_ways(model):
        raise MeshwrightError("its tokens also attend to later ones, which a decoder's step cannot")
    return VisionTracer if takes_images(model) else DecoderTracer


def _attends_both_ways(model: Any) -> bool:
    """The configuration can ask that of any decoder, whatever its layers say."""
    if getattr(model.config.get_text_config(), "is_causal", None) is False:
        return True
    layers = (module for module in model.modules() if hasattr(module, "layer_idx"))
    causal = [module.is_causal for module in layers if hasattr(module, "is_causal")]
    return bool(causal) and not any(causal)
