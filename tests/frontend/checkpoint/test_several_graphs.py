"""Encoders, encoder-decoders and vision-language models."""

import json

import numpy as np
import pytest
import torch
from meshwright.api import Generator, MeshwrightError, VerificationError, load
from support import opt_tool
from support.checkpoints import VOCABULARY, save


@pytest.mark.parametrize(
    ("kind", "further"),
    [
        ("bert", []),
        ("vit", []),
        ("t5", ["encoder"]),
        ("computed_positions", ["encoder"]),
        ("whisper", ["encoder"]),
        ("llava", ["vision"]),
    ],
)
def test_every_graph_is_divided_and_agrees_with_transformers(tmp_path, kind, further):
    save(kind, tmp_path / "checkpoint")
    flags = ("--pass=tp-shard", "--ranks=2", "--verify", "-o", tmp_path / "m.onnx")
    outcome = opt_tool(tmp_path / "checkpoint", *flags)
    assert outcome.status == 0 and "against transformers" in outcome.err, outcome.err
    plan = json.loads((tmp_path / "m.plan.json").read_text())
    assert [*plan.get("graphs", ())] == further
    for name in ("m.plan.json", *plan.get("graphs", {}).values()):
        assert len({*json.loads((tmp_path / name).read_text())["ranks"]}) == 2


def test_an_encoder_decoder_generates_as_transformers_does(tmp_path):
    reference = save("t5", tmp_path / "checkpoint")
    prompts = [[5, 9, 31, 8, 77], [41, 6]]
    with Generator(load(tmp_path / "checkpoint").save(tmp_path / "m.onnx")) as generator:
        completions = generator.generate(*prompts, max_new_tokens=6)
    for prompt, completion in zip(prompts, completions, strict=True):
        expected = reference.generate(torch.tensor([prompt]), max_new_tokens=6)
        assert completion.tokens == expected[0, 1:].tolist()


@pytest.mark.parametrize("kind", ["computed_positions", "offset_positions"])
def test_tables_of_positions_bound_the_source_and_the_answer(tmp_path, kind):
    save(kind, tmp_path / "checkpoint", max_position_embeddings=16)
    with Generator(load(tmp_path / "checkpoint").save(tmp_path / "m.onnx")) as generator:
        assert len(generator.generate([5] * 16)[0].tokens) == 16
        with pytest.raises(MeshwrightError, match="encoder reads up to 16 tokens"):
            generator.generate([5] * 17)


def test_two_images_in_a_prompt_that_is_read_in_chunks(tmp_path):
    reference = save("llava", tmp_path / "checkpoint")
    image = [VOCABULARY - 1] * 4
    prompt, pixels = [5, *image, 9, 8, *image, 7], torch.randn(2, 3, 16, 16)
    with Generator(load(tmp_path / "checkpoint").save(tmp_path / "m.onnx")) as generator:
        inputs = {"pixel_values": pixels.numpy()}
        [completion] = generator.generate(
            prompt, max_new_tokens=1, chunk=3, inputs=inputs, logits=True
        )
    expected = reference(torch.tensor([prompt]), pixel_values=pixels).logits[0, -1:]
    np.testing.assert_allclose(completion.logits, expected.detach(), atol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_verification_catches_a_fault_of_the_import(tmp_path, monkeypatch, kind):
    """The imported model is then no reference: only transformers can tell."""
    from meshwright.frontend.fx import registry

    save(kind, tmp_path / "checkpoint")
    monkeypatch.setenv("MESHWRIGHT_CACHE", str(tmp_path / "cache"))
    for name in ("aten.silu", "aten.gelu"):
        wrong = registry.Converter(lambda call, x, **_: call.op("Relu", x))
        monkeypatch.setitem(registry.CONVERTERS, name, wrong)
    with pytest.raises(VerificationError, match="differs from transformers'"):
        load(tmp_path / "checkpoint").verify()
