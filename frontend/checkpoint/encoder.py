"""The inputs of a model that reads a whole sequence, image or sound at once, and its graph."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Final

import torch

from ...base.errors import MeshwrightError
from ...base.plan import Role
from ...ir.graph import GraphOp
from .conditions import BATCH, FEWEST_SAMPLES, LENGTH, SAMPLES
from .empty_model import accepts
from .tracing import Ports, Size, trace

_ROLES: Final[Mapping[str, Role]] = {"input_ids": "tokens", "attention_mask": "mask"}


def roles_of(names: list[str]) -> dict[str, Role]:
    return {name: _ROLES.get(name, "data") for name in names}


def source_sizes(model: Any, length: str) -> dict[str, int]:
    """An example of each size of `source_inputs` that may vary."""
    examples = {"input_ids": {length: 7}, "input_values": {SAMPLES: FEWEST_SAMPLES + 1}}
    return {BATCH: 3} | examples.get(model.main_input_name, {})


def source_inputs(model: Any, ports: Ports, length: str) -> dict[str, torch.Tensor]:
    """The arguments of a model or encoder, in the shapes that its configuration gives them."""
    kind, batch = model.main_input_name, ports.sizes[BATCH]
    if kind == "input_ids":
        optional = (n for n in ("attention_mask", "token_type_ids") if accepts(model.forward, n))
        shape = (batch, ports.sizes[length])
        return {name: ports.add(name, torch.int64, *shape) for name in (kind, *optional)}
    shape = [ports.sizes[SAMPLES]] if kind == "input_values" else data_shape(model.config, kind)
    return {kind: ports.add(kind, model.dtype, batch, *shape)}


def data_shape(config: Any, kind: str) -> list[Size]:
    """The shape of one image or one spectrogram."""
    if kind == "pixel_values":
        config = getattr(config, "vision_config", config)
        if size := getattr(config, "image_size", None):
            sides: list[Size] = [size, size] if isinstance(size, int) else list(size)
            return [getattr(config, "num_channels", 3), *sides]
    if kind == "input_features" and hasattr(config, "num_mel_bins"):
        # The first layers halve the number of frames.
        return [config.num_mel_bins, 2 * config.max_source_positions]
    raise MeshwrightError(f"the configuration does not give the shape of the input {kind}")


def plain_graph(model: Any, remarks: list[str]) -> GraphOp:
    """One graph that returns each tensor that the model does."""

    def body(ports: Ports) -> dict[str, torch.Tensor]:
        options = {"use_cache": False} if accepts(model.forward, "use_cache") else {}
        inputs = source_inputs(model, ports, LENGTH)
        if "pixel_values" not in inputs and hasattr(model.config, "vision_config"):
            shape = (ports.sizes[BATCH], *data_shape(model.config, "pixel_values"))
            inputs["pixel_values"] = ports.add("pixel_values", model.dtype, *shape)
        outputs = model(**inputs, **options, return_dict=True)
        return {name: value for name, value in outputs.items() if isinstance(value, torch.Tensor)}

    traced = trace(model, body, source_sizes(model, LENGTH), {})
    remarks += traced.conditions.remarks(LENGTH, SAMPLES)
    graph = traced.graph("main")
    graph.roles = roles_of(traced.input_names)
    return graph
