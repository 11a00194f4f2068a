"""KV caches that stay in place give what copied ones do."""

import numpy as np
import pytest
from meshwright.api import Generator, Runner, load
from meshwright.runtime.caches import Cache, capacity
from meshwright.runtime.steps import Segment
from support.checkpoints import greedy, save

PROMPTS = [list(range(3, 63)), [7, 8, 9]]


def compiled(kind, folder, pipeline="", **options):
    reference = save(kind, folder / "checkpoint", max_position_embeddings=128)
    model = load(folder / "checkpoint", **options)
    model.run(pipeline, ranks=2)
    return reference, model.save(folder / "out" / "m.onnx")


@pytest.mark.parametrize(
    ("kind", "pipeline", "caches"),
    [("llama", "tp-shard", 4), ("llama", "pp-shard", 2), ("window", "", 4), ("convolution", "", 2)],
)
def test_tokens_are_right_when_the_buffer_grows(tmp_path, kind, pipeline, caches):
    reference, plan = compiled(kind, tmp_path, pipeline)
    with Generator(plan) as generator:
        assert len(generator.runner.ranks[0].caches.inputs) == caches
        completions = generator.generate(*PROMPTS, max_new_tokens=8, chunk=25, logits=True)
    for prompt, completion in zip(PROMPTS, completions, strict=True):
        _, logits = greedy(reference, prompt, 8)
        np.testing.assert_allclose(completion.logits, logits, atol=1e-4 * np.abs(logits).max())


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
def test_a_step_writes_into_the_buffer_that_it_was_given(tmp_path, dtype):
    _, plan = compiled("llama", tmp_path, dtype=dtype)
    steps = [
        {"input_ids": [ids], "attention_mask": [[1] * places[-1]], "position_ids": [places]}
        for ids, places in (([5, 6], [1, 2]), ([7], [3]))
    ]
    with Generator(plan, optimize=False) as generator:
        decoder, buffers = generator.runner, []
        held = decoder.start(1, {})
        empty = decoder.state()
        for feeds in steps:
            decoder.run(feeds)
            cache = held.parts[0]["past_key_values.1.key"]
            assert isinstance(cache, Cache)
            buffers.append(cache.buffer)
        found = decoder.state()
        carry = {state.output: state.input for state in decoder.generation.states}
    assert buffers[0] is buffers[1]
    with Runner(plan, carry=carry, optimize=False) as copying:
        copying.run(steps[0] | empty)
        copying.run(steps[1])
        for name, expected in copying.state().items():
            assert expected.shape == (1, 3, 3, 8)
            np.testing.assert_allclose(found[name].astype("f4"), expected.astype("f4"), atol=1e-5)


def test_buffers_have_little_to_spare_and_seldom_move():
    sizes = [capacity(length) for length in range(1, 1 << 17)]
    assert all(0 <= size - n <= max(63, n // 16) for n, size in enumerate(sizes, 1))
    assert sum(set(sizes)) < 25 * sizes[-1]


def test_tokens_replay_every_session_and_keep_their_own_logits(tmp_path):
    _, plan = compiled("llama", tmp_path, "tp-shard")
    with Generator(plan) as generator:
        decoder, logits, copies = generator.runner, [], []
        held = decoder.start(1, {})
        for place in range(4):
            mask = [[1] * (place + 1)]
            feeds = {"input_ids": [[5 + place]], "attention_mask": mask, "position_ids": [[place]]}
            logits.append(decoder.run(feeds)["logits"])
            copies.append(logits[-1].copy())
        replays = held.parts[0]["past_key_values.1.key"].replays
        kinds = [isinstance(step, Segment) for step in decoder.ranks[0].steps]
    assert [replay is not None for replay in replays.values()] == kinds
    np.testing.assert_array_equal(logits, copies)
    assert len({each.tobytes() for each in logits}) == 4
