"""What a model file says about itself: versions, opsets and the source's metadata."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Final, cast

from onnx import ModelProto, helper

from ..ir.graph import GraphOp
from .program import Program

_MODEL_FIELDS: Final = (
    "producer_name",
    "producer_version",
    "domain",
    "model_version",
    "doc_string",
)


def model_header(graph: GraphOp, program: Program) -> ModelProto:
    """A model with an empty graph."""
    model = ModelProto(producer_name="meshwright")
    standard = model.opset_import.add(domain="", version=program.opset)
    model.ir_version = helper.find_min_ir_version_for([standard])
    try:
        versions = _mapping(graph.attr("opsets", {}))
        for domain in sorted(program.domains - {""}):
            model.opset_import.add(domain=domain, version=versions.get(domain, 1))
        _restore_metadata(model, _mapping(graph.attr("metadata", {})))
    except (TypeError, ValueError) as error:
        raise graph.error(f"its opsets or metadata do not fit an ONNX model: {error}") from None
    return model


def _mapping(value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise TypeError("expected {key = value, ...}")
    return cast("Mapping[str, Any]", value)


def _restore_metadata(model: ModelProto, metadata: Mapping[str, Any]) -> None:
    for field in _MODEL_FIELDS:
        if field in metadata:
            setattr(model, field, metadata[field])
    for key, value in _mapping(metadata.get("props", {})).items():
        model.metadata_props.add(key=key, value=value)
    if "graph_doc_string" in metadata:
        model.graph.doc_string = metadata["graph_doc_string"]
    for key, value in _mapping(metadata.get("graph_props", {})).items():
        model.graph.metadata_props.add(key=key, value=value)
