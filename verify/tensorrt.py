"""Checks that TensorRT-RTX builds every rank, where it is installed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Final

import numpy as np

from ..base.errors import MeshwrightError
from ..base.registry import registry
from ..runtime import tensorrt_builder
from ..runtime.model import all_nodes, attributes
from ..runtime.plan import Plan
from .stages import feeds_of_ranks, whole_graph

_SHAPE_TENSOR_SIZE: Final = 8


def is_installed() -> bool:
    return find_spec(tensorrt_builder.PACKAGE) is not None


def check_builds(plan: Plan, feeds: Sequence[Mapping[str, Any]]) -> str:
    """Build each rank for shapes that span `feeds`, and say what was shown."""
    if not is_installed():
        return "skipped the TensorRT build: install meshwright[tensorrt] to check it"
    nodes = list(all_nodes(whole_graph(plan)))
    if any(node.op_type == "AttentionPlugin" for node in nodes):
        return "skipped the TensorRT build: AttentionPlugin needs TensorRT Edge-LLM's library"
    for kind in {f"{node.domain}::{node.op_type}" for node in nodes}.intersection(registry().ops):
        return f"skipped the TensorRT build: {kind} needs its own TensorRT plugin library"
    spread = any(n.op_type == "Attention" and attributes(n).get("nb_rank", 1) > 1 for n in nodes)
    parts = feeds_of_ranks(plan, feeds)
    for path, rank in {path: rank for rank, path in enumerate(plan.ranks)}.items():
        if faults := build(path, parts[rank], parse_only=spread):
            reason = tensorrt_builder.summary(faults)
            raise MeshwrightError(f"verification failed: TensorRT refuses {path.name}: {reason}")
    if spread:
        return "TensorRT-RTX parsed every rank; it cannot build multi-device Attention"
    return f"TensorRT-RTX built every rank for {tensorrt_builder.ARCHITECTURE}; none ran on a GPU"


def request_for(
    path: Path, feeds: Sequence[Mapping[str, Any]], parse_only: bool = False
) -> dict[str, Any]:
    """What the builder needs to know, with a profile that spans `feeds`."""

    def span(rows: Sequence[Any]) -> list[list[int]]:
        return [end(rows, axis=0).tolist() for end in (np.min, np.max, np.max)]

    arrays = {name: [np.asarray(each[name]) for each in feeds] for name in feeds[0]}
    return {
        "model": str(path.absolute()),
        "parse_only": parse_only,
        "architecture": tensorrt_builder.ARCHITECTURE,
        "shapes": {name: span([a.shape for a in row]) for name, row in arrays.items()},
        "values": {
            name: span([a.reshape(-1) for a in row])
            for name, row in arrays.items()
            if row[0].dtype.kind == "i"
            and row[0].size <= _SHAPE_TENSOR_SIZE
            and all(a.shape == row[0].shape for a in row)
        },
    }


def build(path: Path, feeds: Sequence[Mapping[str, Any]], parse_only: bool = False) -> list[str]:
    """The faults that the builder finds in one model."""
    return tensorrt_builder.run(request_for(path, feeds, parse_only))
