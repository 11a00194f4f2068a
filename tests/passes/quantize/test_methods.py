"""GPTQ, AWQ, SmoothQuant and the search for ranges."""

import gc
import tempfile
import tracemalloc

import numpy as np
import pytest
from meshwright.api import MeshwrightError, load, parse
from meshwright.base.quant_formats import FORMATS
from meshwright.passes.calibrate import layers
from meshwright.passes.quantize import gptq, grid, recipe
from support.calibration import correlated, gated_layers, relative_error, saved_feeds, stored
from support.compiling import assert_close, compile_model, run
from support.onnx_models import onnx_model, saved
from support.tool import opt_tool

UNSEEN = {"x0": correlated(256, 2)}


@pytest.fixture
def data(tmp_path):
    return f"calibration={saved_feeds(tmp_path)}"


def error(options, folder, model=None, feeds=UNSEEN):
    compiled = compile_model(model or gated_layers(), folder, f"quantize{{{options}}}")
    [found], [expected] = compiled.run(feeds).values(), run(compiled.reference, feeds).values()
    return relative_error(found, expected)


@pytest.mark.usefixtures("standard_ops")
def test_gptq_gives_the_codes_of_the_published_algorithm(tmp_path, monkeypatch):
    monkeypatch.setattr(grid, "PIECE_ELEMENTS", 150 * 10)
    x, w = correlated(400, 1, 150), np.random.default_rng(3).normal(size=(150, 24))
    model = onnx_model(
        "(float[M, 150] x) => (float[M, 24] y) { y = MatMul(x, w) }", w=np.float32(w)
    )
    options = f"format=int4 method=gptq clip=false calibration={saved_feeds(tmp_path, x=x)}"
    found = stored(compile_model(model, tmp_path, f"quantize{{{options}}}"))

    hessian = np.float64(x).T @ x
    np.fill_diagonal(hessian, gptq.damped(hessian.diagonal(), len(x)))
    order = np.argsort(-hessian.diagonal())
    upper = np.linalg.cholesky(np.linalg.inv(hessian[order][:, order])).T
    steps, w, codes = found["w_scale"].repeat(32, 0)[order], w[order], np.zeros_like(w)
    for k in range(len(w)):
        codes[order[k]] = np.clip(np.rint(w[k] / steps[k]), -8, 7)
        w[k:] -= np.outer(upper[k, k:], (w[k] - codes[order[k]] * steps[k]) / upper[k, k])
    assert (found["w_quantized"].astype(np.int8) == codes).mean() > 0.995


@pytest.mark.parametrize(
    "form", [*FORMATS, "int4 symmetric=false", "int4 block=48", "int8 scales=tensor"]
)
def test_gptq_halves_the_error_on_other_data(form, data, tmp_path):
    nearest = error(f"format={form}", tmp_path)
    assert error(f"format={form} method=gptq {data}", tmp_path) < 0.5 * nearest


@pytest.mark.parametrize(
    ("plain", "better", "share"),
    [
        ("format=int4", "clip", 0.9),
        ("format=int4 symmetric=false", "clip DATA activations=none", 0.9),
        ("format=int4", "method=awq clip=false DATA", 0.7),
        ("format=int8 activations=per-token", "method=smooth DATA", 0.7),
        ("format=int8 activations=dynamic", "method=smooth strength=0.5 DATA", 0.7),
        ("format=int8 DATA", "method=smooth", 0.7),
        ("format=int8 DATA", "method=smooth,gptq", 0.7),
        ("format=int8 DATA", "clip", 0.95),
    ],
)
def test_each_option_lowers_the_error(plain, better, share, data, tmp_path):
    before, after = (text.replace("DATA", data) for text in (plain, f"{plain} {better}"))
    assert error(after, tmp_path) < share * error(before, tmp_path)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_models_gain_too(dtype, data, tmp_path):
    given = gated_layers(dtype), {"x0": UNSEEN["x0"].astype(dtype)}
    source = compile_model(gated_layers(), tmp_path).run(UNSEEN)["x2"]
    errors = [
        relative_error(compile_model(given[0], tmp_path, pipeline).run(given[1])["x2"], source)
        for pipeline in ("quantize{format=int4}", f"quantize{{format=int4 method=awq,gptq {data}}}")
    ]
    assert errors[1] < 0.5 * errors[0]


