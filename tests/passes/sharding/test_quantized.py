"""tp-shard on quantized models: blocks stay whole, and whole-tensor scales are reduced."""

import numpy as np
import pytest
from meshwright.api import Runner
from meshwright.verify import tensorrt
from onnx import numpy_helper
from support.compiling import assert_close, compile_model, run
from support.exports import export
from support.onnx_models import onnx_model
from support.quantized import nbits_weights

FORMATS = ["int8", "int4", "fp8", "mxfp8", "nvfp4"]


def stored(rank):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in rank.graph.initializer}


def assert_builds(compiled, feeds):
    if not tensorrt.is_installed():
        pytest.skip("the numbers match; building needs meshwright[tensorrt]")
    assert tensorrt.build(compiled.files[-1], [feeds]) == []


@pytest.mark.parametrize("target", ["onnx", "tensorrt"])
@pytest.mark.parametrize(("inner", "parts"), [(96, [64, 32]), (112, [64, 48])])
def test_int4_is_cut_between_blocks(inner, parts, target, tmp_path):
    weights, _ = nbits_weights(inner, 8)
    model = onnx_model(
        f"""(float[M, 8] x) => (float[M, 8] y) {{
          h = MatMul(x, up)
          a = Relu(h)
          y = com.microsoft.MatMulNBits<K = {inner}, N = 8, block_size = 32>(a, q, scales, zeros)
        }}""",
        up=(8, inner),
        **weights,
    )
    compiled = compile_model(model, tmp_path, "tp-shard", ranks=2, target=target)
    compiled.check(M=5)
    ranks = [stored(rank) for rank in compiled.ranks]
    assert [rank["up"].shape[1] for rank in ranks] == parts
    if target == "tensorrt":
        assert [rank["q"].shape for rank in ranks] == [(part, 8) for part in parts]
        assert_builds(compiled, {"x": np.ones((5, 8), np.float32)})
        return
    assert compiled.count("MatMulNBits") == 1
    for name in ("q", "scales"):
        assert ranks[0][name].tolist() == weights[name][:, :2].tolist()
        assert ranks[1][name].tolist() == weights[name][:, 2:].tolist()


@pytest.mark.parametrize("target", ["onnx", "tensorrt"])
def test_every_rank_has_exactly_the_unsharded_dynamic_scale(target, tmp_path):
    generator = np.random.default_rng(0)
    model = onnx_model(
        """(float[M, 16] x) => (float[M, 16] y, float s, uint8 z) {
          xq, xs, xz = DynamicQuantizeLinear(x)
          sums = MatMulInteger(xq, up, xz)
          wide = Cast<to = 1>(sums)
          h = Mul(wide, xs)
          hq, s, z = DynamicQuantizeLinear(h)
          total = MatMulInteger(hq, down, z)
          out = Cast<to = 1>(total)
          y = Mul(out, s)
        }""",
        up=generator.integers(-127, 128, (16, 64), np.int8),
        down=generator.integers(-127, 128, (64, 16), np.int8),
    )
    compiled = compile_model(model, tmp_path, "tp-shard", ranks=4, target=target)
    assert stored(compiled.ranks[3])["down"].shape == (16, 16)
    assert compiled.count("DynamicQuantizeLinear") == (target == "onnx")
    feeds = {"x": generator.standard_normal((5, 16)).astype(np.float32)}
    with Runner(compiled.path, use_mpi=False) as runner:
        for results in runner.run_ranks(feeds).values():
            assert_close(results, run(compiled.reference, feeds), tolerance=0)


@pytest.mark.parametrize("name", FORMATS)
def test_quantize_and_tp_shard_commute(name, tmp_path):
    llama, quantize = export("llama"), f"quantize{{format={name}}}"
    whole = compile_model(llama, tmp_path, quantize)
    expected = whole.run(llama.feeds())
    for pipeline in (f"tp-shard,{quantize}", f"{quantize},tp-shard"):
        compiled = compile_model(llama, tmp_path, pipeline, ranks=2)
        assert_close(compiled.run(llama.feeds()), expected, 1e-4)
        sizes = [sum(a.size for a in stored(c.ranks[0]).values()) for c in (compiled, whole)]
        assert sizes[0] < 0.62 * sizes[1]


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_builds_in_tensorrt(name, tmp_path):
    llama, quantize = export("llama"), f"quantize{{format={name}}}"
    compiled = compile_model(llama, tmp_path, f"{quantize},tp-shard", ranks=2, target="tensorrt")
    expected = compile_model(llama, tmp_path, quantize).run(llama.feeds())
    assert_close(compiled.run(llama.feeds()), expected, 1e-4)
    assert_builds(compiled, llama.feeds())


@pytest.mark.parametrize("name", FORMATS)
def test_dynamic_activations_round_as_they_do_unsharded(name, tmp_path):
    model = onnx_model(
        """(float[M, 32] x) => (float[M, 32] y) {
          h = MatMul(x, up)
          a = Relu(h)
          y = MatMul(a, down)
        }""",
        up=(32, 128),
        down=(128, 32),
    )
    quantize = f"quantize{{format={name} activations=dynamic}}"
    feeds = {"x": np.random.default_rng(0).standard_normal((5, 32)).astype(np.float32)}
    compiled = compile_model(model, tmp_path, f"{quantize},tp-shard", ranks=2, target="tensorrt")
    assert_close(compiled.run(feeds), compile_model(model, tmp_path, quantize).run(feeds))
    assert compiled.count("DistCollective") == (1 if name == "mxfp8" else 2)
    assert_builds(compiled, feeds)
