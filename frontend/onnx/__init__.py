"""Reads an ONNX model into the IR, leaving its large weights on disk."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from onnx import ModelProto
from xdsl.dialects.builtin import ModuleOp

from ...base.dims import Shape, symbols
from ...base.errors import Diagnostic, MeshwrightError, Place
from ...dialects.tensor.fold import apply_equalities, fix_cache_widths
from ...ir.edit import remove_dead
from ...ir.gaps import with_shapes
from ...ir.graph import GraphOp, Metadata
from ...ir.types import TensorType
from ..quant_spellings import keep_output_types
from .declared import Hints, text
from .devices import DeviceRequests
from .fixed_inputs import FixedInputs
from .importer import GraphImporter
from .limits import MAX_NESTING, MAX_NODES, TOO_DEEP
from .source import Body, FunctionKey, Functions, SourceReader, domain_name, read_opsets
from .tensors import SideFiles, TensorReader
from .upgrade import NEWEST_OPSET
from .wire import read_skeleton

__all__ = ["import_onnx"]


def import_onnx(
    path: Path,
    *,
    weight_folders: Sequence[Path] = (),
    diagnostics: list[Diagnostic] | None = None,
    require_weights: bool = True,
    input_shapes: Mapping[str, Shape] | None = None,
    input_values: Mapping[str, float] | None = None,
) -> ModuleOp:
    """The model at `path` as a module with one graph. Warnings are added to `diagnostics`.

    External weights must lie in the model's folder or in one of `weight_folders`. Without
    `require_weights`, a missing file is an error only when something reads from it.
    """
    warnings: list[str] = []
    try:
        side_files = SideFiles(path, weight_folders, required=require_weights)
        graph = _read(
            path, side_files, input_shapes or {}, FixedInputs(input_values or {}), warnings
        )
    except MeshwrightError as error:
        error.place = replace(error.place, file=error.place.file or str(path))
        raise
    if diagnostics is not None:
        diagnostics += (Diagnostic("warning", message, Place(str(path))) for message in warnings)
    return ModuleOp([graph])


def _read(
    path: Path,
    side_files: SideFiles,
    shapes: Mapping[str, Shape],
    fixed: FixedInputs,
    warnings: list[str],
) -> GraphOp:
    skeleton = read_skeleton(path)
    model, reader = skeleton.model, SourceReader(TensorReader(path, skeleton, side_files))
    opsets = read_opsets(model.opset_import)
    functions = {
        (domain_name(f.domain), text(f.name), text(f.overload)): reader.function(f)
        for f in model.functions
    }
    for declared in (opsets, *(function.opsets for function in functions.values())):
        if not 1 <= declared.get("", 1) <= NEWEST_OPSET:
            raise MeshwrightError(
                f"opset {declared['']} is not supported; export the model with an opset "
                f"from 11 to {NEWEST_OPSET}"
            )
    body = reader.graph(model.graph)
    body.inputs.update(with_shapes(body.inputs, shapes))
    if _count_nodes(body, functions, {}, ()) > MAX_NODES:
        raise MeshwrightError(f"the model has over {MAX_NODES:,} nodes once functions are inlined")
    if model.ir_version >= 4 and (both := [n for n in body.inputs if n in body.initializers]):
        others = f" and {len(both) - 1} more" if len(both) > 1 else ""
        warnings.append(f'inputs with a default value are taken as constants: "{both[0]}"{others}')
    if model.training_info:
        warnings.append("the model's training_info is dropped")
    fixed.apply(body)
    graph, devices = _build(model, body, functions, opsets, warnings)
    graph.metadata = _metadata(model)
    keep_output_types(graph)
    remove_dead(graph)
    apply_equalities(graph)
    fix_cache_widths(graph)
    fixed.narrow(graph)
    devices.apply(graph, warnings)
    return graph


def _build(
    model: ModelProto,
    body: Body,
    functions: Functions,
    opsets: Mapping[str, int],
    warnings: list[str],
) -> tuple[GraphOp, DeviceRequests]:
    name = text(model.graph.name) or "main"
    shapes = [t.shape for t in body.inputs.values() if isinstance(t, TensorType) and t.shape]
    known = frozenset(word for shape in shapes for dim in shape for word in symbols(dim))
    importer = GraphImporter(
        functions, Hints(known, trusted=True), DeviceRequests(model.configuration)
    )
    try:
        graph = importer.graph(name, body, opsets)
    except MeshwrightError:
        if not importer.hints.used:
            raise
        graph = None
    if graph is None or (importer.hints.stale and importer.hints.used):
        importer = GraphImporter(
            functions, Hints(known, trusted=False), DeviceRequests(model.configuration)
        )
        graph = importer.graph(name, body, opsets)
        warnings.append("the model's value_info contradicts its ops, so its sizes are ignored")
    graph.opsets = dict(sorted(importer.domains.items()))
    return graph, importer.devices


def _count_nodes(
    body: Body, functions: Functions, counts: dict[FunctionKey, int], callers: tuple[object, ...]
) -> int:
    if len(callers) > MAX_NESTING:
        raise MeshwrightError(TOO_DEEP)
    total = len(body.nodes)
    for node in body.nodes:
        for value in node.attributes.values():
            if isinstance(value, Body):
                total += _count_nodes(value, functions, counts, (*callers, None))
        if node.key in callers:
            raise MeshwrightError(f"function {node.key[1]} calls itself", Place(node=node.label))
        if node.key in functions and node.key not in counts:
            inner = functions[node.key].body
            counts[node.key] = _count_nodes(inner, functions, counts, (*callers, node.key))
        total += counts.get(node.key, 0)
    return total


def _metadata(model: ModelProto) -> Metadata:
    return Metadata(
        text(model.producer_name),
        text(model.producer_version),
        text(model.domain),
        model.model_version,
        text(model.doc_string),
        {text(entry.key): text(entry.value) for entry in model.metadata_props},
        text(model.graph.doc_string),
        {text(entry.key): text(entry.value) for entry in model.graph.metadata_props},
    )
