"""Valid ONNX that TensorRT would read differently, crash on, or not vouch for."""

import numpy as np
import onnx
import pytest
from meshwright.api import MeshwrightError, parse
from onnx.reference import ReferenceEvaluator
from support import compile_model
from support.compiling import assert_close, random_feeds, run
from support.onnx_models import onnx_model, saved
from support.tensorrt import needs_tensorrt
from support.tool import opt_tool


def written(text, folder, **weights):
    return compile_model(onnx_model(text, **weights), folder, target="tensorrt")


def attributes(compiled, kind):
    [node] = [node for node in compiled.ranks[0].graph.node if node.op_type == kind]
    return {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}


def test_defaults_are_written(tmp_path):
    compiled = written("(float[3, 3] x) => (float[3, 3] y) { y = Trilu(x) }", tmp_path)
    assert attributes(compiled, "Trilu") == {"upper": 1}


def test_the_default_activations_of_an_rnn_are_not_written(tmp_path):
    text = "(float[3, 1, 2] x) => (float[3, 1, 1, 2] y) { y = RNN<hidden_size=2>(x, w, w) }"
    assert "activations" not in attributes(written(text, tmp_path, w=(1, 2, 2)), "RNN")


@pytest.mark.parametrize(("mode", "spelling"), [("linear", None), ("cubic", b"bicubic")])
def test_grid_sample_has_no_mode_of_opset_20(tmp_path, mode, spelling):
    text = f"""(float[1, 1, 4, 4] x, float[1, 2, 2, 2] g) => (float[1, 1, 2, 2] y) {{
      y = GridSample<mode="{mode}">(x, g) }}"""
    assert attributes(written(text, tmp_path), "GridSample").get("mode") == spelling


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ("Gather(x, i)", [[2, 1]]),
        ("Gather<axis=-1>(x, i)", [[3, 1]]),
        ("GatherElements<axis=1>(x, i)", [[3, 1]]),
        ("GatherND(x, i)", [[2, 1]]),
        ("ScatterElements(x, i, u)", [[2, 1]]),
    ],
)
def test_negative_indices_are_wrapped(tmp_path, node, expected):
    text = f"""(float[N, M] x, int64[1, 2] i, float[1, 2] u) => (float[A, B] z) {{
      y = {node} z = Flatten(y) }}"""
    [model] = written(text, tmp_path).ranks
    feeds = {"x": np.zeros((3, 4), "f"), "i": np.int64([[-1, 1]]), "u": np.ones((1, 2), "f")}
    indices = next(n.input[1] for n in reversed(model.graph.node) if n.input[0] == "x")
    assert ReferenceEvaluator(model).run([indices], feeds)[0].tolist() == expected


@pytest.mark.parametrize(
    ("dtype", "kind", "remark"),
    [
        ("f16", "Attention", "needs SM 100 or later"),
        ("bf16", "Attention", "needs SM 100 or later"),
        ("f32", "DistCollective", "takes f16 and bf16 only"),
    ],
)
def test_multi_device_attention_is_written_only_as_documented(tmp_path, dtype, kind, remark):
    heads = f"{dtype}[1, 2, 4, 16]"
    text = f"""
    onnx.graph @g(%q: {heads}, %k: {heads}, %v: {heads}) attributes {{mesh = {{cp = 2}}}} {{
      %y = onnx.custom "trt::Attention" %q, %k, %v {{nb_rank = 2}} : {heads}
      onnx.return %y
    }}"""
    status, _, err = opt_tool("--target=tensorrt", "-o", tmp_path / "m.onnx", stdin=text)
    assert (status, remark in err) == (0, True)
    nodes = onnx.load(tmp_path / "m_cp2_rank0.onnx").graph.node
    assert {n.op_type for n in nodes if any(a.name == "nb_rank" for a in n.attribute)} == {kind}


def test_an_embedding_is_left_alone(tmp_path):
    text = "(int64[N] i) => (float[N, 4] y) { y = Gather(w, i) }"
    assert written(text, tmp_path, w=(8, 4)).count("Where") == 0


@pytest.mark.parametrize(
    ("how", "scales", "reason"),
    [
        ('coordinate_transformation_mode="half_pixel_symmetric"', [1, 1, 0.6, 2], "symmetric"),
        ('mode="linear"', [2, 1, 1, 1], "last 3 axes"),
        ('mode="cubic"', [1, 2, 1, 1], "the last 2"),
    ],
)
def test_resizes_that_the_builder_lacks_are_refused(tmp_path, how, scales, reason):
    text = f'(float[1, 2, 4, 4] x) => (float[] y) {{ y = Resize<{how}>(x, "", s) }}'
    with pytest.raises(MeshwrightError, match=reason):
        written(text, tmp_path, s=np.float32(scales))


@needs_tensorrt
@pytest.mark.parametrize("half", ["f16", "bf16"])
def test_mxfp8_between_casts_builds(half):
    model = parse(f"""
    onnx.graph @linear(%x: {half}[16, 128]) {{
      %w = onnx.Constant random(1) : {half}[128, 64]
      %wide = onnx.Cast %x {{to = f32}} : f32[16, 128]
      %q, %s = quant.quantize_blocks %wide {{axis = 1, block = 32, scale_type = f8e8m0,
        to = f8e4m3fn}} : f8e4m3fn[16, 128], f8e8m0[16, 4]
      %back = quant.dequantize %q, %s {{axis = 1, block = 32}} : f32[16, 128]
      %narrow = onnx.Cast %back {{to = {half}}} : {half}[16, 128]
      %y = onnx.MatMul %narrow, %w : {half}[16, 64]
      onnx.return %y
    }}""")
    assert "built every rank" in str(model.verify(target="tensorrt"))


@pytest.mark.parametrize(
    ("options", "block"),
    [
        ("int4 block=32", None),
        ("int8 block=64", None),
        ("fp8 block=128", None),
        ("int4 block=64", 64),
        ("int4 block=256", 128),
        ("mxfp4", 16),
    ],
)
def test_only_documented_blocks_are_written(tmp_path, options, block):
    model = onnx_model("(float[2, 256] x) => (float[2, 64] y) { y = MatMul(x, w) }", w=(256, 64))
    source, written = saved(model, tmp_path), {}
    for target in ("onnx", "tensorrt"):
        written[target] = tmp_path / f"{target}.onnx"
        flags = [f"--pass=quantize{{format={options}}}", f"--target={target}"]
        status, _, err = opt_tool(source, *flags, "-o", written[target])
    assert (status, "no quantized form" in err) == (0, block is None)
    nodes = onnx.load(written["tensorrt"]).graph.node
    sizes = {a.i for node in nodes for a in node.attribute if a.name == "block_size" and a.i}
    assert sizes == ({block} if block else set())
    feeds = random_feeds(source)
    assert_close(run(written["tensorrt"], feeds), run(written["onnx"], feeds))
