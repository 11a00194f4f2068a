"""The calibrate pass, its file, and the feeds that are made of text."""

import json
import zipfile

import numpy as np
import pytest
from meshwright.api import MeshwrightError, load
from meshwright.passes.calibrate import layers
from meshwright.verify.host import ModelHost
from support.calibration import correlated, gated_layers, saved_feeds, stored
from support.compiling import compile_model
from support.decoders import WEIGHTS, described, write_decoder, write_model
from support.onnx_models import onnx_model, saved
from tokenizers import Tokenizer, models, pre_tokenizers

TOKENS = np.random.default_rng(0).integers(0, 39, (4, 8))
EMBEDDED = (WEIGHTS["words"][TOKENS] + WEIGHTS["places"][:8]).reshape(32, -1)


def calibrated(model, inputs, folder, options=""):
    model.run(f"calibrate{{inputs={inputs} output={folder}/stats.npz {options}}}")
    with np.load(folder / "stats.npz") as file:
        return {name: file[name] for name in file if "/" in name}


def site_of(weight, folder):
    """The statistics of a weight's inputs, in the file that `calibrated` wrote."""
    with np.load(folder / "stats.npz") as file:
        index = json.loads(file["meshwright-statistics-1.json"])
        [[entry]] = (entries for key, entries in index.items() if key.endswith(f"/{weight}"))
        return {name: file[f"{entry['site']}/{name}"] for name in ("counts", "magnitudes")}


