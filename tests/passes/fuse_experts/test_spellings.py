"""Every spelling of routed experts becomes routed matmuls, and what only looks like one stays."""

import numpy as np
import pytest
from support import compile_model
from support.experts import SPELLINGS, block, dense, masked_loop, mixture, routings
from support.ir import kinds
from support.onnx_models import onnx_model

ROUTED = "tensor.routed_matmul"


def fused(model, folder, *sizes):
    compiled = compile_model(model, folder, "fuse-experts")
    for feeds in routings(*sizes):
        compiled.check(feeds)
    return compiled


@pytest.mark.parametrize("choices", [1, 2])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spelling_becomes_two_routed_matmuls(spelling, choices, tmp_path):
    found = kinds(fused(mixture(spelling, 5, choices), tmp_path, 5, choices).model)
    assert (found[ROUTED], found["TopK"]) == (2, 1)
    assert not {"MatMul", "Gemm", "NonZero", "Split", "ScatterND"} & found.keys()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Transpose(gates)", "Transpose(probabilities)"),
        ("zeros = Expand(zero, sizes)", "zeros = Identity(scores)"),
        ("terms = Mul(out, s)", "part = Mul(m, s)  terms = Add(part, b2)"),
        ("h = Tanh(c)", "h = Softmax<axis = 0>(c)"),
        ("h = Tanh(c)", "h = Softmax<axis = 1>(c)"),
    ],
    ids=[
        "all scores count",
        "the rest is not 0",
        "a bias after the mask",
        "experts mix",
        "tokens mix",
    ],
)
def test_a_product_that_needs_every_expert_stays(old, new, tmp_path):
    assert old in dense(5)
    found = kinds(fused(block(dense(5).replace(old, new)), tmp_path).model)
    assert found["MatMul"] >= 1
    assert found[ROUTED] == 2 - found["MatMul"]


def test_experts_whose_results_are_also_returned_stay_with_a_remark(tmp_path):
    compiled = fused(block(dense(5), outputs=", float[5, T, 16] out"), tmp_path)
    assert ROUTED not in kinds(compiled.model)
    assert "other ops read their results" in compiled.report.diagnostics[0].message


@pytest.mark.parametrize("spelling", [dense, masked_loop])
def test_an_expert_that_a_token_names_twice_counts_as_in_the_source(spelling, tmp_path):
    body = spelling(5).replace("chosen", "twice").replace("shares", "even")
    body = f"twice = Div(chosen, three)  even = Div(shares, shares)  {body}"
    assert kinds(fused(block(body, three=np.array(3)), tmp_path).model)[ROUTED] == 2


@pytest.mark.parametrize("pipeline", ["fuse-experts", "ep-shard", "tp-shard"])
@pytest.mark.parametrize(
    "gates",
    [
        "kept = GreaterOrEqual(probabilities, least)  gates = Where(kept, probabilities, zero)",
        "lost = Greater(least, probabilities)  gates = Where(lost, zero, probabilities)",
    ],
    ids=["kept", "lost"],
)
def test_a_threshold_keeps_all_experts_that_tie(gates, pipeline, tmp_path):
    body = dense(5).replace("gates = ScatterElements<axis = 1>(zeros, chosen, shares)", gates)
    compiled = compile_model(block(f"least = ReduceMin(shares, axis1) {body}"), tmp_path, pipeline)
    assert kinds(compiled.model)[ROUTED] == 2
    compiled.check(feeds := next(routings()))
    feeds["scores"][2] = 0
    compiled.check(feeds)


def test_gathered_weights_keep_negative_indices(tmp_path):
    graph = """(float[T, 1, 8] x, int64[T] chosen) => (float[T, 1, 4] y) {
        matrices = Gather(w, chosen)  y = MatMul(x, matrices) }"""
    compiled = compile_model(onnx_model(graph, w=(3, 8, 4)), tmp_path, "fuse-experts")
    assert kinds(compiled.model)[ROUTED] == 1
    x = np.random.default_rng(0).standard_normal((4, 1, 8), np.float32)
    compiled.check({"x": x, "chosen": np.array([-1, 0, -3, 2])})


def test_stacked_experts_that_are_not_alike_stay(tmp_path):
    text = """onnx.graph @main(%x: f32[T, 8], %scores: f32[T, 2]) {
      %w = onnx.Constant random(1) : f32[8, 8]
      %one = onnx.Constant [1] : i64[1]
      %zero = onnx.Constant 0.0 : f32[]
      %sizes = onnx.Shape %scores : i64[2]
      %best, %chosen = onnx.TopK %scores, %one : f32[T, 1], i64[T, 1]
      %zeros = onnx.Expand %zero, %sizes : f32[T, 2]
      %gates = onnx.ScatterElements %zeros, %chosen, %best {axis = 1} : f32[T, 2]
      %first = onnx.MatMul %x, %w : f32[T, 8]
      %a = onnx.Unsqueeze %first, %one : f32[T, 1, 8]
      %b = onnx.Unsqueeze %x, %one : f32[T, 1, 8]
      %both = onnx.Concat %a, %b {axis = 1} : f32[T, 2, 8]
      %shares = onnx.Reshape %gates : f32[T, 2, 1]
      %terms = onnx.Mul %both, %shares : f32[T, 2, 8]
      %y = onnx.ReduceSum %terms, %one {keepdims = 0} : f32[T, 8]
      onnx.return %y
    }"""
    compiled = compile_model(text, tmp_path, "fuse-experts")
    compiled.check(T=5)
    assert ROUTED not in kinds(compiled.model)
