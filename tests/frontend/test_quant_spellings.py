"""Each spelling becomes the quant dialect, and is written back with its meaning."""

import numpy as np
import pytest
from meshwright.api import MeshwrightError
from meshwright.base import quant_reference as reference
from meshwright.base.dtypes import DType
from meshwright.ir.core_ops import CustomOp
from onnx import helper, numpy_helper
from support.compiling import assert_close, compile_model
from support.onnx_models import imported, onnx_model
from support.quantized import matmul_nbits

FP8, FP4, E8M0 = DType.F8E4M3FN, DType.F4E2M1, DType.F8E8M0
TARGETS = pytest.mark.parametrize("target", ["onnx", "tensorrt"])
X = np.random.default_rng(0).standard_normal((2, 3, 64)).astype(np.float32)
W = np.random.default_rng(1).standard_normal((8, 64)).astype(np.float32)


def types(graph, kind):
    return [str(value.type) for op in graph.ops if op.kind == kind for value in op.results]


def check(model, folder, target, expected):
    """Both the written model and, through the references, the source give `expected`."""
    assert not any(isinstance(op, CustomOp) for op in imported(model, folder).ops)
    compiled = compile_model(model, folder, target=target)
    assert_close(compiled.check({"x": X}), {"y": expected}, 1e-6)
    return compiled


@TARGETS
def test_shapes_are_inferred_through_fp8_ops_without_value_info(target, tmp_path):
    model = onnx_model(
        """(float[B, S, 64] x) => (float[B, S, 8] y) {
          q = trt.TRT_FP8QuantizeLinear(x, s)
          d = trt.TRT_FP8DequantizeLinear(q, s)
          y = MatMul(d, w)
        }""",
        s=np.float32(0.01),
        w=W.T.copy(),
    )
    graph = imported(model, tmp_path)
    assert types(graph, "quant.quantize") == ["f8e4m3fn[B, S, 64]"]
    assert types(graph, "MatMul") == ["f32[B, S, 8]"]
    rounded = (X / np.float32(0.01)).astype(FP8.numpy).astype(np.float32) * np.float32(0.01)
    compiled = check(model, tmp_path, target, rounded @ W.T)
    declared = {opset.domain for opset in compiled.ranks[0].opset_import}
    assert ("trt" in declared) == compiled.count("TRT_FP8QuantizeLinear") == (target == "tensorrt")


@TARGETS
def test_transformer_engines_mxfp8(target, tmp_path):
    """Data is labelled uint8, there is no axis, and scales are a padded matrix."""
    options = {"to": FP8, "axis": -1, "block": 32, "scale_type": E8M0}
    activation, weight = (reference.quantize_blocks(array, **options) for array in (X, W))
    padded = np.zeros((128, 4), np.uint8)
    padded[:8, :2] = weight[1].view(np.uint8)
    model = onnx_model(
        """(float[2, 3, 64] x) => (float[2, 3, 8] y) <uint8[2, 3, 64] q, uint8[128, 4] e> {
          q, e = trt.TRT_MXFP8QuantizeLinear(x)
          d = trt.TRT_MXFP8DequantizeLinear(q, e)
          w = trt.TRT_MXFP8DequantizeLinear(wq, we)
          t = Transpose(w)
          y = MatMul(d, t)
        }""",
        wq=weight[0].view(np.uint8),
        we=padded,
    )
    a, b = (reference.dequantize(*pair, axis=-1, block=32) for pair in (activation, weight))
    compiled = check(model, tmp_path, target, a @ b.T)
    assert compiled.count("TRT_MXFP8DequantizeLinear") == 2 * (target == "tensorrt")


@TARGETS
def test_nvfp4_with_its_double_dequantize(target, tmp_path):
    upper, options = np.float32(0.002), {"to": FP4, "axis": -1, "block": 16, "scale_type": FP8}
    activation, weight = (reference.quantize_blocks(array, upper, **options) for array in (X, W))
    model = onnx_model(
        """(float[B, S, 64] x) => (float[B, S, 8] y) {
          q, b = trt.TRT_FP4DynamicQuantize<axis = -1, block_size = 16, scale_type = 17>(x, g)
          s = trt.DequantizeLinear(b, g)
          d = trt.DequantizeLinear<axis = -1, block_size = 16>(q, s)
          ws = DequantizeLinear(wb, g)
          w = DequantizeLinear<axis = -1, block_size = 16>(wq, ws)
          t = Transpose(w)
          y = MatMul(d, t)
        }""",
        opset=23,
        g=upper,
        wq=weight[0],
        wb=weight[1],
    )
    a, b = (
        reference.dequantize(q, reference.dequantize(scales, upper), axis=-1, block=16)
        for q, scales in (activation, weight)
    )
    compiled = check(model, tmp_path, target, a @ b.T)
    stored = {tuple(t.dims): DType(t.data_type) for t in compiled.ranks[0].graph.initializer}
    assert stored[8, 64].bits == 4


