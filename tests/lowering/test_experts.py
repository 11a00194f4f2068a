"""A routed matmul multiplies each row by its expert's matrix alone, on both targets."""

import numpy as np
import pytest
from meshwright.base.dtypes import DType
from meshwright.runtime.model import all_nodes
from meshwright.runtime.widening import widen
from meshwright.verify.tensorrt import build
from support import assert_close, compile_model
from support.blocks import Net
from support.experts import mixture, routings
from support.ir import mixture_of_experts
from support.tensorrt import needs_tensorrt

ROUTINGS = [[2, 0, 2, 1, 0, 2], [1, 1, 1], [-1, 3, 0, 7], [5], []]


def routed(stack):
    net = Net(x=(DType.of(stack.dtype), ["R", 32]), experts=(DType.I32, ["R"]))
    return net.text(y=net.op("tensor.routed_matmul", net.x, net.constant(stack), net.experts))


@pytest.mark.parametrize(
    ("dtype", "pipeline", "target", "tolerance"),
    [
        (DType.F32, "", "onnx", 1e-6),
        (DType.F32, "", "tensorrt", 1e-6),
        (DType.F16, "", "onnx", 1e-3),
        (DType.BF16, "", "onnx", 1e-2),
        (DType.F32, "quantize{format=int8}", "onnx", 1e-6),
        (DType.F32, "quantize{format=int8}", "tensorrt", 1e-6),
    ],
)
def test_rows_without_an_expert_are_zeros(dtype, pipeline, target, tolerance, tmp_path):
    generator = np.random.default_rng(0)
    stack = generator.integers(-127, 128, (3, 32, 8))
    stack[:, 0] = 127  # So that int8 holds every element exactly.
    stack = (stack / 128).astype(dtype.numpy)
    compiled = compile_model(routed(stack), tmp_path, pipeline, target=target)
    for experts in ROUTINGS:
        x = generator.standard_normal((len(experts), 32)).astype(dtype.numpy)
        expected = np.zeros((len(experts), 8), dtype.numpy)
        for row, expert in enumerate(experts):
            if 0 <= expert < 3:
                expected[row] = x[row].astype(float) @ stack[expert].astype(float)
        found = compiled.run({"x": x, "experts": np.array(experts, np.int32)})
        assert_close(found, {"y": expected}, tolerance)


def test_the_runner_widens_one_bf16_matrix_and_not_the_stack(tmp_path):
    compiled = compile_model(routed(np.ones((3, 32, 8), DType.BF16.numpy)), tmp_path)
    graph = widen(compiled.ranks[0], compiled.ranks[0].graph).graph
    [stack] = (tensor.name for tensor in graph.initializer if len(tensor.dims) == 3)
    assert [node.op_type for node in all_nodes(graph) if stack in node.input] == ["Gather"]


@pytest.mark.parametrize("target", ["onnx", "tensorrt"])
def test_a_dense_product_is_written_sparse_without_any_pass(target, tmp_path):
    compiled = compile_model(mixture("dense"), tmp_path, target=target)
    assert (compiled.count("Split"), compiled.count("MatMul")) == (2, 10)
    compiled.check(next(routings()))


@pytest.mark.parametrize(("target", "matmuls"), [("onnx", 4), ("tensorrt", 2)])
def test_only_tensorrt_batches_large_matrices(target, matmuls, tmp_path):
    text = mixture_of_experts([2, 2], width=128, hidden=256)
    compiled = compile_model(text, tmp_path, "sink-split", target=target)
    assert compiled.count("MatMul") == matmuls
    compiled.check()


@needs_tensorrt
def test_tensorrt_builds_a_rank(tmp_path):
    pipeline = "cp-shard{over=ep},ep-shard{exchange=all-to-all}"
    compiled = compile_model(mixture("split"), tmp_path, pipeline, target="tensorrt")
    assert build(compiled.files[1], list(routings())) == []
