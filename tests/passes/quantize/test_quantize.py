"""The quantize pass."""

import numpy as np
import pytest
from meshwright.api import MeshwrightError, load
from meshwright.base import quant_reference as reference
from meshwright.base.dtypes import DType
from meshwright.base.quant_formats import FORMATS, Scheme
from meshwright.passes.quantize import QuantizeResult
from onnx import numpy_helper
from support.calibration import stored
from support.compiling import assert_close, compile_model, run
from support.onnx_models import onnx_model, saved
from support.tool import opt_tool

W = np.random.default_rng(0).standard_normal((80, 8)).astype(np.float32)
EYE = {"x": np.eye(80, dtype=np.float32)}


def linear(body="y = MatMul(x, w)", weight=W, dtype="float"):
    return onnx_model(f"({dtype}[M, 80] x) => ({dtype}[M, 8] y) {{ {body} }}", w=weight)


def mlp():
    graph = """(float[M, 32] x) => (float[M, 32] y) {
      ["/layers.1/up"] h = MatMul(x, up)
      a = Relu(h)
      ["/layers.10/down"] y = MatMul(a, down)
    }"""
    return onnx_model(graph, up=(32, 64), down=(64, 32))


def rounded(name):
    form = FORMATS[name]
    grouping = {"axis": 0, "block": form.block or len(W)}
    upper = (
        reference.tensor_scale(np.abs(W).max(), form.element)
        if form.scheme is Scheme.TWO_LEVELS
        else None
    )
    options = {"to": form.element, "scale_type": form.scale_type or DType.F32, **grouping}
    q, scales = reference.quantize_blocks(W, upper, **options)
    scales = scales if upper is None else reference.dequantize(scales, upper)
    return reference.dequantize(q, scales, **grouping)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    "model",
    [
        linear(),
        linear("y = Gemm<transB = 1>(x, w)", W.T.copy()),
        linear("t = Transpose(w) y = MatMul(x, t)", W.T.copy()),
        linear('y = Einsum<equation = "nk,mk->mn">(w, x)', W.T.copy()),
    ],
    ids=["matmul", "gemm", "transposed", "einsum"],
)
@pytest.mark.usefixtures("standard_ops")
def test_weights_are_stored_narrow_and_equal_the_reference(name, model, tmp_path):
    compiled = compile_model(model, tmp_path, f"quantize{{format={name}}}")
    assert_close(compiled.run(EYE), {"y": rounded(name)}, tolerance=0)
    [data] = (array for array in stored(compiled).values() if array.size == W.size)
    assert DType.of(data.dtype).bits == FORMATS[name].element.bits


@pytest.mark.parametrize(
    ("options", "shape", "steps"),
    [
        ("format=int8 scales=tensor", (), 254),
        ("format=int8 block=16", (5, 8), 254),
        ("format=int4 block=64", (2, 8), 14),
        ("format=int4 symmetric=false", (3, 8), 15 * 2 * 0.9),
    ],
)
@pytest.mark.usefixtures("standard_ops")
def test_options_shape_the_scales(options, shape, steps, tmp_path):
    weight = np.abs(W)
    compiled = compile_model(linear(weight=weight), tmp_path, f"quantize{{{options}}}")
    assert stored(compiled)["w_scale"].shape == shape
    assert_close(compiled.run(EYE), {"y": weight}, tolerance=1.001 / steps)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_models_keep_their_type(name, dtype, tmp_path):
    model = linear(weight=W.astype(dtype), dtype=dtype)
    compiled = compile_model(model, tmp_path, f"quantize{{format={name} activations=dynamic}}")
    compiled.check(tolerance=0.1 if "8" in name else 0.3, M=9)


def test_the_lazy_form_survives_the_text(tmp_path):
    model = load(saved(linear(), tmp_path))
    model.run("quantize{format=nvfp4}")
    path = load(model.save(tmp_path / "m.mlir")).save(tmp_path / "m.onnx")
    assert_close(run(path, EYE), {"y": rounded("nvfp4")}, tolerance=0)


@pytest.mark.usefixtures("standard_ops")
def test_experts_are_quantized_along_their_contraction(tmp_path):
    graph = """(float[2, 3, 32] x, int64[2] e) => (float[2, 3, 8] y) {
      g = Gather(w, e)
      y = MatMul(x, g)
    }"""
    compiled = compile_model(onnx_model(graph, w=(4, 32, 8)), tmp_path, "quantize{format=int4}")
    assert stored(compiled)["w_scale.3"].shape == (1, 8)
    compiled.check(tolerance=0.15)


def test_a_router_stays_float(tmp_path):
    graph = """(float[M, 32] x) => (float[M, 2] p, int64[M, 2] experts) {
      scores = MatMul(x, router)
      shares = Softmax(scores)
      p, experts = TopK(shares, k)
    }"""
    model = onnx_model(graph, router=(32, 8), k=np.int64([2]))
    compiled = compile_model(model, tmp_path, "quantize{format=int4}")
    assert "router stays float: it routes tokens" in str(compiled.report)
    compiled.check(tolerance=0)


