"""Builds TensorRT engines, and keeps them for the next run."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Final

from ...base.errors import MeshwrightError, Place
from ...base.files import cache_folder
from ...base.staging import staged
from .. import tensorrt_builder
from ..model import all_nodes, read_model, side_file, subgraphs
from ..plan import Plan
from .device import MissingLibrary

PACKAGES: Final = ("tensorrt", tensorrt_builder.PACKAGE)
_FUSION_FAULT: Final = "toMyelinCommKind"
"""In the message of a build that has fused a collective with its neighbours, and failed."""


class BuildError(MeshwrightError):
    def __init__(self, faults: Sequence[str], model: Path) -> None:
        super().__init__(
            f"TensorRT cannot build it: {tensorrt_builder.summary(faults)}", Place(str(model))
        )
        self.faults = faults


def tensorrt() -> Any:
    """TensorRT, or else TensorRT-RTX."""
    for package in filter(find_spec, PACKAGES):
        try:
            return import_module(package)
        except (ImportError, OSError) as error:
            raise MissingLibrary(f"the package {package} cannot be loaded: {error}") from None
    raise MissingLibrary("TensorRT is missing; install tensorrt, or meshwright[tensorrt] for RTX")


def check_target(plan: Plan) -> None:
    """TensorRT's parser takes some forms for onnxruntime without a word, and misreads them."""
    if plan.marks is not None and plan.marks.target != "tensorrt":
        raise plan.error("it was written for onnxruntime; compile it with --target tensorrt")
    if plan.memory is not None and plan.memory.state:
        raise plan.error("it updates variables, which only onnxruntime's back end does")


def engine_for(model: Path, request: dict[str, Any]) -> Path:
    """The file of an engine, built unless it is in the cache."""
    if not (path := _cached(model, request)).is_file():
        with staged(path, flush=True) as stage:
            where = {"model": str(model.absolute()), "engine": str(stage.add(path.name))}
            if faults := tensorrt_builder.run(request | where | {"package": tensorrt().__name__}):
                raise BuildError(faults, model)
    return path


def engines_for(
    jobs: Sequence[tuple[Path, dict[str, Any]]], of_all: Callable[[bool], Iterable[bool]]
) -> list[Path]:
    """Engines for ranks that work together. `of_all` gives each process's value of a condition.

    If one fails on a fused collective, all are built with casts to f32 around their 16-bit
    collectives, which the builder does not fuse across. That doubles the traffic, so it is not
    done at once.
    """
    guarded = [(model, request | {"guards_collectives": True}) for model, request in jobs]
    if not any(of_all(all(_cached(*job).is_file() for job in guarded))):
        try:
            engines = [engine_for(*job) for job in jobs]
        except BuildError as error:
            if not any(_FUSION_FAULT in fault for fault in error.faults):
                raise
            engines = []
        if all(of_all(bool(engines))):
            return engines
    return [engine_for(*job) for job in guarded]


def _cached(model: Path, request: dict[str, Any]) -> Path:
    proto, library = read_model(model), tensorrt()
    nodes = [*all_nodes(proto.graph)]
    graphs = [proto.graph, *(graph for node in nodes for graph in subgraphs(node))]
    tensors = [tensor for graph in graphs for tensor in graph.initializer]
    tensors += [attribute.t for node in nodes for attribute in node.attribute]
    stamps = sorted(map(_stamp, filter(None, {side_file(tensor, model) for tensor in tensors})))
    key = json.dumps([request, stamps, library.__name__, library.__version__], sort_keys=True)
    digest = hashlib.sha256(key.encode() + proto.SerializeToString()).hexdigest()
    return cache_folder() / "engines" / f"{digest[:32]}.engine"


def _stamp(weights: Path) -> tuple[str, int, int, int]:
    """Two tunings of a model have one size, and archives and images give files one mtime."""
    status = weights.stat()
    return str(weights.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns
