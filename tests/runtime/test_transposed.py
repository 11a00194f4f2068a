"""A weight is not transposed at every run."""

import numpy as np
import onnx
import pytest
from meshwright.runtime import steps
from support import run
from support.plans import collective, write_model, write_plan

W = np.arange(6, dtype=np.float32).reshape(2, 3)
WEIGHT = "<float[2, 3] w = {0, 1, 2, 3, 4, 5}>"


@pytest.fixture
def opened(monkeypatch):
    """The kinds of node in each model that onnxruntime has accepted."""
    kinds, session = [], steps.OrtSession

    def spy(model, *arguments):
        made = session(model, *arguments)
        proto = model if isinstance(model, onnx.ModelProto) else onnx.load(model)
        kinds.append([node.op_type for node in proto.graph.node])
        return made

    monkeypatch.setattr(steps, "OrtSession", spy)
    return kinds


@pytest.mark.parametrize("shape", [(3,), (0, 3), (4, 3), (2, 4, 3)], ids=str)
def test_the_product_reads_the_weight_as_it_is_stored(tmp_path, opened, shape):
    ports = f"(float{list(shape)} x) => (float{[*shape[:-1], 2]} y)"
    text = f"g {ports} {WEIGHT} {{ t = Transpose(w) y = MatMul(x, t) }}"
    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    y = run(write_model(tmp_path / "m.onnx", text), {"x": x})["y"]
    np.testing.assert_array_equal(y, x @ W.T, strict=True)
    assert opened == [["FusedMatMul"]]


def test_other_readers_keep_their_transpose(tmp_path, opened):
    text = f"""g (float[1, 3] x) => (float[1, 3] y, float[3, 2] z) {WEIGHT} {{
        t = Transpose<perm = [1, 0]>(w)
        same = Transpose<perm = [0, 1]>(w)
        a = MatMul(x, t)
        b = MatMul(a, same)
        y = {collective("all_reduce", 2, "sum")}(b)
        z = Neg(t)
    }}"""
    x = np.float32([[1, 2, 3]])
    results = run(write_plan(tmp_path, [text] * 2), {"x": x})
    np.testing.assert_array_equal(results["y"], 2 * x @ W.T @ W)
    np.testing.assert_array_equal(results["z"], -W.T)
    assert opened[0] == ["Transpose", "Transpose", "FusedMatMul", "MatMul"]


def test_a_weight_that_is_a_default_can_still_be_fed(tmp_path):
    text = f"""g (float[1, 3] x, float[2, 3] w) => (float[1, 2] y) {WEIGHT} {{
        t = Transpose(w)
        y = MatMul(x, t)
    }}"""
    x = np.float32([[1, 2, 3]])
    y = run(write_model(tmp_path / "m.onnx", text), {"x": x, "w": -W})["y"]
    np.testing.assert_array_equal(y, x @ -W.T)
