"""Values and sizes at the edge of what an op takes give the source's result, or its error."""

import numpy as np
import onnx
import pytest
from meshwright.api import MeshwrightError
from support.compiling import compile_model

MLP = """
  %a = onnx.Constant random(1) : f32[16, 32]
  %b = onnx.Constant random(2) : f32[32, 16]
  %h = onnx.MatMul %x, %a : f32[B, S, 32]
  %r = onnx.Relu %h : f32[B, S, 32]
  %m = onnx.MatMul %r, %b : f32[B, S, 16]
"""


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


def onnx_model(text):
    return onnx.parser.parse_model('<ir_version: 10, opset_import: ["" : 21]>' + text)


def test_an_index_outside_a_divided_table_is_an_error(tmp_path):
    text = f"""onnx.graph @m(%ids: i64[B, S]) {{
      %e = onnx.Constant random(3) : f32[96, 16]
      %x = onnx.Gather %e, %ids : f32[B, S, 16]
      {MLP}
      onnx.return %m
    }}"""
    compiled = compile_model(text, tmp_path, "tp-shard")
    assert "embedding by vocabulary" in str(compiled.report)
    compiled.check({"ids": np.array([[-96, -49, -48, -1, 0, 47, 48, 95]])})
    for index in (-97, -100, -(2**63), 96, 2**31, 2**63 - 1):
        with pytest.raises(MeshwrightError, match=f"idx={index}"):
            compiled.run({"ids": np.array([[3, index]])})


def test_an_index_below_a_dynamic_axis_is_not_wrapped_twice(tmp_path):
    model = onnx_model("g (float[N] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }")
    compiled = compile_model(model, tmp_path, target="tensorrt")
    compiled.check({"x": normal(3), "i": np.array([-3])})
    for index in (-4, -6, -(2**63)):
        with pytest.raises(MeshwrightError, match="out of data bounds"):
            compiled.run({"x": normal(3), "i": np.array([index])})


@pytest.mark.parametrize(
    ("factor", "kind", "moves"),
    [
        ("onnx.Identity %n : f32[B, S, 1]", "Div", False),
        ("onnx.Constant 0.0 : f32[]", "Div", False),
        ("onnx.Reciprocal %n : f32[B, S, 1]", "Mul", False),
        ("onnx.Div %two, %n : f32[B, S, 1]", "Mul", False),
        ("onnx.Log %n : f32[B, S, 1]", "Mul", False),
        ("onnx.Identity %n : f32[B, S, 1]", "Mul", False),
        ("onnx.Sigmoid %n : f32[B, S, 1]", "Mul", True),
        ("onnx.Constant -3.0 : f32[]", "Div", True),
        ("onnx.Clip %n, %two : f32[B, S, 1]", "Div", True),
    ],
)
def test_a_sum_moves_only_past_a_factor_that_is_finite(tmp_path, factor, kind, moves):
    text = f"""onnx.graph @m(%x: f32[B, S, 16], %n: f32[B, S, 1]) {{
      {MLP}
      %two = onnx.Constant 2.0 : f32[]
      %f = {factor}
      %q = onnx.{kind} %m, %f : f32[B, S, 16]
      %axes = onnx.Constant [1] : i64[1]
      %y = onnx.ReduceSum %q, %axes {{keepdims = 0}} : f32[B, 16]
      onnx.return %y
    }}"""
    compiled = compile_model(text, tmp_path, "tp-shard")
    assert ("all_reduce %y.partial" in compiled.model.text()) == moves
    for n in (0, np.inf):
        compiled.check({"x": normal(1, 1, 16), "n": np.full((1, 1, 1), n, np.float32)})


@pytest.mark.parametrize("end", [2**31 - 1, 2**63 - 1])
def test_a_backward_slice_to_the_largest_end_is_left_to_the_runtime(tmp_path, end):
    model = onnx_model(f"""g (float[2, 6] x) => (float[2, 6] y)
      <int64[1] back = {{-1}}, int64[1] end = {{{end}}}, int64[1] one = {{1}}> {{
      s = Slice(x, back, end, one, back)
      n = Size(s)
      f = Cast<to = 1>(n)
      y = Add(x, f)
    }}""")
    compile_model(model, tmp_path, "canonicalize").check()