def write_text(folder):
    tokenizer = Tokenizer(models.WordLevel({str(n): n for n in range(40)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "t.txt").write_text(" ".join(map(str, TOKENS.reshape(-1))))
    return folder / "t.txt"


@pytest.fixture
def opened(monkeypatch):
    """The number of matmuls in each graph that is run. Each gets a piece of its own."""
    counts, original = [], ModelHost.open

    def spy(self, graph, carry):
        counts.append(sum(op.kind in ("MatMul", "Gemm") for op in graph.ops))
        return original(self, graph, carry)

    monkeypatch.setattr(ModelHost, "open", spy)
    monkeypatch.setattr(layers, "PIECE_BYTES", 1024)
    return counts


def test_statistics_are_those_of_all_rows(tmp_path):
    parts = [correlated(300, 1), correlated(5, 2) * 9]
    files = ",".join(str(saved_feeds(tmp_path, f"{i}.npz", x=x)) for i, x in enumerate(parts))
    model = onnx_model("(float[M, 64] x) => (float[M, 8] y) { y = MatMul(x, w) }", w=(64, 8))
    found, x = calibrated(load(saved(model, tmp_path)), files, tmp_path), np.concatenate(parts)
    assert found["0/counts"].tolist() == [305] and (found["0/histogram"].sum(1) == 305).all()
    np.testing.assert_array_equal(found["0/peaks"], [np.abs(x).max(0)])
    np.testing.assert_allclose(found["0/magnitudes"], np.abs(x).sum(0), rtol=1e-5)
    np.testing.assert_allclose(found["0/products"], [(x.T @ x)[np.tril_indices(64)]], atol=1e-2)
    assert len({*map(bytes, found["0/rows"])} & {*map(bytes, x)}) == 128


def test_pieces_give_what_the_whole_model_does(tmp_path, request):
    path, feeds = saved(gated_layers(), tmp_path), saved_feeds(tmp_path)
    whole = calibrated(load(path), feeds, tmp_path)
    opened = request.getfixturevalue("opened")
    pieces = calibrated(load(path), feeds, tmp_path)
    assert sorted(map(bytes, pieces.values())) == sorted(map(bytes, whole.values()))
    assert opened == [1] * 5


@pytest.mark.parametrize("options", ["int4 method=awq,gptq", "int8 method=smooth clip", "fp8"])
def test_the_file_stands_for_the_feeds(options, tmp_path):
    feeds = saved_feeds(tmp_path)
    calibrated(load(saved(gated_layers(), tmp_path)), feeds, tmp_path)
    direct, reused = (
        compile_model(gated_layers(), tmp_path, f"quantize{{format={options} calibration={file}}}")
        for file in (feeds, tmp_path / "stats.npz")
    )
    np.testing.assert_equal(stored(reused), stored(direct))


@pytest.mark.parametrize("kind", ["described", "export", "ids", "padded"])
def test_text_and_ids_become_feeds_with_an_empty_cache(kind, tmp_path, opened):
    inputs, padded = write_text(tmp_path), np.pad(TOKENS, [(0, 0), (2, 0)], constant_values=-1)
    if kind == "ids":
        inputs = saved_feeds(tmp_path, input_ids=TOKENS)
    if kind == "padded":
        inputs = saved_feeds(tmp_path, input_ids=padded, attention_mask=padded >= 0)
    model = described(tmp_path) if kind == "described" else load(write_decoder(tmp_path / "m.onnx"))
    calibrated(model, inputs, tmp_path, "window=8")
    np.testing.assert_allclose(
        site_of("up", tmp_path)["magnitudes"], np.abs(EMBEDDED).sum(0), rtol=1e-5
    )
    assert site_of("head", tmp_path)["counts"].tolist() == [32] and len(opened) > 1


def test_the_ids_of_a_whole_text_are_cut_into_windows(tmp_path):
    flat = saved_feeds(tmp_path, input_ids=TOKENS.reshape(-1))
    calibrated(described(tmp_path, max_length=8), flat, tmp_path)
    np.testing.assert_allclose(
        site_of("up", tmp_path)["magnitudes"], np.abs(EMBEDDED).sum(0), rtol=1e-5
    )
    calibrated(described(tmp_path), flat, tmp_path, "window=8 samples=2")
    assert site_of("up", tmp_path)["counts"].tolist() == [16]
    with pytest.raises(MeshwrightError, match="input_ids has no tokens"):
        calibrated(described(tmp_path), saved_feeds(tmp_path, input_ids=TOKENS[:0]), tmp_path)


def test_a_recurrent_model_carries_its_state_through_each_window(tmp_path, opened):
    text = """g (int64[batch, 1] input_ids, float[batch, 1, 64] past_sum)
        => (float[batch, 1, 40] logits, float[batch, 1, 64] present_sum) {
        x = Gather(words, input_ids)
        wide = MatMul(x, up)
        present_sum = Add(past_sum, wide)
        narrow = MatMul(present_sum, down)
        logits = MatMul(narrow, head)
    }"""
    model = load(write_model(tmp_path / "m.onnx", text))
    calibrated(model, write_text(tmp_path), tmp_path, "window=8 samples=2")
    sums = (WEIGHTS["words"][TOKENS[::2]] @ WEIGHTS["up"]).cumsum(1)
    np.testing.assert_allclose(
        site_of("down", tmp_path)["magnitudes"], np.abs(sums).sum((0, 1)), rtol=1e-5
    )
    assert len(opened) > 1


def test_a_decoder_gets_its_encoders_results(tmp_path):
    calibrated(described(tmp_path, "source"), write_text(tmp_path), tmp_path, "window=8")
    x = EMBEDDED + WEIGHTS["words"][TOKENS].sum(1).repeat(8, 0)
    np.testing.assert_allclose(site_of("up", tmp_path)["magnitudes"], np.abs(x).sum(0), rtol=1e-5)


def test_statistics_serve_another_type_but_not_rescaled_weights(tmp_path):
    w = np.random.default_rng(0).normal(size=(64, 8)).astype(np.float32)

    def model(w, kind="float"):
        graph = f"({kind}[M, 64] x0) => ({kind}[M, 8] y) {{ y = MatMul(x0, w) }}"
        return load(saved(onnx_model(graph, w=w), tmp_path))

    calibrated(model(w), saved_feeds(tmp_path), tmp_path)
    pipeline = f"quantize{{format=int8 calibration={tmp_path}/stats.npz}}"
    assert "1 activation" in str(model(w.astype(np.float16), "float16").run(pipeline))
    w[3] *= 2
    with pytest.raises(MeshwrightError, match="of another model: w had other values"):
        model(w).run(pipeline)


def test_bad_files_are_named(tmp_path):
    path, feeds = saved(gated_layers(), tmp_path), saved_feeds(tmp_path)
    calibrated(load(path), feeds, tmp_path, "products=false")
    with zipfile.ZipFile(tmp_path / "broken.npz", "w") as archive:
        archive.writestr("meshwright-statistics-1.json", "{")
    saved_feeds(tmp_path, "nan.npz", x0=np.full((2, 64), np.nan, np.float32))
    saved_feeds(tmp_path, "narrow.npz", x0=np.ones((2, 3), np.float32))
    saved_feeds(tmp_path, "other.npz", z=np.ones(3))
    (tmp_path / "t.txt").write_text("words")
    for name, message in {
        "stats.npz": "stats.npz.*gptq needs the products",
        "broken.npz": "broken.npz.*damaged",
        "nan.npz": "NaN",
        "narrow.npz": r"narrow.npz.*has the shape \[2, 3\]",
        "other.npz": "other.npz.*no input z",
        "t.txt": "t.txt.*takes no input_ids",
    }.items():
        with pytest.raises(MeshwrightError, match=message):
            load(path).run(f"quantize{{format=int4 method=gptq calibration={tmp_path / name}}}")
    with pytest.raises(MeshwrightError, match="needs a tokenizer"):
        calibrated(described(tmp_path), tmp_path / "t.txt", tmp_path)
    with pytest.raises(MeshwrightError, match="replaces only files of statistics"):
        load(path).run(f"calibrate{{inputs={feeds} output={feeds}}}")
    graph = "(float[M, 64] x) => (float[M, 128] y) { y = MatMul(x, gate0) }"
    pipeline = f"quantize{{format=int8 calibration={tmp_path}/stats.npz}}"
    with pytest.raises(MeshwrightError, match="of another model: gate0 had other values"):
        compile_model(onnx_model(graph, gate0=(64, 128)), tmp_path, pipeline)
