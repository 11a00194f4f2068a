"""Rotary embeddings whose frequencies depend on the length of the sequence."""

from __future__ import annotations

from typing import Any, cast


def freeze_frequencies(model: Any) -> int | None:
    """Keep the frequencies of short sequences. Returns the length up to which they hold."""
    limits: list[int] = []
    for module in model.modules():
        kinds = getattr(module, "rope_type", None)
        if isinstance(kinds, str):
            if limit := _limit(module.config, kinds, module.config.rope_parameters):
                module.rope_type = "default"
                limits.append(limit)
        elif isinstance(kinds, dict):  # There is one for each type of layer.
            for layers, kind in cast("dict[str, str]", kinds).items():
                if limit := _limit(module.config, kind, module.config.rope_parameters.get(layers)):
                    kinds[layers] = "default"
                    limits.append(limit)
    return min(limits, default=None)


def _limit(config: Any, kind: str, parameters: Any) -> int | None:
    if kind == "longrope":
        return parameters["original_max_position_embeddings"]
    return config.max_position_embeddings if "dynamic" in kind else None