@pytest.mark.parametrize("last", [-1, 16])
@pytest.mark.parametrize("length", [0, 2])
def test_a_computed_zero_in_a_shape_copies_the_dim(tmp_path, last, length):
    model = onnx_model(f"""g (float[B, S, 16] x, float[B, P] p) => (float[B, ?, ?] y)
      <int64[1] last = {{{last}}}> {{
      s = Shape(p)
      t = Concat<axis = 0>(s, last)
      y = Reshape(x, t)
    }}""")
    compile_model(model, tmp_path, "canonicalize").check(B=1, S=2, P=length)


@pytest.mark.parametrize(
    "nodes",
    [
        "t = Squeeze(x, none)",
        't = MaxPool<kernel_shape=[3], strides=[2], dilations=[2], auto_pad="SAME_UPPER">(x)',
        't = LpPool<kernel_shape=[3], ceil_mode=1, dilations=[2], auto_pad="SAME_LOWER">(x)',
        't = ConvTranspose<strides=[3], output_padding=[1], auto_pad="SAME_UPPER">(x, w)',
        "t = Slice(x, one, far, two, far)",
        "n = Shape<start=2>(x) m = Sub(n, six) s = Concat<axis=0>(one, m) t = Reshape(x, s)",
        "n = Shape<start=2>(x) m = Div(n, six) s = Concat<axis=0>(one, m, n) t = Reshape(x, s)",
    ],
)
@pytest.mark.parametrize("length", ["S", 5])
def test_a_size_is_folded_only_to_what_onnxruntime_gives(tmp_path, nodes, length):
    numbers = {"none": [], "one": [1], "two": [2], "six": [6], "far": [2**63 - 1]}
    model = onnx_model(f"g (float[1, 2, {length}] x) => (int64[?] y) {{ {nodes} y = Shape(t) }}")
    arrays = {name: np.array(values, np.int64) for name, values in numbers.items()}
    for name, array in (arrays | {"w": normal(2, 2, 3)}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    compile_model(model, tmp_path, "canonicalize").check(S=5)


def f16_matmul(weight):
    model = onnx_model("g (float16[B, 64] x) => (float16[B, 16] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight.astype(np.float16), "w"))
    return model


@pytest.mark.parametrize("size", [1e-6, 1e-5, 1e-4])
@pytest.mark.parametrize("options", ["int8", "int8 symmetric=false", "fp8", "int4"])
def test_tiny_f16_weights_get_a_scale_that_f16_holds(tmp_path, options, size):
    model = f16_matmul(normal(64, 16) * size)
    compiled = compile_model(model, tmp_path, f"quantize{{format={options}}}")
    tolerance = 0.03 if "int8" in options else 0.2
    compiled.check({"x": (normal(2, 64) * 1e3).astype(np.float16)}, tolerance=tolerance)


@pytest.mark.parametrize("activations", ["dynamic", "per-token"])
def test_tiny_f16_activations_get_a_scale_that_f16_holds(tmp_path, activations):
    pipeline = f"quantize{{format=int8 activations={activations}}}"
    compiled = compile_model(f16_matmul(normal(64, 16) * 1e3), tmp_path, pipeline)
    compiled.check({"x": (normal(2, 64) * 1e-6).astype(np.float16)}, tolerance=0.03)


def with_extremes(*shape):
    values = normal(*shape) * 1e3
    values[0, :2], values[1, 0], values[1, 2] = (65504, -65504), -65504, 65504
    return values.astype(np.float16)


@pytest.mark.parametrize("form", ["int8", "int4", "fp8", "mxfp8", "mxfp4", "nvfp4"])
def test_the_largest_f16_activations_stay_finite(tmp_path, form):
    pipeline = f"quantize{{format={form} activations=dynamic}}"
    compiled = compile_model(f16_matmul(normal(64, 16) * 0.01), tmp_path, pipeline)
    compiled.check({"x": with_extremes(2, 64)}, tolerance=0.4)


@pytest.mark.parametrize("options", ["int8", "int8 symmetric=false", "int4 symmetric=false", "fp8"])
def test_the_largest_f16_weights_stay_finite(tmp_path, options):
    model = f16_matmul(with_extremes(64, 16))
    compiled = compile_model(model, tmp_path, f"quantize{{format={options}}}")
    compiled.check({"x": (normal(2, 64) * 0.01).astype(np.float16)}, tolerance=0.3)


def test_a_weight_near_the_largest_f32_is_refused(tmp_path):
    model = onnx_model("g (float[B, 64] x) => (float[B, 16] y) { y = MatMul(x, w) }")
    weight = np.full((64, 16), np.finfo(np.float32).max)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    with pytest.raises(MeshwrightError, match="above 1e38"):
        compile_model(model, tmp_path, "quantize{format=int8}")
