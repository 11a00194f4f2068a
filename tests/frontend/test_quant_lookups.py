"""onnxruntime's quantized ops that read through indices: embeddings, and GPTQ's reordered rows."""

import ml_dtypes
import numpy as np
import pytest
from meshwright.api import load
from support.compiling import compile_model
from support.onnx_models import onnx_model
from support.quantized import nbits_weights

TARGETS = pytest.mark.parametrize("target", ["onnx", "tensorrt"])


@TARGETS
@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(
    ("dtype", "bits"), [(np.uint8, 4), (np.uint8, 8), (ml_dtypes.int4, 4), (ml_dtypes.uint4, 4)]
)
def test_a_quantized_embedding_is_typed_divided_and_lowered(
    dtype, bits, has_zeros, target, tmp_path
):
    generator, per_byte = np.random.default_rng(0), 8 // bits if dtype is np.uint8 else 1

    def codes(columns):
        limits = ml_dtypes.iinfo(dtype)
        shape = (97, columns // per_byte)
        return generator.integers(limits.min, limits.max + 1, shape).astype(dtype)

    stored = {"q": codes(64), "scales": (97, 2)} | ({"zeros": codes(2)} if has_zeros else {})
    graph = f"""(int64[B, S] ids) => (float[B, S, 64] y) {{
      x = com.microsoft.GatherBlockQuantized<bits = {bits}, block_size = 32>(
          q, ids, scales{", zeros" * has_zeros})
      h = MatMul(x, up)
      r = Relu(h)
      y = MatMul(r, down)
    }}"""
    model = onnx_model(graph, **stored, up=(64, 32), down=(32, 64))
    compiled = compile_model(model, tmp_path, "tp-shard", target=target)
    assert "1 embedding by vocabulary" in str(compiled.report)
    assert compiled.count("GatherBlockQuantized") == (target == "onnx")
    compiled.check({"ids": np.array([[0, 47, 48, 49, 96, -1]])})


@TARGETS
@pytest.mark.parametrize("zeros", [None, "float", "middle"])
@pytest.mark.parametrize("shuffles", [(False, False), (True, False), (True, True)])
def test_gptq_group_indices(shuffles, zeros, target, tmp_path):
    stored, nodes = {}, ""
    for name, x, y, shuffled in zip("ab", "xr", "hy", shuffles, strict=True):
        groups = np.arange(128, dtype=np.int32) // 32
        stored[f"{name}g"] = np.random.default_rng(0).permutation(groups) if shuffled else groups
        own = nbits_weights(128, 128, 4, zeros)[0]
        if zeros == "middle":
            own["zeros"] = np.full((128, 2), 0x88, np.uint8)
        stored |= {name + k: v for k, v in own.items()}
        nodes += f""" {y} = com.microsoft.MatMulNBits<K = 128, N = 128, block_size = 32>(
            {x}, {name}q, {name}scales, {f"{name}zeros" if zeros else '""'}, {name}g)"""
    model = onnx_model(f"(float[M, 128] x) => (float[M, 128] y) {{{nodes} r = Relu(h)}}", **stored)
    compiled = compile_model(model, tmp_path, "tp-shard", target=target)
    assert ("1 block of" in str(compiled.report)) != shuffles[1]
    compiled.check(M=3)
    text = compiled.model.save(tmp_path / "m.mlir")
    load(text).save(tmp_path / "again" / "m.onnx")


def test_gptq_with_packed_zero_points_is_left_to_onnxruntime_and_lowered_for_tensorrt(tmp_path):
    stored, weight = nbits_weights(128, 8)
    graph = """(float[M, 128] x) => (float[M, 8] y) {
      y = com.microsoft.MatMulNBits<K = 128, N = 8, block_size = 32>(x, q, scales, zeros, g)
    }"""
    model = onnx_model(graph, **stored, g=np.arange(128, dtype=np.int32) // 32)
    compile_model(model, tmp_path).check()
    found = compile_model(model, tmp_path, target="tensorrt").run({"x": np.eye(128, dtype="f")})
    np.testing.assert_allclose(found["y"], weight, atol=1e-6)
