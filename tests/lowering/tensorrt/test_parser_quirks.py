"""Forms that TensorRT's parser misreads or its builder refuses, as the sweeps found them.

Each is compared with onnxruntime: as written, and as the network that the parser builds.
"""

import numpy as np
import onnx
import pytest
from meshwright.api import MeshwrightError
from meshwright.verify.tensorrt import is_installed
from onnx.reference import ReferenceEvaluator
from support import assert_close, run
from support.network import built_results
from support.node_tests import on_onnxruntime, written
from support.onnx_models import onnx_model, saved
from support.tool import opt_tool

WEIGHTS = {
    "kernel": (4, 4, 2, 2), "channels": (4,), "square": (1, 2, 2), "one": np.float32(1),
    "two": np.float32(2), "far": np.float32(500), "pads": np.int64([0, 0, -1, 2, 0, 0, 2, -2]),
    "scales": np.float32([1, 1, 0.7, 1.5]), "first": np.int64(0), "three": np.int64(3),
    "divisors": np.float32([1.5, np.inf, -np.inf, -0.5, 2]), "outer": np.int64([0, 1, 2]),
    "bytes": np.full((1, 4, 5, 5), -7, np.int8), "inner": np.int64([1, 2, 3]),
}  # fmt: skip
POOL = "kernel_shape=[2, 2], strides=[3, 3], pads=[1, 1, 1, 1], ceil_mode=1"
VECTOR = "v = ReduceSum<keepdims=0>(x, outer)"
DOUBLE = """<body = step (int64 i, bool go, float[B, 4, H, 5] a) => (bool again,
  float[B, 4, H, 5] b) { again = Identity(go) b = Add(a, a) }>"""
REWRITTEN = {
    "one group": "y = GroupNormalization<num_groups=1>(x, channels, channels)",
    "unlikely classes": "z = Mul(x, far) y = LogSoftmax<axis=1>(z)",
    "crossed bounds": "y = Clip(x, two, one)",
    "maximum in the padding": f"y = MaxPool<{POOL}>(x)",
    "average in the padding": f"y = AveragePool<{POOL}, count_include_pad=1>(x)",
    "cubes that overhang": "y = LpPool<p=3, kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1>(x)",
    "strided and dilated": "y = ConvTranspose<strides=[2, 1], dilations=[2, 3]>(x, kernel)",
    "late zeros": "y = ConvTranspose<strides=[2, 2], output_padding=[1, 0]>(x, kernel, channels)",
    "output shape": "y = ConvTranspose<strides=[2, 2], output_shape=[3, 5]>(small, kernel)",
    "no axes": "y = ReduceL1<noop_with_empty_axes=1>(x)",
    "softmax of a vector": f"{VECTOR} y = Softmax(v)",
    "place in a vector": f"{VECTOR} y = ArgMax<keepdims=0>(v)",
    "rounded lengths": 'y = Resize<mode="cubic">(x, "", scales)',
    "crop and reflect": 'y = Pad<mode="reflect">(x, pads)',
    "infinite divisor": "y = Mod<fmod=1>(x, divisors)",
    "through fp8": "z = Mul(x, far) q = Cast<to=17>(z) y = Cast<to=1>(q)",
    "a scale for each row": """a = Abs(x) s = ReduceMax<keepdims=0>(a, inner)
        q = QuantizeLinear<axis=0, output_dtype=3>(x, s) y = DequantizeLinear<axis=0>(q, s)""",
    "dynamic eye": "f = Flatten<axis=3>(x) y = EyeLike<k=-1>(f)",
    "filled bytes": "s = Shape(x) y = ConstantOfShape<value=uint8[1] {200}>(s)",
    "constant byte": "q = Cast<to=3>(x) y = Concat<axis=0>(q, bytes)",
    "fed condition": f"y = Loop(three, flag, x) {DOUBLE}",
    "no condition": f'y = Loop(three, "", x) {DOUBLE}',
    "masked rows": "m = Greater(small, two) y = Attention(small, small, small, m)",
}  # fmt: skip
REFUSED = {
    "static": "y = Conv(x, x)",
    "not from the f32 input small": "s = ReduceMax<keepdims=0>(small) y = Range(one, s, one)",
    "same number of dims": """y = If(flag) <then_branch = a () => (float u) { u = Identity(one) },
        else_branch = b () => (float[4] w) { w = Identity(channels) }>""",
    "pads the scan outputs": """y = Loop(three, flag) <body = step (int64 i, bool go) =>
        (bool again, int64 n) { again = Identity(go) n = Identity(i) }>""",
    "by quantizing only": "q = Cast<to=22>(x) y = Cast<to=1>(q)",
}


def model_of(body):
    inputs = "float[B, 4, H, 5] x, float[1, 4, 2, 2] small, bool flag"
    return onnx_model(f"({inputs}) => (y) {{ {body} }}", 23, **WEIGHTS)


def check(model, folder, expected=None):
    numbers = np.random.default_rng(0)
    shapes = {"x": (2, 4, 5, 5), "small": (1, 4, 2, 2)}
    feeds = {name: numbers.standard_normal(shape, "f") * 2 for name, shape in shapes.items()}
    feeds["flag"] = np.array(True)
    [y] = expected(feeds) if expected else on_onnxruntime(model, feeds)
    path = written(model, folder, "tensorrt")
    assert_close(run(path, feeds), {"y": y})
    if is_installed():
        assert_close(built_results(path, feeds), {"y": y})


@pytest.mark.parametrize("name", REWRITTEN)
def test_rewritten(name, tmp_path):
    check(model_of(REWRITTEN[name]), tmp_path)


def test_a_recurrence_with_its_batch_first(tmp_path):
    """onnxruntime lacks this layout, so ONNX's reference gives the results."""
    model = model_of("s = Gather(small, first) y = RNN<hidden_size=2, layout=1>(s, square, square)")
    check(model, tmp_path, lambda feeds: ReferenceEvaluator(model).run(None, feeds))


def test_random_doubles_are_drawn_as_floats(tmp_path):
    path = written(model_of("y = RandomUniformLike<dtype=11>(x)"), tmp_path, "tensorrt")
    draw, cast = onnx.load(path).graph.node
    assert onnx.helper.get_node_attr_value(draw, "dtype") == onnx.TensorProto.FLOAT
    assert onnx.helper.get_node_attr_value(cast, "to") == onnx.TensorProto.DOUBLE


@pytest.mark.parametrize("reason", REFUSED)
def test_refused(reason, tmp_path):
    with pytest.raises(MeshwrightError, match=reason):
        written(model_of(REFUSED[reason]), tmp_path, "tensorrt")


def test_f64_gets_a_remark(tmp_path):
    path = saved(model_of("d = Cast<to=11>(x) y = Exp(d)"), tmp_path)
    status, _, err = opt_tool(path, "--target=tensorrt", "-o", tmp_path / "out.onnx")
    assert status == 0
    assert "remark: y: TensorRT computes f64 in f32" in err
