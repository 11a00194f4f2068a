"""An op that is too large for the budget gives the same results in pieces."""

import numpy as np
import pytest
from meshwright.api import MeshwrightError
from support import compile_model

TABLE = "%table = onnx.Constant random(1) : f32[1000, 64]"
CASES = {
    "matmul": f"{TABLE}\n%y = onnx.MatMul %x, %table : f32[B, 64]",
    "gemm_with_bias": """
        %w = onnx.Constant random(1) : f32[67, 1000]
        %bias = onnx.Constant random(2) : f32[67]
        %y = onnx.Gemm %x, %w, %bias {transB = 1, beta = 2.0} : f32[B, 67]""",
    "lookup": f"{TABLE}\n%y = onnx.Gather %table, %ids : f32[6, 64]",
    "tied": f"""{TABLE}
        %rows = onnx.Gather %table, %ids : f32[6, 64]
        %turned = onnx.Transpose %table {{perm = [1, 0]}} : f32[64, 1000]
        %y = onnx.MatMul %rows, %turned : f32[6, 1000]""",
    "read_along_both_axes": f"""{TABLE}
        %bias = onnx.Constant random(2) : f32[1000]
        %h = onnx.MatMul %x, %table : f32[B, 64]
        %y = onnx.Gemm %h, %table, %bias {{transB = 1}} : f32[B, 1000]""",
    "bias_beside_a_cut_contraction": f"""{TABLE}
        %bias = onnx.Constant 100.0 : f32[64]
        %rows = onnx.Gather %table, %ids : f32[6, 64]
        %sum = onnx.Gemm %x, %table, %bias : f32[B, 64]
        %y = onnx.Gemm %rows, %sum {{transB = 1}} : f32[6, B]""",
    "blocks_of_int4": """
        %codes = onnx.Constant random(1) : i4[1000, 96]
        %scales = onnx.Constant random(2) : f32[1000, 3]
        %w = quant.dequantize %codes, %scales {axis = 1, block = 32} : f32[1000, 96]
        %y = onnx.MatMul %x, %w : f32[B, 96]""",
    "half_precision_table": """
        %table = onnx.Constant random(1) : f16[1000, 128]
        %y = onnx.Gather %table, %ids : f16[6, 128]""",
}
FEEDS = {
    "x": np.random.default_rng(0).standard_normal((2, 1000), np.float32),
    "ids": np.array([0, 999, -1, -1000, 500, 499]),
}


def compile_case(name, folder):
    text = f"onnx.graph @g(%x: f32[B, 1000], %ids: i64[6]) {{\n{CASES[name]}\nonnx.return %y }}"
    return compile_model(text, folder, "stream-memory{budget=128KiB shapes=B:2}")


@pytest.mark.parametrize("name", CASES)
def test_pieces_give_the_same_results(tmp_path, name):
    compiled = compile_case(name, tmp_path)
    assert "cut into pieces" in str(compiled.report)
    compiled.check(FEEDS)


@pytest.mark.parametrize("name", ["tied", "read_along_both_axes"])
def test_a_shared_table_is_written_and_counted_once(tmp_path, name):
    compiled = compile_case(name, tmp_path)
    assert 256_000 <= compiled.plan["memory"]["weights"] <= 260_000
    assert compiled.files[0].with_suffix(".onnx.data").stat().st_size < 270_000


@pytest.mark.parametrize("index", [1000, -1001])
def test_an_index_out_of_range_still_fails(tmp_path, index):
    with pytest.raises(MeshwrightError, match="out of"):
        compile_case("lookup", tmp_path).run(FEEDS | {"ids": np.full(6, index)})
