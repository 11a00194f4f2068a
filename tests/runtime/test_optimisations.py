"""By default onnxruntime's optimisers run, but only those that keep results."""

import numpy as np
import onnx
import pytest
from meshwright.api import Runner
from meshwright.runtime import buffers, rank
from meshwright.runtime.backend import HostBackend
from support import compile_model, run
from support.compiling import assert_close
from support.plans import write_model

TRANSPOSING = """g (float[1, 3] x) => (float[1, 2] y) <float[2, 3] w = {0, 1, 2, 3, 4, 5}> {
    t = Transpose(w)
    y = MatMul(x, t)
}"""


@pytest.mark.parametrize(
    ("options", "room", "expected"),
    [
        ({}, 0.6, None),
        ({}, 0, False),
        ({"prepack": False}, 0.6, False),
        ({"optimize": True}, 0, True),
    ],
)
def test_weights_are_folded_where_copies_fit(tmp_path, monkeypatch, options, room, expected):
    seen, open_ = [], HostBackend.open
    monkeypatch.setattr(HostBackend, "open", lambda *a: seen.append(a[-1].optimize) or open_(*a))
    monkeypatch.setattr(rank, "_ROOM", room)
    with Runner(write_model(tmp_path / "m.onnx", TRANSPOSING), **options) as runner:
        assert runner.run({"x": np.float32([[1, 2, 3]])})["y"].tolist() == [[8, 26]]
    assert seen == [expected]


@pytest.mark.parametrize("form", ["int4", "int8", "int8 activations=dynamic"])
def test_quantized_models_round_as_written(tmp_path, form):
    text = """onnx.graph @main(%x: f32[4, 128]) {
      %w = onnx.Constant random(1) : f32[128, 64]
      %y = onnx.MatMul %x, %w : f32[4, 64]
      onnx.return %y
    }"""
    path = compile_model(text, tmp_path, f"quantize{{format={form}}}").path
    feeds = {"x": np.random.default_rng(0).standard_normal((4, 128), np.float32)}
    with Runner(path, threads=1) as runner:
        np.testing.assert_array_equal(runner.run(feeds)["y"], run(path, feeds)["y"])


@pytest.mark.parametrize(("text", "is_limited"), [("1000\n", True), ("max\n", False)])
def test_a_containers_limit_counts(tmp_path, monkeypatch, text, is_limited):
    (tmp_path / "memory.max").write_text(text)
    monkeypatch.setattr(buffers, "_CONTAINER_LIMIT", tmp_path / "memory.max")
    assert (buffers.usable_memory() == 1000) == is_limited


def test_zeros_that_pad_a_pool_count(tmp_path):
    text = """g (float[1, 1, 2] x) => (float[1, 1, 3] y) <int64[6] pads = {0, 0, 1, 0, 0, 1}> {
        padded = Pad(x, pads)
        y = MaxPool<kernel_shape = [2]>(padded)
    }"""
    with Runner(write_model(tmp_path / "m.onnx", text)) as runner:
        assert runner.run({"x": np.float32([[[-1, -2]]])})["y"].tolist() == [[[0, -1, 0]]]


CUBE = "(float[4, 4, 4] x) => (float[4, 4, 4] y) <float e = {0.01}, float[4] w = {1, 2, 3, 4}"
NEAR_MISSES = {
    "integer reciprocal": """(int64[4] x) => (int64[4] y) <int64 one = {1}> {
        r = Div(one, x) c = Mul(x, x) y = Mul(r, c) }""",
    "indices from the end": """(float[6] x, int64 n) => (float[N] y)
        <int64 a = {-3}, int64 b = {1}> {
        i = Range(a, n, b) y = Gather(x, i) }""",
    "fourth power": f"""{CUBE}, float p = {{4}}> {{
        m = ReduceMean<axes = [-1]>(x) d = Sub(x, m) q = Pow(d, p) v = ReduceMean<axes = [-1]>(q)
        a = Add(v, e) s = Sqrt(a) n = Div(d, s) z = Mul(n, w) y = Add(z, w) }}""",
    "dropped axis": f"""{CUBE}, float p = {{2}}> {{
        q = Pow(x, p) v = ReduceMean<axes = [-1], keepdims = 0>(q)
        a = Add(v, e) s = Sqrt(a) n = Div(x, s) y = Mul(n, w) }}""",
    "norm of two axes": f"""{CUBE}> {{
        c = Cos(x) a = Add(x, c) y = LayerNormalization<axis = 1>(a, w, w) }}""",
    "matrix and vector": """(float[4, 4] x, float[4] v) => (float[4] y) {
        t = Transpose(x) y = MatMul(t, v) }""",
}


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_what_only_resembles_a_fused_op_keeps_its_results(tmp_path, case):
    header = '<ir_version: 9, opset_import: ["" : 17]> g '
    onnx.save(onnx.parser.parse_model(header + NEAR_MISSES[case]), path := tmp_path / "m.onnx")
    draw = np.random.default_rng(0).uniform
    with Runner(path, threads=1) as runner:
        ports = runner.inputs.items()
        feeds = {name: draw(2, 6, port.shape).astype(port.dtype.numpy) for name, port in ports}
        assert_close(runner.run(feeds), run(path, feeds))
