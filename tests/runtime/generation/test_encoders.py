import numpy as np
import pytest
from meshwright.api import Generator, MeshwrightError
from support.decoders import PLACEHOLDER, WEIGHTS, WIDTH, described, greedy, reference, write_json

SOUND = np.random.default_rng(1).standard_normal((2, 1, WIDTH), np.float32) / 4
HEARD = SOUND @ WEIGHTS["up"] @ WEIGHTS["down"]
PIXELS = np.random.default_rng(2).standard_normal((5, WIDTH), np.float32)


def opened(folder, encoder, pipeline="canonicalize", padding=None, **rules):
    write_json(folder / "generation_config.json", **rules)
    model = described(folder, encoder, padding=padding)
    model.run(pipeline, ranks=2)
    return Generator(model.save(folder / "out" / "m.onnx"))


@pytest.mark.parametrize("pipeline", ["canonicalize", "tp-shard", "stream-memory{budget=1MiB}"])
def test_the_prompt_goes_to_an_encoder_of_tokens(tmp_path, pipeline):
    prompts = [[5, 6, 7], [8]]
    with opened(tmp_path, "source", pipeline, decoder_start_token_id=2) as generator:
        for _ in range(2):
            completions = generator.generate(*prompts, max_new_tokens=5, logits=True)
    for prompt, completion in zip(prompts, completions, strict=True):
        tokens, scores = greedy([2], 5, context=WEIGHTS["words"][prompt].sum(0))
        assert completion.tokens == tokens
        np.testing.assert_allclose(completion.logits, scores, atol=1e-4)


def test_a_forced_first_token_is_applied_and_a_penalty_is_not(tmp_path):
    rules = {"bos_token_id": 2, "forced_bos_token_id": 3, "repetition_penalty": 2, "num_beams": 1}
    with opened(tmp_path, "source", **rules) as generator:
        [completion] = generator.generate([8], max_new_tokens=5)
        assert [each.message for each in generator.diagnostics] == [
            "not applied: repetition_penalty"
        ]
    assert completion.tokens == [3, *greedy([2, 3], 4, context=WEIGHTS["words"][8])[0]]


def test_speech_opens_with_its_language_and_task(tmp_path):
    languages, barred = [20, 21, 22, 23], [1, 4, 9, 16, 25, 36]
    rules = {
        "decoder_start_token_id": 2,
        "forced_decoder_ids": [[1, None], [2, 30]],
        "lang_to_id": {f"<{token}>": token for token in languages},
        "no_timestamps_token_id": 31,
        "suppress_tokens": [*barred, 50000],
        "begin_suppress_tokens": [token for token in range(40) if token != 7],
    }
    with opened(tmp_path, "audio", "tp-shard", **rules) as generator:
        plain = generator.generate(inputs={"sound": SOUND}, max_new_tokens=5)
        begun = generator.generate([2, 5], [6], inputs={"sound": SOUND}, max_new_tokens=5)
    found = [languages[reference([2], context)[languages].argmax()] for context in HEARD]
    starts = [[2, found[0], 30, 31], [2, found[1], 30, 31], [2, 5], [2, found[1], 30, 31, 6]]
    for start, context, completion in zip(starts, [*HEARD, *HEARD], plain + begun, strict=True):
        assert completion.tokens == [7, *greedy([*start, 7], 4, barred, context=context)[0]]


@pytest.mark.parametrize(
    ("chosen", "language", "task"),
    [
        ({"language": "hi"}, 21, 30),
        ({"language": "<|en|>", "task": "translate"}, 20, 31),
        ({"task": "translate"}, None, 31),
        ({"language": "hindi"}, None, 30),
    ],
)
def test_a_fine_tuned_models_language_and_task(tmp_path, chosen, language, task):
    rules = {
        "decoder_start_token_id": 2,
        "forced_decoder_ids": [[1, 9], [2, 9]],
        "lang_to_id": {"<|en|>": 20, "<|hi|>": 21},
        "task_to_id": {"transcribe": 30, "translate": 31},
    }
    with opened(tmp_path, "audio", **rules, **chosen) as generator:
        [completion] = generator.generate(inputs={"sound": SOUND[:1]}, max_new_tokens=1)
        assert bool(generator.diagnostics) == (chosen.get("language") == "hindi")
    detected = 20 + reference([2], HEARD[0])[20:22].argmax()
    assert completion.prompt == [2, language or detected, task]


def test_sound_is_rounded_to_the_models_type(tmp_path):
    with opened(tmp_path, "audio", bos_token_id=2) as generator:
        exact, wide = (
            generator.generate(inputs={"sound": sound}, max_new_tokens=3)
            for sound in (SOUND, SOUND.astype(np.float64))
        )
    assert wide == exact


@pytest.mark.parametrize(
    ("rules", "prompts", "inputs", "message"),
    [
        ({"bos_token_id": 2}, [], {}, "the encoder needs sound"),
        ({"bos_token_id": 2}, [[2]], {"sound": SOUND}, "a batch of 2, with 1 prompt"),
        ({}, [], {"sound": SOUND}, "no decoder_start_token_id"),
    ],
)
def test_bad_speech_requests(tmp_path, rules, prompts, inputs, message):
    generator = opened(tmp_path, "audio", **rules)
    with generator, pytest.raises(MeshwrightError, match=message):
        generator.generate(*prompts, inputs=inputs)


@pytest.mark.parametrize("padding", [None, "left"])
@pytest.mark.parametrize("chunk", [None, 2])
def test_each_placeholder_gets_its_row_of_features(tmp_path, padding, chunk):
    image = PLACEHOLDER
    prompts = [[1, image, image, image, 2, 3], [4, 5, 6], [image, 7, image, 8]]
    with opened(tmp_path, "vision", padding=padding) as generator:
        completions = generator.generate(
            *prompts, inputs={"pixels": PIXELS}, max_new_tokens=4, chunk=chunk, logits=True
        )
    for prompt, rows, completion in zip(
        prompts, np.split(-PIXELS, [3, 3]), completions, strict=True
    ):
        tokens, scores = greedy(prompt, 4, [image], features=rows)
        assert completion.tokens == tokens
        np.testing.assert_allclose(completion.logits, scores, atol=1e-4)


def test_a_prompt_without_placeholders_needs_no_encoder(tmp_path):
    with opened(tmp_path, "vision") as generator:
        (tmp_path / "out" / "m_vision.onnx").unlink()
        [completion] = generator.generate([4, 5], inputs={"pixels": PIXELS}, max_new_tokens=3)
        assert "pixels is not used" in generator.diagnostics[0].message
    assert completion.tokens == greedy([4, 5], 3, [PLACEHOLDER])[0]


def test_placeholders_and_features_must_agree(tmp_path):
    message = r"1 placeholder \(token 39\).* gave 5 rows"
    with opened(tmp_path, "vision") as generator, pytest.raises(MeshwrightError, match=message):
        generator.generate([PLACEHOLDER], inputs={"pixels": PIXELS})
