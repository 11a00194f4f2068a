from unittest.mock import Mock

import numpy as np
import pytest
from meshwright.api import Generator, MeshwrightError
from meshwright.api.run_tool import run_tool
from meshwright.base.windows import text_windows
from support.decoders import (
    WEIGHTS,
    byte_tokenizer,
    described,
    reference,
    write_json,
    write_script,
)
from tokenizers import processors

TOKENS = np.random.default_rng(0).integers(0, 39, 26)
WINDOWS = TOKENS[:24].reshape(3, 8)


def loss(before, token, **given):
    scores = reference(list(before), **given).astype(np.float64)
    return np.log(np.exp(scores).sum()) - scores[token]


def expected(windows):
    return np.exp(np.mean([loss(w[:i], w[i]) for w in windows for i in range(1, len(w))]))


@pytest.mark.parametrize(
    ("pipeline", "generation", "chunk"),
    [("", {}, None), ("", {"step": 1}, None), ("tp-shard", {}, 3), ("pp-shard", {}, 3)],
)
def test_it_is_that_of_the_model_without_a_cache(pipeline, generation, chunk, tmp_path):
    model = described(tmp_path, **generation)
    model.run(pipeline, ranks=2)
    with Generator(model.save(tmp_path / "m.onnx")) as generator:
        found = generator.perplexity(TOKENS, window=8, chunk=chunk)
        assert found == (pytest.approx(expected(WINDOWS), rel=1e-4), 21)
        short = generator.perplexity(TOKENS[:5])
        assert short.value == pytest.approx(expected([TOKENS[:5]]), rel=1e-4)


def test_an_encoder_reads_the_first_half_of_each_window(tmp_path):
    write_json(tmp_path / "config.json", decoder_start_token_id=2)
    losses = [
        loss([2, *w[4:i]], w[i], context=WEIGHTS["words"][w[:4]].sum(0))
        for w in WINDOWS
        for i in range(4, 8)
    ]
    with Generator(described(tmp_path, "source").save(tmp_path / "m.onnx")) as generator:
        found = generator.perplexity(TOKENS, window=8)
    assert found == (pytest.approx(np.exp(np.mean(losses)), rel=1e-4), 12)


def test_the_command_reads_text_or_ids(tmp_path, capsys):
    tokenizer = byte_tokenizer()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    model = write_script(tmp_path / "m.onnx", tokenizer.encode("bcd").ids)
    (tmp_path / "t.txt").write_text("abcdzzzzabcdzzzz")
    np.savez(tmp_path / "t.npz", input_ids=tokenizer.encode("abcdzzzzabcdzzzz").ids)
    rows = np.pad([tokenizer.encode("abcdzzzz").ids] * 2, [(0, 0), (3, 0)], constant_values=-1)
    np.savez(tmp_path / "padded.npz", input_ids=rows.clip(0), attention_mask=rows >= 0)
    for name in ("t.txt", "t.npz", "padded.npz"):
        flags = ["--perplexity", str(tmp_path / name), "--window=4", "--windows=2"]
        assert run_tool([str(model), *flags]) == 0
        assert capsys.readouterr().out == f"perplexity {(299 + np.e) / np.e:.3f} on 6 tokens\n"


def test_every_window_starts_as_a_text_does():
    tokenizer = byte_tokenizer()
    a, b = tokenizer.encode("ab").ids
    special = [("<s>", 1), ("</s>", 2)]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=special)
    assert text_windows(tokenizer, "abbaa", 3, None).tolist() == [[1, a, b], [1, b, a]]


def test_a_long_text_is_encoded_only_where_windows_are_taken(monkeypatch):
    monkeypatch.setattr("meshwright.base.windows._LONGEST_PIECE", 64)
    tokenizer, text = byte_tokenizer(), "a" * 640 + "b" * 640
    a, b = tokenizer.encode("ab").ids
    spy = Mock(wraps=tokenizer)
    assert text_windows(spy, text, 4, 2).tolist() == [[a] * 4, [b] * 4]
    assert sum(len(call.args[0]) for call in spy.encode.call_args_list) == 128
    assert text_windows(tokenizer, text, 4, None).tolist() == [[a] * 4] * 160 + [[b] * 4] * 160


@pytest.mark.parametrize(
    ("tokens", "window", "message"),
    [([1], None, "at least 2 tokens"), ([1, 40], None, "vocabulary"), (TOKENS, 20, "up to 16")],
)
def test_bad_requests(tokens, window, message, tmp_path):
    plan = described(tmp_path, max_length=16).save(tmp_path / "m.onnx")
    with Generator(plan) as generator, pytest.raises(MeshwrightError, match=message):
        generator.perplexity(tokens, window=window)


@pytest.mark.parametrize("flags", ["--window 4", "--perplexity t.txt --prompt a"])
def test_bad_usage(flags):
    with pytest.raises(SystemExit, match="2"):
        run_tool(["m.onnx", *flags.split()])
