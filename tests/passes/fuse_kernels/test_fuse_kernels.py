from collections import Counter
from pathlib import Path

import onnx
import pytest
from meshwright.api import load
from support import compile_model
from support.checkpoints import save

FORMS = (Path(__file__).parents[2] / "lit/fuse-kernels/forms.mlir").read_text().split("// -----")


@pytest.mark.parametrize("text", FORMS, ids=lambda text: text.split("@")[1].split()[0])
def test_each_form_keeps_its_results(tmp_path, text):
    tolerance = 2e-3 if "f16" in text else 1e-5
    compile_model(text, tmp_path, "fuse-kernels").check(tolerance=tolerance, B=2, S=3, P=4)


@pytest.mark.parametrize(
    ("pipeline", "fused"),
    [("", True), ("fuse-kernels{skip}", False), ("stream-memory{budget=1MiB}", False)],
)
def test_lowering_fuses_a_checkpoint(tmp_path, pipeline, fused):
    save("llama", tmp_path / "checkpoint")
    model = load(tmp_path / "checkpoint", dtype="bf16")
    model.run(pipeline)
    model.save(tmp_path / "m.onnx")
    graph = onnx.load(tmp_path / "m.onnx", load_external_data=False).graph
    counts = Counter(node.op_type for node in graph.node)
    found = [counts[kind] for kind in ("RMSNormalization", "RotaryEmbedding", "Gemm", "MatMul")]
    assert found == ([5, 4, 5, 4] if fused else [0, 0, 0, 15])