@TARGETS
def test_int4_ops_take_their_block_size_from_shapes(target, tmp_path):
    q, scales = reference.quantize_blocks(W.T, to=DType.I4, axis=0, block=32, scale_type=DType.F32)
    model = onnx_model(
        """(float[B, S, 64] x) => (float[B, S, 8] y) {
          q = trt.TRT_INT4QuantizeLinear<axis = 0>(w, s)
          d = trt.TRT_INT4DequantizeLinear<axis = 0>(q, s)
          y = MatMul(x, d)
        }""",
        w=W.T.copy(),
        s=scales,
    )
    check(model, tmp_path, target, X @ reference.dequantize(q, scales, axis=0, block=32))


@TARGETS
def test_the_fp4_placeholder(target, tmp_path):
    graph = "(float[2, 3, 64] x) => (float[2, 3, 64] y) { y = trt.TRT_FP4QDQ<block_size = 16>(x) }"
    found = compile_model(onnx_model(graph), tmp_path, target=target).check({"x": X}, tolerance=0)
    assert 0 < np.abs(found["y"] - X).max() < np.abs(X).max() / 5


@TARGETS
def test_fp8_inputs_and_outputs_stay_labelled_uint8(target, tmp_path):
    model = onnx_model(
        """(uint8[254] u) => (float[254] y, uint8[254] v) {
          y = trt.TRT_FP8DequantizeLinear(u, s)
          v = trt.TRT_FP8QuantizeLinear(y, s)
        }""",
        s=np.float32(0.5),
    )
    bits = np.delete(np.arange(256, dtype=np.uint8), [127, 255])
    found = compile_model(model, tmp_path, target=target).run({"u": bits})
    assert found["y"].tolist() == (bits.view(FP8.numpy).astype(np.float32) / 2).tolist()
    assert found["v"].tolist() == bits.tolist()


@TARGETS
@pytest.mark.parametrize("zeros", [None, "packed", "float"])
@pytest.mark.parametrize(("bits", "inner"), [(4, 96), (4, 80), (8, 64), (2, 96)])
def test_matmul_nbits(bits, inner, zeros, target, tmp_path):
    model, weight = matmul_nbits(inner, 6, bits, zeros)
    assert types(imported(model, tmp_path), "quant.dequantize") == [f"f32[{inner}, 6]"]
    compiled = compile_model(model, tmp_path, target=target)
    assert compiled.count("MatMulNBits") == (target == "onnx")
    if (bits, zeros, target) != (8, "float", "onnx"):  # onnxruntime has no kernel for that.
        assert_close(compiled.run({"x": np.eye(inner, dtype="f")}), {"y": weight + 1}, 1e-6)


def test_matmul_nbits_keeps_its_accuracy_level_and_its_bytes(tmp_path):
    model, _ = matmul_nbits(64, 6, 4, "packed", accuracy_level=4)
    compiled = compile_model(model, tmp_path)
    compiled.check(M=5)
    graph = compiled.ranks[0].graph
    assert helper.get_node_attr_value(graph.node[0], "accuracy_level") == 4
    before, after = ({t.name: t.raw_data for t in g.initializer} for g in (model.graph, graph))
    assert after == before


@pytest.mark.parametrize("pipeline", ["canonicalize", "sink-split", "tp-shard"])
def test_passes_keep_matmul_nbits_and_its_rounding(pipeline, tmp_path):
    model, _ = matmul_nbits(64, 32, 4, "packed", accuracy_level=4)
    compiled = compile_model(model, tmp_path, pipeline)
    compiled.check(M=5)
    assert compiled.count("MatMulNBits") == 1


def test_matmul_nbits_with_computed_weights_stays_and_tensorrt_names_it(tmp_path):
    model, _ = matmul_nbits(64, 6, 4, None)
    model.graph.node[0].input[2] = "given"
    model.graph.input.append(helper.make_tensor_value_info("given", 1, [6, 2]))
    compile_model(model, tmp_path).check()
    with pytest.raises(MeshwrightError, match=r"linear: com\.microsoft::MatMulNBits"):
        compile_model(model, tmp_path, target="tensorrt")