@pytest.mark.parametrize(("form", "left"), [("int8", 0), ("int4", 0), ("nvfp4", 2)])
def test_factors_fold_into_norms_and_scales_exactly(form, left, data, tmp_path, monkeypatch):
    pipeline = f"quantize{{format={form} method=awq strength=0.5 {data}}}"
    folded = compile_model(gated_layers(), tmp_path, pipeline)
    monkeypatch.setattr(recipe, "fold_factors", lambda _: False)
    plain = compile_model(gated_layers(), tmp_path, pipeline)
    assert [str(each.model).count("onnx.Mul") - 2 for each in (folded, plain)] == [left, 4]
    assert_close(folded.run(UNSEEN), plain.run(UNSEEN))


def test_a_value_that_others_read_keeps_its_size(tmp_path):
    graph = """(float[M, 64] x0) => (float[M, 8] y, float[M, 64] n) {
      n = Mul(x0, gain)
      y = MatMul(n, w)
    }"""
    model = onnx_model(graph, gain=np.geomspace(1, 50, 64, dtype=np.float32), w=(64, 8))
    options = f"format=int8 method=smooth activations=none calibration={saved_feeds(tmp_path)}"
    found = compile_model(model, tmp_path, f"quantize{{{options}}}").check(UNSEEN, tolerance=0.01)
    assert_close({"n": found["n"]}, {"n": UNSEEN["x0"] * np.geomspace(1, 50, 64, dtype="f")})


def test_a_tied_table_is_not_fitted_to_the_head(tmp_path):
    graph = """(int64[M] ids) => (float[M, 64] y, float[M, 32] rows) {
      rows = Gather(table, ids)
      y = Gemm<transB = 1>(rows, table)
    }"""
    model, feeds = onnx_model(graph, table=(64, 32)), {"ids": np.arange(64)}
    methods = f"method=awq,gptq calibration={saved_feeds(tmp_path, **feeds)}"
    fitted = compile_model(model, tmp_path, f"quantize{{format=int8 tied {methods}}}")
    assert "table gets no method: it has other readers" in str(fitted.report)
    plain = compile_model(model, tmp_path, "quantize{format=int8 tied}")
    assert_close(fitted.run(feeds), plain.run(feeds), tolerance=0)


def test_each_expert_is_fitted_to_its_own_rows(tmp_path):
    text = """onnx.graph @main(%x: f32[M, 64], %e: i64[M]) {
      %w = onnx.Constant random(1) : f32[5, 64, 16]
      %y = tensor.routed_matmul %x, %w, %e : f32[M, 16]
      onnx.return %y
    }"""

    def feeds(seed):
        experts = np.arange(2000) % 5 - 1  # The last has no rows, and some rows have no expert.
        rows = [np.roll(row, 7 * e) for row, e in zip(correlated(2000, seed), experts, strict=True)]
        return {"x": np.stack(rows), "e": experts}

    options = f"format=int4 method=gptq clip=false calibration={saved_feeds(tmp_path, **feeds(1))}"
    nearest = error("format=int4", tmp_path, text, feeds(2))
    assert error(options, tmp_path, text, feeds(2)) < 0.5 * nearest


METHODS = ["int4 method=gptq", "int4 method=awq", "int8 method=smooth activations=per-token"]


@pytest.mark.parametrize("options", METHODS)
def test_sharding_before_or_after_writes_the_same_model(options, data, tmp_path):
    quantize = f"quantize{{format={options} {data}}}"
    first, second = (
        compile_model(gated_layers(), tmp_path, pipeline, ranks=3)
        for pipeline in (f"tp-shard,{quantize}", f"{quantize},tp-shard")
    )
    assert first.ranks == second.ranks and first.count("DistCollective") >= 2
    whole = compile_model(gated_layers(), tmp_path, quantize).run(UNSEEN)
    assert relative_error(first.run(UNSEEN)["x2"], whole["x2"]) < 1e-3


