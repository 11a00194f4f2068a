"""Generating with stages, and with several batches in flight."""

import numpy as np
import pytest
from meshwright.api import Generator, load
from support.decoders import PLACEHOLDER, WEIGHTS, WIDTH, described, greedy, write_model
from support.mpi import TOOL, either_launcher, launch, needs_mpi

PROMPTS = [[5, 9, 2, 7, 11], [3], [8, 4, 6], [1, 2], [20, 21, 22, 23]]


def staged(folder, pipeline="pp-shard{ranks=3}", encoder=None, **generation):
    model = described(folder, encoder, **generation)
    model.run(pipeline)
    return model.save(folder / "m.onnx")


def assert_alone(completion, prompt, **given):
    tokens, scores = greedy(prompt, len(completion.tokens), **given)
    assert completion.tokens == tokens
    np.testing.assert_allclose(completion.logits, scores, atol=1e-3)


@pytest.mark.parametrize("padding", ["left", None])
@pytest.mark.parametrize("micro_batches", [None, 2, 9])
def test_each_row_gets_what_it_would_alone(tmp_path, padding, micro_batches):
    with Generator(staged(tmp_path, padding=padding), threads=1) as generator:
        completions = generator.generate(
            *PROMPTS, max_new_tokens=5, chunk=2, micro_batches=micro_batches, logits=True
        )
    for completion, prompt in zip(completions, PROMPTS, strict=True):
        assert_alone(completion, prompt)


def test_an_encoder_has_stages_too_and_its_results_follow_their_rows(tmp_path):
    plan = staged(tmp_path, "pp-shard", "audio")
    sound = np.random.default_rng(0).standard_normal((3, 1, WIDTH), np.float32) / 8
    with Generator(plan, threads=1) as generator:
        assert generator.runner.plan.linked("audio").stages == [[0], [1]]
        completions = generator.generate(
            *[[1, 2]] * 3, max_new_tokens=3, inputs={"sound": sound}, micro_batches=2, logits=True
        )
    for completion, row in zip(completions, sound, strict=True):
        assert_alone(completion, completion.prompt, context=row @ WEIGHTS["up"] @ WEIGHTS["down"])


def test_image_features_follow_their_rows(tmp_path):
    pixels = np.random.default_rng(0).standard_normal((3, WIDTH), np.float32)
    prompts = [[1, PLACEHOLDER, PLACEHOLDER], [PLACEHOLDER, 4]]
    with Generator(staged(tmp_path, "", "vision"), threads=1) as generator:
        completions = generator.generate(
            *prompts, max_new_tokens=3, inputs={"pixels": pixels}, micro_batches=2, logits=True
        )
    for completion, prompt, own in zip(completions, prompts, np.split(pixels, [2]), strict=True):
        assert_alone(completion, prompt, features=-own, barred=[PLACEHOLDER])


def test_a_state_that_all_stages_use_goes_round_with_a_warning(tmp_path):
    text = f"""g (int64[batch, 1] input_ids, float[batch, 1, {WIDTH}] past_x)
        => (float[batch, 1, 40] logits, float[batch, 1, {WIDTH}] present_x) {{
        word = Gather(words, input_ids)
        x = Add(word, past_x)
        wide = MatMul(x, up)
        narrow = MatMul(wide, down)
        logits = MatMul(narrow, head)
        top = ReduceMax<keepdims = 1>(logits, last)
        present_x = Div(narrow, top) }}"""
    source = write_model(tmp_path / "source.onnx", text, WEIGHTS | {"last": np.array([-1])})
    model = load(source)
    assert "several stages use the state past_x" in str(model.run("pp-shard"))
    tokens = []
    for path in (source, model.save(tmp_path / "m.onnx")):
        with Generator(path, threads=1) as generator:
            rows = generator.generate(*PROMPTS, max_new_tokens=4, micro_batches=2)
        tokens.append([row.tokens for row in rows])
    assert tokens[0] == tokens[1]


@either_launcher
def test_processes_generate_the_same(tmp_path, start):
    staged(tmp_path, "tp-shard{ranks=2},pp-shard{ranks=2}", padding="left")
    prompts = [f"--prompt-ids={','.join(map(str, prompt))}" for prompt in PROMPTS]
    flags = [*prompts, "--max-new-tokens=4", "--chunk=2", "-o", "out.npz"]
    done = start(tmp_path, 4, [*TOOL[:3], *flags])
    assert done.returncode == 0, done.stderr
    results = np.load(tmp_path / "out.npz")
    for row, prompt in enumerate(PROMPTS):
        tokens, scores = greedy(prompt, 4)
        assert results["tokens"][row].tolist() == tokens
        np.testing.assert_allclose(results["logits"][row], scores, atol=1e-3)


OVERLAP = """
import pathlib, time
from meshwright.runtime.generation.generator import Generator
from meshwright.runtime.rank import Rank

execute, runs = Rank.execute, []

def in_company(rank, feeds):
    # Run n of the last stage goes on only once the first has begun run n + 1.
    runs.append(pathlib.Path(f"{rank.index}.{len(runs)}").touch())
    while rank.index == 1 and len(runs) < 6 and not pathlib.Path(f"0.{len(runs)}").exists():
        time.sleep(0.01)
    return execute(rank, feeds)

Rank.execute = in_company
# Each of two micro-batches reads its prompts in two chunks, and then runs once more.
Generator("m.plan.json").generate(*[[1, 2, 3, 4]] * 128, max_new_tokens=2)
pathlib.Path(f"runs.{len(runs)}").touch()
"""


@needs_mpi
def test_the_stages_work_at_the_same_time(tmp_path):
    staged(tmp_path, "pp-shard")
    done = launch(tmp_path, 2, ["-c", OVERLAP])
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "runs.6").exists()
