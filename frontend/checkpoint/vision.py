"""Vision-language models: one graph turns images into rows, and the decoder puts each row in the
place of a placeholder token.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Final

import torch
from msgspec.structs import replace

from ...base.errors import MeshwrightError
from ...ir.graph import GraphOp
from .conditions import BATCH, ROWS
from .decoder import DecoderTracer
from .empty_model import accepts
from .encoder import data_shape, roles_of
from .folder import Logits
from .tracing import Ports, trace

_FEATURES: Final = "image_features"
_PIXELS: Final = "pixel_values"
_LAYOUT_ARGUMENTS: Final = ("token_type_ids", "mm_token_type_ids", "image_grid_thw")
"""With these, an image also changes the positions or the mask of its tokens."""


def takes_images(model: Any) -> bool:
    return accepts(model.forward, _PIXELS)


class VisionTracer(DecoderTracer):
    def __init__(self, model: Any, logits: Logits) -> None:
        super().__init__(model, logits)
        self._vision: GraphOp | None = None
        try:
            self._vision = self._vision_graph()
            self.symbols[ROWS] = 4
        except Exception as error:  # The family's code can raise anything.
            reason = getattr(error, "message", None) or f"tracing it raised {type(error).__name__}"
            self.remarks.append(f"only text is compiled, and not the image encoder: {reason}")

    def graphs(self) -> Iterator[GraphOp]:
        (decoder,) = super().graphs()
        yield decoder
        if self._vision is not None and decoder.generation is not None:
            token = self.model.config.image_token_id
            decoder.generation = replace(decoder.generation, encoder="vision", placeholder=token)
            yield self._vision

    def other_arguments(self, ports: Ports) -> dict[str, Any]:
        if self._vision is None:
            return {}
        rows = ports.add(_FEATURES, self._dtype, ports.sizes[ROWS], self._width)
        # Most steps have no rows, and nothing can be gathered from an empty tensor.
        rows = torch.cat([rows, rows.new_zeros(1, self._width)])
        encoded = self._output_class(pooler_output=[rows] if self._is_list else rows[None])
        return {"mm_encoder_outputs": {"image": encoded}}

    def _vision_graph(self) -> GraphOp:
        forward = self.model.forward
        if needed := [name for name in _LAYOUT_ARGUMENTS if accepts(forward, name)]:
            raise MeshwrightError(f"images need the further input {needed[0]}")
        has_token = getattr(self.model.config, "image_token_id", None) is not None
        if not has_token or not accepts(forward, "mm_encoder_outputs"):
            raise MeshwrightError("images do not take the place of tokens")
        traced = trace(self.model, self._encode, {BATCH: 3}, {})
        graph = traced.graph("vision")
        graph.roles = roles_of(traced.input_names)
        return graph

    def _encode(self, ports: Ports) -> dict[str, torch.Tensor]:
        shape = data_shape(self.model.config, _PIXELS)
        pixels = ports.add(_PIXELS, self.model.dtype, ports.sizes[BATCH], *shape)
        owner = self.model if hasattr(self.model, "get_image_features") else self.model.base_model
        encoded = owner.get_image_features(pixel_values=pixels, return_dict=True)
        images = encoded.pooler_output
        self._output_class, self._is_list = encoded.__class__, not isinstance(images, torch.Tensor)
        rows = (torch.cat(images) if self._is_list else images).flatten(0, -2)
        self._dtype, self._width = rows.dtype, rows.shape[1]
        return {_FEATURES: rows}
