"""By default onnxruntime's optimisers run, but only those that keep results."""

import numpy as np
import pytest
from meshwright.api import Runner
from meshwright.runtime import rank
from meshwright.runtime.backend import HostBackend
from support import compile_model, run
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


def test_zeros_that_pad_a_pool_count(tmp_path):
    text = """g (float[1, 1, 2] x) => (float[1, 1, 3] y) <int64[6] pads = {0, 0, 1, 0, 0, 1}> {
        padded = Pad(x, pads)
        y = MaxPool<kernel_shape = [2]>(padded)
    }"""
    with Runner(write_model(tmp_path / "m.onnx", text)) as runner:
        assert runner.run({"x": np.float32([[[-1, -2]]])})["y"].tolist() == [[[0, -1, 0]]]
