"""Ranks that run a node at a time give the results of those that hold their weights."""

import numpy as np
import onnx
import pytest
from meshwright.api import Runner
from meshwright.runtime import on_demand
from meshwright.runtime.on_demand import OnDemand
from support import assert_close, compile_model, export
from support.plans import write_model


def watched(path, *feeds):
    seen = []
    asked = OnDemand(watcher=lambda rank, names, values: seen.extend(names))
    with Runner(path, on_demand=asked) as runner:
        return [runner.run(each) for each in feeds], seen


def test_a_divided_decoder_runs_and_reports_its_progress(tmp_path):
    llama, counts = export("llama", cache=True), []
    compiled = compile_model(llama.path, tmp_path, "tp-shard")
    with Runner(compiled.path, on_demand=OnDemand(lambda *each: counts.append(each))) as runner:
        assert_close(runner.run(llama.feeds()), compiled.run(llama.feeds()))
    assert counts == sorted(counts) and counts[0][0] < counts[-1][0] == counts[-1][1]


@pytest.mark.parametrize(
    "body",
    ["y = Gemm<transB = 1>(x, w)", "t = Transpose(w) y = MatMul(x, t)"],
)
def test_a_large_matrix_is_read_in_pieces(tmp_path, monkeypatch, body):
    monkeypatch.setattr(on_demand, "PIECE_BYTES", 1000)
    path = write_model(tmp_path / "m.onnx", f"g (float[3, 8] x) => (float[3, 100] y) {{ {body} }}")
    w, x = np.random.default_rng(0).random((100, 8), np.float32), np.eye(3, 8, dtype=np.float32)
    model = onnx.load(path)
    model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    onnx.save(model, path, save_as_external_data=True)
    boxes, read = [], on_demand.File.read
    monkeypatch.setattr(on_demand.File, "read", lambda f, box: boxes.append(box) or read(f, box))
    [results], _ = watched(path, {"x": x})
    assert np.array_equal(results["y"], x @ w.T) and len(boxes) == 4


def test_a_converted_weight_is_made_just_before_each_reader(tmp_path):
    text = """g (float[2] x) => (float[2] y) <float[2] w = {1, 2}> {
        early = Neg(w)  a = Add(x, early)  b = Abs(a)  y = Mul(b, early)
    }"""
    [results], seen = watched(write_model(tmp_path / "m.onnx", text), {"x": np.float32([3, 1])})
    assert results["y"].tolist() == [-2, -2] and seen == ["x", "a", "b", "y"]


def test_the_branch_that_an_input_chooses_is_seen_into(tmp_path):
    text = """g (bool c, float[2] x) => (float[2] y) {
        y = If(c) <then_branch = t () => (float[2] b) { a = Neg(x)  b = Relu(a) },
                   else_branch = e () => (float[2] b) { other = Abs(x)  b = Neg(other) }>
    }"""
    feeds = ({"c": np.array(c), "x": np.float32([-1, 2])} for c in (True, False))
    results, seen = watched(write_model(tmp_path / "m.onnx", text), *feeds)
    assert [each["y"].tolist() for each in results] == [[1, 0], [-1, -2]]
    assert {"a", "other"} <= set(seen)
