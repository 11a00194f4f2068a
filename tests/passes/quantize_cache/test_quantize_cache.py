"""The quantize-cache pass."""

import numpy as np
import pytest
from meshwright.api import Generator, load
from meshwright.base import quant_reference as reference
from meshwright.base.quant_formats import FORMATS
from meshwright.verify import tensorrt
from support import checkpoints
from support.compiling import assert_close, compile_model, random_feeds, run
from support.decoders import write_decoder

PROMPTS = [[3, 14, 15, 9, 26, 5], [35, 8]]
ATTENTION = """onnx.graph @main(%q: f32[B, {q}], %k: f32[B, {kv}], %v: f32[B, {kv}],
    %past_k: f32[B, 2, P, 8], %past_v: f32[B, 2, P, 8]) {{
  %y, %keys, %values = onnx.Attention %q, %k, %v, none, %past_k, %past_v {{is_causal = 1{heads}}}
      : f32[B, {q}], f32[B, 2, P + S, 8], f32[B, 2, P + S, 8]
  onnx.return %y, %keys, %values
}}"""
PACKED = {"q": "S, 32", "kv": "S, 16", "heads": ", q_num_heads = 4, kv_num_heads = 2"}


def narrowed(x, name):
    """The codes and scales of each eight elements, and the values that they stand for."""
    to, heads = FORMATS[name].element, x.reshape(*x.shape[:-1], -1, 8)
    scales = reference.symmetric_scale(np.abs(heads).max(-1, keepdims=True), to)
    codes = reference.quantize(heads, scales, to=to)
    return (
        codes.reshape(x.shape),
        scales[..., 0],
        reference.dequantize(codes, scales).reshape(x.shape),
    )


@pytest.mark.parametrize("target", ["onnx", "tensorrt"])
@pytest.mark.parametrize("name", ["int8", "fp8"])
@pytest.mark.parametrize("shapes", [{"q": "4, S, 8", "kv": "2, S, 8", "heads": ""}, PACKED])
def test_attention_sees_exactly_the_rounded_keys_and_values(shapes, name, target, tmp_path):
    pipeline = f"quantize-cache{{format={name}}}"
    compiled = compile_model(ATTENTION.format(**shapes), tmp_path, pipeline, target=target)
    feeds = random_feeds(compiled.reference, B=2, S=3, P=5)
    exact = {key: x if key == "q" else narrowed(x, name)[2] for key, x in feeds.items()}
    for key in ("past_k", "past_v"):
        feeds[key], feeds[f"{key}_scale"], _ = narrowed(feeds[key], name)
    found, expected = compiled.run(feeds), run(compiled.reference, exact)
    for key in ("keys", "values"):
        assert found[key].dtype == FORMATS[name].element.numpy
        found[key] = reference.dequantize(found[key], found.pop(f"{key}_scale"))
    assert_close(found, expected)
    if target == "tensorrt" and shapes is PACKED and tensorrt.is_installed():
        assert tensorrt.build(compiled.files[0], [feeds]) == []


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    checkpoints.save("llama", folder := tmp_path_factory.mktemp("llama"))
    return folder


def generated(source, pipeline, folder, **options):
    model = load(source, **options)
    model.run(pipeline, ranks=2)
    with Generator(model.save(folder / "m.onnx")) as generator:
        rows = generator.generate(*PROMPTS, max_new_tokens=4, logits=True, chunk=4)
        return np.stack([row.logits for row in rows]), generator.runner


@pytest.mark.parametrize(("name", "tolerance"), [("int8", 0.01), ("fp8", 0.06)])
def test_a_checkpoint_generates_and_divides(name, tolerance, llama, tmp_path):
    exact, _ = generated(llama, "", tmp_path)
    whole, _ = generated(llama, pipeline := f"quantize-cache{{format={name}}}", tmp_path)
    assert 0 < np.abs(whole - exact)[:, 0].max() < tolerance * np.abs(exact).max()
    for layout in ("pp-shard", "tp-shard"):
        divided, runner = generated(llama, f"{layout},{pipeline}", tmp_path)
        np.testing.assert_allclose(divided, whole, atol=1e-4)
    assert runner.inputs["past_key_values.0.key"].dtype is FORMATS[name].element
    assert runner.plan.divides_alike("past_key_values.0.key", "present.1.value_scale")
    assert "present.1.value_scale" in runner.plan.split


def test_a_divided_model_in_bf16_gets_divided_scales(llama, tmp_path):
    exact, _ = generated(llama, "", tmp_path, dtype="bf16")
    model = load(llama, dtype="bf16")
    model.run("tp-shard", ranks=3)
    found, runner = generated(
        model.save(tmp_path / "m.mlir"), "quantize-cache{format=int8}", tmp_path
    )
    assert "past_key_values.0.key_scale" in runner.plan.split
    assert np.abs(found - exact)[:, 0].max() < 0.04 * np.abs(exact).max()


def test_an_export_still_shows_how_to_generate(tmp_path):
    source = write_decoder(tmp_path / "export" / "m.onnx")
    exact, _ = generated(source, "", tmp_path)
    found, runner = generated(source, "quantize-cache{format=int8}", tmp_path)
    assert len(runner.generation.states) == 4
    assert np.abs(found - exact)[:, 0].max() < 0.05 * np.abs(exact).max()


def test_a_model_without_a_cache_is_warned_of(tmp_path):
    text = 'onnx.graph @main(%x: f32[B, 2, P, 8]) { onnx.return %x as "y" }'
    compiled = compile_model(text, tmp_path, "quantize-cache{format=fp8}")
    assert "found no float cache" in str(compiled.report)


@pytest.mark.parametrize(("name", "least", "most"), [("int8", 1e-3, 0.02), ("fp8", 0.01, 0.1)])
def test_verification_reports_the_loss_and_judges_the_sharding(name, least, most, llama):
    model = load(llama)
    model.run(f"tp-shard,quantize-cache{{format={name}}}", ranks=2)
    outcome = model.verify()
    assert least < outcome.loss < most and outcome.ranks == 2
    assert "against the model as quantize-cache left it" in str(outcome)
