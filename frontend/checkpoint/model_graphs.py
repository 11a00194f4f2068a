"""Decides which graphs a checkpoint's model needs, and traces them."""

from __future__ import annotations

from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ...base.dtypes import DType
from ...base.errors import MeshwrightError
from .cache import Traced
from .decoder import Decoder
from .empty_model import explained, quiet, traceable_model
from .encoder import plain_graph
from .folder import Checkpoint
from .seq2seq import Seq2SeqDecoder
from .vision import VisionDecoder, takes_images


def trace_graphs(checkpoint: Checkpoint, dtype: DType) -> Traced:
    with quiet():
        model, ties = traceable_model(checkpoint, dtype)
        with explained(checkpoint, f"trace {type(model).__name__}"):
            if not model.can_generate():
                remarks: list[str] = []
                return Traced(ModuleOp([plain_graph(model, remarks)]), remarks, ties)
            decoder = _decoder_class(model)(model, checkpoint.logits)
            return Traced(ModuleOp([*decoder.graphs()]), decoder.remarks, ties)


def _decoder_class(model: Any) -> type[Decoder]:
    layers = (module for module in model.modules() if hasattr(module, "layer_idx"))
    causal = [module.is_causal for module in layers if hasattr(module, "is_causal")]
    if causal and not any(causal) and not model.config.is_encoder_decoder:
        raise MeshwrightError("its tokens also attend to later ones, which a decoder's step cannot")
    if model.config.is_encoder_decoder:
        return Seq2SeqDecoder
    return VisionDecoder if takes_images(model) else Decoder
