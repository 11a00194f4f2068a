"""What a model file says about itself: versions, opsets and the source's metadata."""

from __future__ import annotations

from onnx import ModelProto, helper

from ..base.marks import MARK_KEY
from ..base.strings import writable
from ..ir.graph import GraphOp, Metadata
from .program import OnnxProgram


def model_header(graph: GraphOp, program: OnnxProgram) -> ModelProto:
    """A model with an empty graph."""
    model = ModelProto(producer_name="meshwright")
    standard = model.opset_import.add(domain="", version=program.opset)
    model.ir_version = helper.find_min_ir_version_for([standard])
    if program.devices is not None:
        program.devices.declare(model)
    try:
        for domain in sorted(program.domains - {""}):
            model.opset_import.add(domain=domain, version=graph.opsets.get(domain, 1))
        _restore_metadata(model, graph.metadata)
    except ValueError as error:
        raise graph.error(f"its opsets or metadata do not fit an ONNX model: {error}") from None
    return model


def _restore_metadata(model: ModelProto, metadata: Metadata) -> None:
    for field in ("producer_name", "producer_version", "domain", "model_version", "doc_string"):
        if value := getattr(metadata, field):
            setattr(model, field, writable(value) if isinstance(value, str) else value)
    for key, value in metadata.props.items():
        if key != MARK_KEY:  # The source was a rank of another plan.
            model.metadata_props.add(key=writable(key), value=writable(value))
    if metadata.graph_doc_string:
        model.graph.doc_string = writable(metadata.graph_doc_string)
    for key, value in metadata.graph_props.items():
        model.graph.metadata_props.add(key=writable(key), value=writable(value))
