"""Transformer Engine's export ops."""

import json
import subprocess
import sys
from importlib.util import find_spec
from zipfile import ZipFile

import onnx
import pytest
import torch
from meshwright.api import MeshwrightError, load
from support import transformer_engine as te
from support.torch_models import Function, assert_matches, check, randn, saved

X = randn(2, 8, 128)
TENSORRT_OPS = {
    "fixed": {"TRT_FP8QuantizeLinear", "TRT_FP8DequantizeLinear"},
    "current": {"TRT_FP8QuantizeLinear", "TRT_FP8DequantizeLinear"},
    "mxfp8": {"TRT_MXFP8DynamicQuantize", "TRT_MXFP8DequantizeLinear"},
}


@pytest.mark.parametrize("recipe", te.RECIPES)
def test_a_round_trip_matches(recipe, tmp_path):
    quantize, dequantize = te.RECIPES[recipe]
    x = X * torch.logspace(-3, 1, 128)
    check(lambda x: dequantize(*quantize(x)), x, folder=tmp_path, tolerance=1e-6)
    check(lambda q, scale: dequantize(q, scale), *quantize(x), folder=tmp_path, tolerance=1e-6)


def test_the_command_verifies_without_the_library(tmp_path):
    path = saved(te.Block("mxfp8").eval(), (X,), tmp_path)
    flags = ["--pass=tp-shard", "--verify", "-o", tmp_path / "m.onnx"]
    command = [sys.executable, "-m", "meshwright.api.opt_tool", path, *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "torch lacks tex.layernorm" in done.stderr


def test_versions_2_6_and_2_7_dequantize_by_the_multiplier(tmp_path):
    """One process cannot define both schemas, so an archive is edited to hold the older."""
    module = Function(lambda x: te.fp8_dequantize(te.fp8_quantize(x, 48.0), torch.tensor([1 / 48])))
    path = tmp_path / "old.pt2"
    with ZipFile(saved(module, (X,), tmp_path)) as new, ZipFile(path, "w") as old:
        for name in new.namelist():
            data = new.read(name)
            if name.endswith("models/model.json"):
                program = json.loads(data)
                arguments = program["graph_module"]["graph"]["nodes"][-1]["inputs"]
                arguments[1] |= {"name": "scale", "arg": {"as_float": 48.0}}
                data = json.dumps(program)
            old.writestr(name, data)
    assert_matches(load(path), module, (X,), tmp_path)


def test_fp8_data_is_not_mistaken_for_integers():
    with pytest.raises(MeshwrightError, match="labelled uint8"):
        load(Function(lambda x: te.fp8_quantize(x, 2.0).float()), (X,))


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("recipe", te.RECIPES)
def test_a_block_is_sharded_and_built(recipe, stored, tmp_path):
    block = te.Block(recipe, stored).eval()
    model = load(saved(block, (X,), tmp_path))
    model.run("tp-shard", ranks=2)
    assert model.text().count("collective.all_reduce") >= 2
    # A different order of summation can move a value across one of FP8's rounding boundaries.
    assert_matches(model, block, (X,), tmp_path, 1e-2)
    model.save(tmp_path / "m.onnx", target="tensorrt")
    rank = onnx.load(tmp_path / "m_tp2_rank0.onnx")
    assert TENSORRT_OPS[recipe] <= {node.op_type for node in rank.graph.node}
    [qkv] = (weight for weight in rank.graph.initializer if weight.dims == [192, 128])
    is_narrow = qkv.data_type == onnx.TensorProto.FLOAT8E4M3FN
    assert is_narrow == (stored or recipe != "fixed")
    if find_spec("tensorrt_rtx_bindings") is None:
        pytest.skip("TensorRT-RTX is not installed")
    checked = model.verify(tmp_path / "m.plan.json", target="tensorrt", inputs={"x": X.numpy()})
    assert "built" in checked.notes[-1]