def test_operands_of_unknown_type_pass_through(tmp_path):
    model = onnx_model(
        """(float[8] x, float given) => (float[8] y, float[8] z) {
          s = com.microsoft.QuickGelu(given)
          q = QuantizeLinear(x, s, zero)
          y = DequantizeLinear(q, s, zero)
          a = com.microsoft.Inverse(m)
          b = ReduceMax<keepdims = 0>(a)
          r = QuantizeLinear(x, b, zero)
          z = DequantizeLinear(r, b, zero)
        }""",
        zero=np.uint8(7),
        m=np.float32([[4, 0], [0, 8]]),
    )
    compile_model(model, tmp_path).check({"x": X[0, 0, :8], "given": np.float32(0.3)}, tolerance=0)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("trt.TRT_FP8QuantizeLinear(x)", "needs 2 operands"),
        ("trt.TRT_FP8QuantizeLinear<axis = 1>(x, s)", r"needs scales of shape \[64\], not \[3\]"),
        ("trt.TRT_FP8DequantizeLinear(x, one)", "f32 is not a quantized type"),
        ("trt.TRT_MXFP8DynamicQuantize<block_size = 0>(x)", "block must be a positive"),
        ("trt.TRT_MXFP8DequantizeLinear(q, e)", "outside"),
        ("com.microsoft.MatMulNBits<K = 64, N = 5, block_size = 32>(x, q, s)", "reshape"),
    ],
)
def test_faults_name_the_node(node, message, tmp_path):
    model = onnx_model(
        f"(float[2, 64] x) => (float[2, 64] y) {{ [culprit] y = {node} }}",
        s=np.float32([1, 2, 3]),
        one=np.float32(1),
        q=np.zeros((2, 64), np.uint8),
        e=np.zeros((1, 2), np.uint8),
    )
    with pytest.raises(MeshwrightError, match=f"culprit: .*{message}"):
        imported(model, tmp_path)


@TARGETS
def test_the_fp4_placeholder_on_a_weight_is_packed_and_divided(target, tmp_path):
    graph = """(float[2, 3, 64] x) => (float[2, 3, 64] y) {
      a = trt.TRT_FP4QDQ<block_size = 16>(up)  b = trt.TRT_FP4QDQ<block_size = 16>(down)
      ta = Transpose(a)  tb = Transpose(b)  h = MatMul(x, ta)  r = Relu(h)  y = MatMul(r, tb)
    }"""
    model = onnx_model(graph, up=(128, 64), down=(64, 128))
    compiled = compile_model(model, tmp_path, "tp-shard", ranks=2, target=target)
    compiled.check({"x": X})
    large = [w for w in compiled.ranks[0].graph.initializer if np.prod(w.dims) > 1024]
    assert [(DType(w.data_type).bits, *w.dims) for w in large] == [(4, 64, 64)] * 2


@TARGETS
@pytest.mark.parametrize(("bits", "zeros"), [(4, "packed"), (4, None), (8, "packed"), (2, None)])
def test_matmul_nbits_in_bf16(bits, zeros, target, tmp_path):
    """onnxruntime has it on GPUs only, so the source too is run by a reference."""
    model, weight = matmul_nbits(64, 8, bits, zeros)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.elem_type = DType.BF16
    for tensor in model.graph.initializer:
        if tensor.data_type == DType.F32:
            narrow = numpy_helper.to_array(tensor).astype(DType.BF16.numpy)
            tensor.CopyFrom(numpy_helper.from_array(narrow, tensor.name))
    x = X[0].astype(DType.BF16.numpy)
    found = compile_model(model, tmp_path, target=target).check({"x": x}, tolerance=1e-2)
    assert_close(found, {"y": (x.astype(np.float32) @ weight + 1).astype(x.dtype)}, 2e-2)


@TARGETS
def test_onnxruntimes_fused_integer_matmuls_are_divided(target, tmp_path):
    generator = np.random.default_rng(0)
    model = onnx_model(
        """(float[2, 3, 64] x) => (float[2, 3, 64] y) {
          h = com.microsoft.DynamicQuantizeMatMul(x, up, scales, zeros, bias)
          r = Relu(h)
          q, scale, zero = DynamicQuantizeLinear(r)
          y = com.microsoft.MatMulIntegerToFloat(q, down, scale, step, zero, "", shift)
        }""",
        up=generator.integers(-60, 60, (64, 128), np.int8),
        down=generator.integers(-60, 60, (128, 64), np.int8),
        scales=generator.uniform(0.001, 0.002, 128).astype(np.float32),
        zeros=generator.integers(-3, 3, 128, np.int8),
        step=np.float32(0.002),
        bias=(128,),
        shift=(64,),
    )
    compiled = compile_model(model, tmp_path, "tp-shard", ranks=2, target=target)
    compiled.check({"x": X})
    large = [w for w in compiled.ranks[0].graph.initializer if np.prod(w.dims) > 1024]
    assert [(w.data_type, *w.dims) for w in large] == [(DType.I8, 64, 64)] * 2
