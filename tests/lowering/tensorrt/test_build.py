import sys

import numpy as np
import pytest
from meshwright.api import MeshwrightError, load, parse
from meshwright.runtime.plan import Plan
from meshwright.verify import tensorrt
from support import export
from support.plans import write_model
from support.tensorrt import needs_tensorrt

NEGATION = "onnx.graph @g(%x: f32[N]) { %y = onnx.Neg %x : f32[N] onnx.return %y }"


@needs_tensorrt
@pytest.mark.parametrize(
    "pipeline",
    ["fuse-attention,fuse-gqa,tp-shard{sequence}", "cp-shard{balance}", "cp-shard{cache}"],
)
def test_a_sharded_decoder_builds(pipeline):
    model = load(export("llama", cache=True).path)
    model.run(pipeline, ranks=2)
    assert "TensorRT-RTX built every rank" in str(model.verify(target="tensorrt"))


@needs_tensorrt
def test_collectives_of_every_type_build_on_a_mesh():
    model = parse("""
    onnx.graph @g(%x: u8[B, 4], %m: bool[B, 4, 6]) attributes {mesh = {tp = 2, cp = 2}} {
      %y = collective.all_gather %x {over = "tp", axis = 1} : u8[B, 8]
      %z = collective.all_to_all %m {over = "cp", split_axis = 1, concat_axis = 2} : bool[B, 2, 12]
      onnx.return %y, %z
    }""")
    assert "built every rank" in str(model.verify(target="tensorrt"))


@needs_tensorrt
def test_multi_device_attention_is_only_parsed():
    model = parse("""
    onnx.graph @g(%q: f16[1, 2, S, 64], %k: f16[1, 2, S, 64], %v: f16[1, 2, S, 64])
        attributes {mesh = {cp = 2}} {
      %y = onnx.custom "trt::Attention" %q, %k, %v {nb_rank = 2} : f16[1, 2, S, 64]
      onnx.return %y
    }""")
    assert "parsed every rank" in str(model.verify(target="tensorrt"))


@needs_tensorrt
def test_a_refusal_names_the_file_and_the_op(tmp_path):
    path = write_model(tmp_path / "m.onnx", "g (float[2, 2] x) => (float y) { y = Det(x) }")
    with pytest.raises(MeshwrightError, match=r"TensorRT refuses m\.onnx: .*Det"):
        tensorrt.check_builds(Plan.read(path), [{"x": np.eye(2)}])


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_a_crash_of_the_builder_is_reported(tmp_path, monkeypatch):
    (tmp_path / "builder.py").write_text("import os; os.kill(os.getpid(), 9)")
    monkeypatch.setattr(tensorrt.tensorrt_builder, "__file__", str(tmp_path / "builder.py"))
    monkeypatch.setattr(tensorrt, "is_installed", lambda: True)
    with pytest.raises(MeshwrightError, match="the builder crashed with signal 9"):
        parse(NEGATION).verify(target="tensorrt")


def test_without_the_extra_it_says_what_it_skipped(monkeypatch):
    monkeypatch.setattr(tensorrt, "is_installed", lambda: False)
    assert "skipped the TensorRT build" in str(parse(NEGATION).verify(target="tensorrt"))
