"""What onnxruntime loads before it is compiled, it loads afterwards."""

import numpy as np
import pytest
from support import compile_model, random_feeds, run
from support.onnx_models import onnx_model, saved
from support.tool import opt_tool

X = "float[1, 2, 4, 4] x"


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (17, "y = RandomNormalLike<seed=1.0>(x)"),
        (11, "y = RandomUniformLike<seed=1.0>(x)"),
        (13, "r = RandomNormal<seed=1.0, shape=[4]>() y = Add(x, r)"),
        (13, "r = RandomUniform<seed=1.0, shape=[4]>() y = Add(x, r)"),
        (13, "f = Flatten(x) m = Multinomial<seed=1.0>(f) y = Cast<to=1>(m)"),
        (16, "y = RoiAlign(x, boxes, images)"),
        (10, "y = RoiAlign(x, boxes, images)"),
        (11, "y = MaxRoiPool<pooled_shape=[2, 2]>(x, regions)"),
        (11, "y = GlobalLpPool(x)"),
    ],
)
def test_an_op_with_old_kernels_only(tmp_path, opset, node):
    weights = {"boxes": np.float32([[0, 0, 2, 3]]), "regions": np.float32([[0, 0, 0, 2, 3]])}
    model = onnx_model(
        f"({X}) => (float[A, B] z) {{ {node} z = Flatten(y) }}",
        opset,
        images=np.int64([0]),
        **weights,
    )
    compiled = compile_model(model, tmp_path)
    feeds = random_feeds(compiled.source)
    np.testing.assert_array_equal(compiled.run(feeds)["z"], run(compiled.source, feeds)["z"])


def test_a_newer_op_beside_it_gets_a_remark(tmp_path):
    text = f"({X}) => (float[] y) {{ r = RandomNormalLike(x) y = Attention(x, r, r) }}"
    status, _, err = opt_tool(saved(onnx_model(text, 23), tmp_path), "-o", tmp_path / "out.onnx")
    assert status == 0
    assert "RandomNormalLike up to opset 21, and Attention needs a later one" in err


STATISTICS = "a = Abs(each) y = BatchNormalization<spatial=0>(x, each, a, each, a)"
BATCHED_SCAN = """s = ReduceSum<axes=[1], keepdims=0>(x)
  t, y = Scan("", s, x) <num_scan_inputs=1, directions=[1], body =
    step (float[4, 4] sum, float[4, 4] row) => (float[4, 4] next, float[4, 4] out) {
      next = Add(sum, row) out = Softmax<axis=0>(next) }>"""
INTEGERS = "e = Exp(x) c = Ceil(e) i = Cast<to=6>(c) r = {}<axes=[3]>(i) y = Cast<to=1>(r)"
TF_RESIZE = """y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn",
  nearest_mode="floor">(x, empty, scales)"""


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (7, "y = Affine<alpha=2.0, beta=0.5>(x)"),
        (7, "y = Crop<border=[1, 2, 1, 0]>(x)"),
        (9, "y = Crop<border=[1, 0, 0, 0], scale=[3, 2]>(x)"),
        (9, "y = DynamicSlice(x, one, three, three)"),
        (8, "y = ImageScaler<scale=0.5, bias=[1.0, -2.0]>(x)"),
        (8, "y = MeanVarianceNormalization(x)"),
        (8, "y = MeanVarianceNormalization<across_channels=1, normalize_variance=0>(x)"),
        (9, "y = ParametricSoftplus<alpha=2.0, beta=0.5>(x)"),
        (7, "y = Scale<scale=3.0>(x)"),
        (9, "y = ScaledTanh<alpha=2.0, beta=0.5>(x)"),
        (9, "y = ThresholdedRelu<alpha=0.5>(x)"),
        (7, STATISTICS),
        (8, BATCHED_SCAN),
        (10, "y = Resize(x, scales)"),
        (10, 'y = Resize<mode="linear">(x, scales)'),
        (11, TF_RESIZE),
        (9, "d, mask = Dropout(x) y = Add(d, mask)"),
        (11, "d, mask = Dropout(x) n = Neg(d) y = Where(mask, d, n)"),
        (13, INTEGERS.format("ReduceLogSum")),
        (13, INTEGERS.format("ReduceLogSumExp")),
    ],
)
def test_a_form_that_later_opsets_lack(tmp_path, opset, node):
    weights = {"one": np.int64([1]), "three": np.int64([3]), "each": (2, 4, 4)}
    weights |= {"scales": np.float32([1, 1, 0.75, 2.5]), "empty": np.float32([])}
    text = f"(float[3, 2, 4, 4] x) => (float[A, B, C, D] y) {{ {node} }}"
    compile_model(onnx_model(text, opset, **weights), tmp_path).check()
