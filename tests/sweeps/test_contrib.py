"""onnxruntime's contrib ops against its own CPU kernels, over their operands and attributes."""

import onnx
import pytest
from meshwright.api import MeshwrightError
from meshwright.runtime.model import attributes
from meshwright.runtime.references.quant import matmul_nbits
from meshwright.verify.tensorrt import is_installed
from support import run
from support.draws import CONTRIB, compare, drawn_cases
from support.network import built_results
from support.node_tests import written

VARIED = ("Attention", "GroupQueryAttention", "MatMulNBits", "MultiHeadAttention")


def cases(sweep, kind):
    many, few = (500, 12) if kind in VARIED else (80, 4)
    return drawn_cases(sweep, kind, sweep.sample(range(many), few))


def judge(case, target, folder):
    try:
        path = written(case.model, folder, target)
    except MeshwrightError:
        if target == "onnx":
            raise
        return "refused"
    compare(run(path, case.feeds), case)
    if target == "tensorrt" and is_installed():
        compare(built_results(path, case.feeds), case)
    return "right"


@pytest.mark.parametrize("kind", CONTRIB)
def test_lowering(sweep, kind, tmp_path):
    for case in cases(sweep, kind):
        for target in ("onnx", "tensorrt"):
            with sweep.trying(f"{case.name} for {target}"):
                sweep.count(judge(case, target, tmp_path))
    assert sweep.counts["right"]


def test_the_reference_of_matmul_nbits(sweep):
    for case in cases(sweep, "MatMulNBits"):
        graph = case.model.graph
        values = case.feeds | {w.name: onnx.numpy_helper.to_array(w) for w in graph.initializer}
        with sweep.trying(case.name):
            y = matmul_nbits(attributes(graph.node[0]), *map(values.get, graph.node[0].input))
            compare({"y": y}, case)
            sweep.count("right")
    assert sweep.counts["right"]