@pytest.mark.parametrize("pattern", ["layers.1", "up", "*/up", "h"])
def test_exclusion_matches_whole_parts_of_names(pattern, tmp_path):
    pipeline = f"quantize{{format=int8 activations=dynamic exclude={pattern}}}"
    compiled = compile_model(mlp(), tmp_path, pipeline)
    assert {"up", "down_quantized"} <= stored(compiled).keys()
    assert compiled.count("QuantizeLinear") == 1
    assert "up stays float: it is excluded" in str(compiled.report)


@pytest.mark.parametrize("before", ["", "tp-shard,"])
@pytest.mark.usefixtures("standard_ops")
def test_a_tied_table_is_stored_once(before, tmp_path):
    graph = """(int64[M] ids) => (float[M, 64] y) {
      rows = Gather(table, ids)
      t = Transpose(table)
      y = MatMul(rows, t)
    }"""
    model = onnx_model(graph, table=(64, 32))
    for option, dtype in (("", np.float32), (" tied", np.int8)):
        compiled = compile_model(model, tmp_path, f"{before}quantize{{format=int8{option}}}")
        [table] = (array for array in stored(compiled).values() if array.size >= 1024)
        assert table.dtype == dtype
        assert ("Gather reads it too" in str(compiled.report)) == (not option)
        compiled.check(tolerance=0.01)


@pytest.mark.parametrize("before", ["", "tp-shard,"])
@pytest.mark.parametrize(("name", "reach"), [("int8", 127), ("fp8", 448), ("nvfp4", 6 * 448)])
def test_calibration_takes_the_largest_magnitude_over_all_feeds(name, reach, before, tmp_path):
    generator, model = np.random.default_rng(0), mlp()
    batches = [generator.standard_normal((n, 32)).astype(np.float32) * n for n in (3, 5)]
    for index, x in enumerate(batches):
        np.savez(tmp_path / f"{index}.npz", x=x)
    files = f'calibration="{tmp_path}/1.npz","{tmp_path}/0.npz"'
    compiled = compile_model(model, tmp_path, f"{before}quantize{{format={name} {files}}}")
    x = np.concatenate(batches)
    hidden = x @ numpy_helper.to_array(model.graph.initializer[0])
    assert stored(compiled)["x_scale"] == np.abs(x).max() / np.float32(reach)
    assert stored(compiled)["a_scale"] == pytest.approx(hidden.max() / reach, rel=1e-5)
    compiled.check({"x": x}, tolerance=0.3 if name == "nvfp4" else 0.1)


def test_per_token_scales_keep_small_rows_exact(tmp_path):
    feeds = {"x": EYE["x"] * np.logspace(-6, 0, 80, dtype=np.float32)[:, None]}
    compiled = compile_model(linear(), tmp_path, "quantize{format=int8 activations=per-token}")
    np.testing.assert_allclose(compiled.run(feeds)["y"], feeds["x"] @ rounded("int8"), rtol=1e-5)


def test_verify_reports_the_error_against_a_tolerance(tmp_path):
    command = [saved(mlp(), tmp_path), "--pass=quantize{format=int4}", "--verify", "-o"]
    passed = opt_tool(*command, tmp_path / "a.onnx")
    assert (passed.status, "largest error" in passed.err) == (0, True)
    failed = opt_tool(*command, tmp_path / "b.onnx", "--tolerance", "0.001")
    assert (failed.status, "above the tolerance 0.001" in failed.err) == (1, True)
    assert not (tmp_path / "b.onnx").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("format=nvfp4 block=32", "defined with blocks of 16"),
        ("format=int4 block=0", "block must be 2 or more"),
        ("format=int4 scales=tensor", "without blocks"),
        ("format=fp8 symmetric=false", "no zero points"),
        ("format=fp8 activations=static", "needs feeds"),
        ("format=mxfp8 calibration=a.npz", "no scale to calibrate"),
        ("format=int8 calibration=missing.npz", "missing.npz"),
        ("format=int8 exclude=lm_head", "matches no matmul.*/layers.10/down"),
    ],
)
def test_bad_requests(options, message, tmp_path):
    with pytest.raises(MeshwrightError, match=message):
        compile_model(mlp(), tmp_path, f"quantize{{{options}}}")


@pytest.mark.usefixtures("standard_ops")
def test_a_second_run_finds_nothing_and_says_so(tmp_path):
    compiled = compile_model(linear(), tmp_path, "quantize{format=int8},quantize{format=int4}")
    assert "found no float matmul weight" in str(compiled.report)
    assert_close(compiled.run(EYE), {"y": rounded("int8")}, tolerance=0)


def test_the_result_counts_weights_activations_and_bytes(tmp_path):
    model = compile_model(linear(), tmp_path, "quantize{format=int8 activations=dynamic}").model
    [result] = model.history[0][1].results_of(QuantizeResult)
    assert result == ("int8", 1, 1, W.nbytes, W.size + 8 * 4)
