"""Generated tokens are those of the same model run on each whole sequence, alone."""

import json

import numpy as np
import pytest
from meshwright.api import Generator, MeshwrightError, Runner, load
from meshwright.runtime.generation.decoder import Decoder
from support import export
from support.decoders import described, greedy, write_decoder, write_json, write_script

PROMPTS = [[5, 6, 7], [8], [9, 10, 11, 12, 13, 14, 15]]


def assert_greedy(completions, count):
    for prompt, completion in zip(PROMPTS, completions, strict=True):
        tokens, scores = greedy(prompt, count)
        assert completion.tokens == tokens
        np.testing.assert_allclose(completion.logits, scores, atol=1e-4)


@pytest.fixture
def widths(monkeypatch):
    """The number of tokens that each run has taken."""
    seen, step = [], Decoder._step

    def counted(self, feeds):
        seen.append(feeds["input_ids"].shape[1])
        return step(self, feeds)

    monkeypatch.setattr(Decoder, "_step", counted)
    return seen


@pytest.mark.parametrize(
    ("generation", "chunk", "expected"),
    [
        ({"padding": "left"}, None, [4, 2, 1, 1, 1, 1, 1, 1]),
        ({"padding": "left"}, 3, [3, 1, 2, 1, 1, 1, 1, 1, 1]),
        ({}, None, [1] * 12),
        ({"padding": "left", "step": 1}, 3, [1] * 12),
    ],
)
def test_unequal_prompts_give_their_own_tokens(tmp_path, widths, generation, chunk, expected):
    with Generator(described(tmp_path, **generation).save(tmp_path / "m.onnx")) as generator:
        for _ in range(2):
            assert_greedy(
                generator.generate(*PROMPTS, max_new_tokens=6, chunk=chunk, logits=True), 6
            )
    assert widths == expected * 2


def test_a_long_prompt_is_read_in_chunks(tmp_path, widths):
    prompt = list(range(20))
    with Generator(write_decoder(tmp_path / "m.onnx")) as generator:
        [completion] = generator.generate(prompt, max_new_tokens=3, chunk=8)
    assert (completion.tokens, completion.logits) == (greedy(prompt, 3)[0], None)
    assert widths == [8, 8, 4, 1, 1]


@pytest.mark.parametrize("padding", [None, "left"])
def test_a_row_ends_while_the_others_go_on(tmp_path, padding):
    expected = [greedy(prompt, 8)[0] for prompt in PROMPTS]
    end = next(token for token in expected[0] if token not in expected[2])
    write_json(tmp_path / "config.json", eos_token_id=[end])
    with Generator(described(tmp_path, padding=padding).save(tmp_path / "m.onnx")) as generator:
        first, _, last = generator.generate(*PROMPTS, max_new_tokens=8)
    assert (first.tokens, first.reason) == (expected[0][: expected[0].index(end) + 1], "end")
    assert (last.tokens, last.reason) == (expected[2], "length")


@pytest.mark.parametrize("cache", [True, False])
def test_a_real_export_on_two_ranks(tmp_path, cache):
    source = export("llama", cache=cache)
    model = load(source.path)
    model.run("tp-shard", ranks=2)
    plan = model.save(tmp_path / "m.onnx")
    assert ("generation" in json.loads(plan.read_text())) is cache
    with Generator(plan) as generator, Runner(source.path) as whole:
        completions = generator.generate(*PROMPTS, max_new_tokens=4, chunk=2, logits=True)
        for prompt, completion in zip(PROMPTS, completions, strict=True):
            ids = np.array([prompt + completion.tokens[:-1]])
            feeds = source.feeds(batch=1, length=ids.shape[1], past=0) | {"input_ids": ids}
            feeds["attention_mask"] = np.ones_like(ids)
            scores = whole.run(feeds)["logits"][0, -4:]
            np.testing.assert_allclose(completion.logits, scores, atol=1e-4)


def test_a_budget_sets_the_chunk_and_warns_of_more(tmp_path, widths):
    model = described(tmp_path, padding="left")
    model.run("stream-memory{budget=1MiB shapes=batch:1,length:4,past:12,total:13}")
    with Generator(model.save(tmp_path / "m.onnx")) as generator:
        [completion] = generator.generate(range(10), max_new_tokens=4)
        assert completion.tokens == greedy(range(10), 4)[0]
        assert (widths, generator.diagnostics) == ([4, 4, 2, 1, 1, 1], [])
        assert_greedy(generator.generate(*PROMPTS, max_new_tokens=9, logits=True), 9)
        [warning] = generator.diagnostics
    assert "batch reaches 3 (planned: 1)" in warning.message
    assert warning.message.endswith("shapes=batch:3,length:4,total:15,past:14")


def test_the_length_limit_is_met_before_any_run(tmp_path, widths):
    with Generator(described(tmp_path, max_length=10).save(tmp_path / "m.onnx")) as generator:
        with pytest.raises(MeshwrightError, match=r"up to 10 tokens.*at most 4 new tokens"):
            generator.generate(*PROMPTS, max_new_tokens=5)
        with pytest.raises(MeshwrightError, match="the prompt has 11; shorten it"):
            generator.generate(range(11))
        assert widths == []
        assert len(generator.generate(PROMPTS[2])[0].tokens) == 4


@pytest.mark.parametrize("kind", ["float16", "bfloat16"])
def test_narrow_logits_come_back_in_f32(tmp_path, kind):
    with Generator(write_script(tmp_path / "m.onnx", [4, 5, 6, 7], kind=kind)) as generator:
        [completion] = generator.generate([1, 1], max_new_tokens=3, logits=True)
    assert (completion.text, completion.logits.dtype) == ("5,6,7", np.float32)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([], {}, "a prompt of at least one token"),
        ([[1], []], {}, "a prompt of at least one token"),
        ([[40]], {}, "token 40 is not in the vocabulary of 40"),
        ([[-1]], {}, "token -1 is not in the vocabulary"),
        ([["a", "b"]], {}, "give several as separate arguments"),
        (["a"], {}, "text needs a tokenizer"),
        ([[1]], {"stop": "a"}, "text needs a tokenizer"),
        ([[1]], {"stop": ""}, "cannot be empty"),
        ([[1]], {"max_new_tokens": 0}, "must be 1 or more"),
        ([[1]], {"top_p": 0}, "top-p must be above 0"),
        ([[1]], {"temperature": float("nan")}, "temperature must be 0 or more"),
        ([[1]], {"inputs": {"x": 1}}, "takes no x"),
    ],
)
def test_bad_requests(tmp_path, prompts, options, message):
    generator = Generator(write_decoder(tmp_path / "m.onnx"))
    with generator, pytest.raises(MeshwrightError, match=message):
        generator.generate(*prompts, **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"generation": None}, "is no decoder"),
        ({"roles": {"ids": "tokens"}}, '"roles" names ids'),
        ({"roles": {"attention_mask": "mask"}}, "gives the tokens to no input"),
        ({"generation": {"logits": "y"}}, '"generation" names y'),
        ({"generation": {"logits": "logits", "step": 4}}, "length is fixed at 4"),
        ({"generation": {"logits": "logits", "encoder": "e"}}, "no plan for the encoder"),
    ],
)
def test_bad_plans(tmp_path, change, message):
    plan = described(tmp_path).save(tmp_path / "m.onnx")
    write_json(plan, **json.loads(plan.read_text()) | change)
    with pytest.raises(MeshwrightError, match=message):
        Generator(plan)
