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