@pytest.mark.parametrize("options", METHODS)
def test_a_model_that_is_divided_already_gets_the_same_method(options, data, tmp_path):
    quantize = f"quantize{{format={options} {data}}}"
    whole = compile_model(gated_layers(), tmp_path, quantize)
    divided = compile_model(gated_layers(), tmp_path, "tp-shard", ranks=2).model.text()
    found = compile_model(divided, tmp_path, quantize).run(UNSEEN)["x2"]
    expected, exact = whole.run(UNSEEN)["x2"], run(whole.reference, UNSEEN)["x2"]
    if "per-token" in options:  # Each rank scales its own part of a token.
        assert relative_error(found, exact) < relative_error(expected, exact)
    else:
        assert relative_error(found, expected) < 0.1 * relative_error(expected, exact)


def test_parts_that_cut_blocks_are_warned_of(data, tmp_path):
    divided = compile_model(gated_layers(), tmp_path, "tp-shard", ranks=2).model
    report = divided.run(f"quantize{{format=int4 block=128 method=gptq {data}}}")
    assert "down0 is only rounded to nearest" in str(report)


def test_computed_codes_outlive_their_temporary_file(data, tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    for keep in (lambda model: model.save(tmp_path / "m.mlir"), str):
        model = load(saved(gated_layers(), tmp_path))
        model.run(f"quantize{{format=int4 method=awq,gptq {data}}}")
        expected, kept = run(model.save(tmp_path / "a.onnx"), UNSEEN), keep(model)
        del model
        gc.collect()
        assert len([*temporary.iterdir()]) == (keep is str)
        again = parse(kept) if keep is str else load(kept)
        assert_close(run(again.save(tmp_path / "b.onnx"), UNSEEN), expected, tolerance=0)


def test_memory_does_not_grow_with_depth(tmp_path, monkeypatch):
    """opt-tool seldom collects garbage, so a circle of references would show."""
    monkeypatch.setattr(layers, "PIECE_BYTES", 1)
    feeds, peaks = saved_feeds(tmp_path, x0=correlated(64, 1, 512)), []
    for depth in (2, 2, 6):  # The first run pays for imports.
        body = " ".join(f"x{i + 1} = MatMul(x{i}, w{i})" for i in range(depth))
        graph = f"(float[M, 512] x0) => (float[M, 512] x{depth}) {{ {body} }}"
        weights = {f"w{i}": (512, 512) for i in range(depth)}
        model = load(saved(onnx_model(graph, **weights), tmp_path))
        gc.disable()
        tracemalloc.start()
        try:
            model.run(f"quantize{{format=int4 method=gptq calibration={feeds}}}")
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
            gc.enable()
    assert peaks[2] - peaks[1] < 2 * 512 * 512 * 4


def test_progress_is_logged_and_a_dry_run_needs_no_data(data, tmp_path, monkeypatch):
    monkeypatch.setattr("meshwright.api.progress.LOG_SECONDS", 0)
    model, output = saved(gated_layers(), tmp_path), tmp_path / "m.onnx"
    done = opt_tool(model, f"--pass=quantize{{format=int4 method=gptq {data}}}", "-o", output)
    assert "quantize: 33% of" in done.err and "6 weights to int4 by gptq" in done.err
    dry = opt_tool(
        model, "--pass=quantize{format=int4 method=gptq calibration=no.txt}", "--dry-run"
    )
    assert dry.status == 0 and "does not calibrate" in dry.err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("method=gptq", "needs data"),
        ("method=awq,smooth DATA", "choose one"),
        ("method=gptq strength=0.5 DATA", "strength is a number"),
        ("activations=per-token DATA", "cannot go with per-token"),
        ("method=gptq samples=0 DATA", "samples must be 1 or more"),
    ],
)
def test_bad_requests(options, message, data, tmp_path):
    with pytest.raises(MeshwrightError, match=message):
        error(f"format=int8 {options.replace('DATA', data)}", tmp_path)
