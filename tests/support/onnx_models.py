"""Small ONNX models written in ONNX's own text form."""

import numpy as np
import onnx
from meshwright.frontend.onnx import import_onnx
from meshwright.ir.graph import graphs
from meshwright.ir.verifier import verify


def onnx_model(graph, opset=21, **weights):
    """`graph` is `(inputs) => (outputs) { nodes }`. A weight is an array, or a shape for noise."""
    domains = ", ".join(f'"{name}": 1' for name in ("com.microsoft", "trt", "trt_edgellm", "local"))
    header = f'<ir_version: 10, opset_import: ["": {opset}, {domains}]>'
    model = onnx.parser.parse_model(f"{header} main {graph}")
    generator = np.random.default_rng(0)
    for name, value in weights.items():
        if isinstance(value, tuple):
            value = (generator.standard_normal(value) / np.sqrt(value[0])).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model


def saved(model, folder, name="model.onnx"):
    (folder / name).write_bytes(model.SerializeToString())
    return folder / name


def imported(model, folder, **options):
    """The verified graph of a ModelProto."""
    module = import_onnx(saved(model, folder), **options)
    verify(module)
    return graphs(module)[0]
