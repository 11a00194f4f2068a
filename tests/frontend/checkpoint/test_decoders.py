"""From a checkpoint to tokens: each kind of state gives what transformers does with no cache."""

import json

import numpy as np
import pytest
import torch
from meshwright.api import Generator, MeshwrightError, Runner, load
from meshwright.frontend.checkpoint.reference import TransformersReference
from support import opt_tool
from support.checkpoints import VOCABULARY, greedy, save

PROMPTS = [[5, 9, 31, 8, 77, 4, 12], [41, 6], [7, 7, 20, 55]]


def compiled(folder, pipeline="", ranks=2, **options):
    model = load(folder / "checkpoint", **options)
    model.run(pipeline, ranks=ranks) if pipeline else None
    return model.save(folder / "out" / "m.onnx")


def assert_generates(plan, reference, count=8, **options):
    with Generator(plan) as generator:
        completions = generator.generate(*PROMPTS, max_new_tokens=count, logits=True, **options)
    for prompt, completion in zip(PROMPTS, completions, strict=True):
        tokens, logits = greedy(reference, prompt, count)
        assert completion.tokens == tokens
        np.testing.assert_allclose(completion.logits, logits, atol=1e-4 * np.abs(logits).max())


@pytest.mark.parametrize(
    ("kind", "facts"),
    [
        ("llama", {"padding": "left"}),
        ("window", {"padding": "left"}),  # The sequences reach four times the window.
        ("experts", {"padding": "left"}),  # With 12, the order of keys is not that of numbers.
        ("gpt2", {"padding": "left", "max_length": 24}),
        ("long_rope", {"padding": "left", "max_length": 32}),
        ("convolution", {}),
        ("recurrent", {"step": 1}),
        ("state_in_modules", {"step": 1}),
        ("no_cache", {"max_length": 31}),
    ],
)
def test_a_batch_of_unequal_prompts_gives_each_its_own_tokens(tmp_path, kind, facts):
    reference = save(kind, tmp_path / "checkpoint", shard_size="40KB")
    for pipeline, ranks in (("", 1), ("fuse-attention,fuse-gqa,tp-shard", 3)):
        plan = compiled(tmp_path, pipeline, ranks)
        generation = json.loads(plan.read_text())["generation"]
        assert {k: v for k, v in generation.items() if k not in ("logits", "states")} == facts
        assert_generates(plan, reference, chunk=3)


def test_ports_have_optimums_names_and_are_paired(tmp_path):
    save("llama", tmp_path / "checkpoint")
    plan = compiled(tmp_path)
    caches = [f"{layer}.{part}" for layer in (0, 1) for part in ("key", "value")]
    with Runner(plan) as runner:
        assert [*runner.inputs] == [
            *("input_ids", "attention_mask", "position_ids"),
            *(f"past_key_values.{name}" for name in caches),
        ]
        assert [*runner.outputs] == ["logits", *(f"present.{name}" for name in caches)]
        assert runner.outputs["logits"].shape == ("batch_size", 1, VOCABULARY)
    assert json.loads(plan.read_text())["generation"]["states"] == [
        {"input": f"past_key_values.{name}", "output": f"present.{name}", "grows": 2}
        for name in caches
    ]


def test_logits_for_every_position(tmp_path):
    reference = save("llama", tmp_path / "checkpoint")
    ids = np.array(PROMPTS[:1])
    with Runner(compiled(tmp_path, logits="all")) as runner:
        empty = {n: np.zeros((1, 3, 0, 8), np.float32) for n in runner.inputs if "past" in n}
        feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "position_ids": [range(7)]}
        logits = runner.run(feeds | empty)["logits"]
    np.testing.assert_allclose(logits, reference(torch.tensor(ids)).logits.detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("stored", "flags", "expected"),
    [(torch.bfloat16, [], "bf16"), (torch.bfloat16, ["--dtype=f32"], "f32")],
)
def test_element_types(tmp_path, stored, flags, expected):
    save("llama", tmp_path, dtype=stored)
    outcome = opt_tool(tmp_path, *flags, "--verify", "-o", tmp_path / "out" / "m.onnx")
    assert outcome.status == 0 and "against transformers" in outcome.err, outcome.err
    with Runner(tmp_path / "out" / "m.plan.json") as runner:
        assert str(runner.inputs["past_key_values.0.key"].dtype) == expected


def test_under_a_memory_budget(tmp_path):
    reference = save("llama", tmp_path / "checkpoint")
    shapes = "batch_size:3,sequence_length:4,past_sequence_length:16"
    assert_generates(
        compiled(tmp_path, f"stream-memory{{budget=160KiB shapes={shapes}}}"), reference
    )


def test_saved_text_keeps_what_generation_needs(tmp_path):
    reference = save("llama", tmp_path / "checkpoint")
    assert opt_tool(tmp_path / "checkpoint", "-o", tmp_path / "ir" / "m.mlir").status == 0
    model = load(tmp_path / "ir" / "m.mlir")
    model.run("tp-shard", ranks=2)
    assert_generates(model.save(tmp_path / "m.onnx"), reference)


def test_a_sequence_longer_than_the_table_of_positions_is_refused(tmp_path):
    save("gpt2", tmp_path / "checkpoint")
    with Generator(compiled(tmp_path)) as generator, pytest.raises(MeshwrightError, match="to 24"):
        generator.generate(PROMPTS[0], max_new_tokens=20)


def test_a_model_whose_batch_is_fixed_is_verified_on_one_prompt(tmp_path, monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaMLP

    save("llama", tmp_path / "checkpoint")
    forward = LlamaMLP.forward
    monkeypatch.setenv("MESHWRIGHT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(LlamaMLP, "forward", lambda mlp, x: forward(mlp, torch.stack([*x])))
    assert "on 1 prompt and" in str(load(tmp_path / "checkpoint").verify())


@pytest.mark.parametrize("kind", ["llama", "fused_experts"])
def test_a_large_checkpoint_is_verified_with_its_weights_on_disk(tmp_path, monkeypatch, kind):
    save(kind, tmp_path, dtype=torch.bfloat16)
    model = load(tmp_path)
    held = TransformersReference(model.source.checkpoint)
    monkeypatch.setattr("meshwright.frontend.checkpoint.unread_tensor.HELD_BYTES", 0)
    monkeypatch.setattr("meshwright.frontend.checkpoint.unread_tensor.PIECE_ELEMENTS", 1000)
    monkeypatch.setattr("meshwright.verify.running.HELD_BYTES", 0)
    unread, feeds = (
        TransformersReference(model.source.checkpoint),
        {"input_ids": np.int64([[5, 9]])},
    )
    assert np.allclose(unread.run(feeds)["logits"], held.run(feeds)["logits"], atol=1e-5)
    model.run("tp-shard")
    assert "against transformers" in str(model.verify())
