"""A failed verification finds the pass and the value, and leaves a reproducer."""

import shlex
import tempfile
from pathlib import Path

import pytest
from support import opt_tool

MODEL = """onnx.graph @main(%x: f32[B, 8]) {
  %up = onnx.Constant random(1) : f32[8, 16]
  %down = onnx.Constant random(2) : f32[16, 8]
  %h = onnx.MatMul %x, %up : f32[B, 16]
  %a = onnx.Relu %h : f32[B, 16]
  %sum = onnx.MatMul %a, %down : f32[B, 8]
  %squashed = onnx.Tanh %sum : f32[B, 8]
  %y = onnx.Neg %squashed : f32[B, 8]
  onnx.return %y
}"""
# It can fire only once tp-shard has made an all-reduce.
WRONG = """rule wrong {
  total = collective.all_reduce(x, **attrs);
  y = Tanh(total);
  =>
  y = Sigmoid(total);
}"""


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def reproduce(message):
    script = Path(shlex.split(message.partition("reproducer: ")[2].splitlines()[0])[1])
    return opt_tool(*shlex.split(script.read_text().splitlines()[-1])[1:])


def test_the_first_pass_and_value_are_named(tmp_path):
    (tmp_path / "wrong.rules").write_text(WRONG)
    flags = ["--pass=tp-shard", "--rules", tmp_path / "wrong.rules", "--verify"]
    status, _, err = opt_tool(*flags, "-o", tmp_path / "out" / "m.onnx", stdin=MODEL)
    assert status == 1 and not list(tmp_path.glob("out/*"))
    assert "first pass that diverges: rules" in err
    assert "first value that diverges: squashed (Sigmoid, error" in err
    again = reproduce(err)
    assert again.status == 1 and "first value that diverges: squashed" in again.err


def test_a_lossy_pass_is_found_among_exact_ones():
    flags = ["--pass=canonicalize,quantize{format=int8},tp-shard", "--verify", "--tolerance=1e-5"]
    status, _, err = opt_tool(*flags, stdin=MODEL)
    assert status == 1 and "first pass that diverges: quantize" in err
    assert "first value that diverges: " in err
    assert reproduce(err).status == 1


def test_a_wide_lossy_tolerance_does_not_hide_a_later_fault(tmp_path):
    flags = ["--pass=quantize{format=int8},tp-shard", "--verify"]
    assert "against the model as quantize left it: largest" in opt_tool(*flags, stdin=MODEL).err
    (tmp_path / "slight.rules").write_text(WRONG.replace("Sigmoid", "Softsign"))
    status, _, err = opt_tool(
        *flags, "--tolerance=0.9", "--rules", tmp_path / "slight.rules", stdin=MODEL
    )
    assert status == 1 and "which it should equal" in err
