"""Decoders as Optimum merges them under an If, and as onnxruntime-genai's builder writes them."""

import numpy as np
import onnx
import pytest
from meshwright.api import Generator, MeshwrightError, Runner, load
from support import compile_model
from support.decoders import VOCABULARY, WEIGHTS, WIDTH, write_json, write_model

PROMPTS = [[5, 6, 7, 8, 9], [3]]
CROSS = WEIGHTS["down"][:WIDTH]


def write_merged(path, has_encoder=False):
    """As in Optimum's, the later branch has no causal mask, and returns a dummy for the source."""

    def branch(name, keys, mask, cross):
        mixing = f"source = ReduceSum({cross}, one)\n x = Add(word, source)" if has_encoder else ""
        own = "MatMul(encoder_hidden_states, cross)" if name == "first" else "Identity(dummy)"
        return f"""{name} () => (y, keys{", kept" * has_encoder}) {{
            word = Gather(words, input_ids)
            {f"kept = {own}" * has_encoder}
            {mixing or "x = Identity(word)"}
            wide = MatMul(x, up)
            bent = Tanh(wide)
            q = MatMul(bent, down)
            keys = {keys}
            across = Transpose<perm = [0, 2, 1]>(keys)
            scores = MatMul(q, across)
            bounded = Sin(scores)
            shares = {mask}(bounded)
            mixed = MatMul(shares, keys)
            y = MatMul(mixed, head)
        }}"""

    later = branch("later", "Concat<axis = 1>(past_key, q)", "Identity", "past_encoder_key")
    first = branch("first", "Identity(q)", "Trilu<upper = 0>", "kept")
    source = f"float[batch, source, {WIDTH}]"
    text = f"""g (int64[batch, length] input_ids, float[batch, past, {WIDTH}] past_key,
        {f"{source} encoder_hidden_states, {source} past_encoder_key," * has_encoder}
        bool[1] use_cache_branch) => (float[batch, length, {VOCABULARY}] logits,
        float[batch, total, {WIDTH}] present_key{f", {source} present_encoder_key" * has_encoder})
        {{ logits, present_key{", present_encoder_key" * has_encoder} =
            If(use_cache_branch) <then_branch = {later}, else_branch = {first}> }}"""
    model = onnx.load(write_model(path, text))
    extra = {"cross": CROSS, "one": np.array([1]), "dummy": np.zeros((0, 1, WIDTH), np.float32)}
    stored = (onnx.numpy_helper.from_array(array, n) for n, array in (WEIGHTS | extra).items())
    model.graph.initializer.extend(stored)
    onnx.save(model, path)
    return path


def greedy(tokens, count, source=0):
    tokens, scores = list(tokens), []
    for _ in range(count):
        q = np.tanh((WEIGHTS["words"][tokens] + source) @ WEIGHTS["up"]) @ WEIGHTS["down"]
        scores.append(np.sin(q @ q[-1]) @ q @ WEIGHTS["head"])
        tokens.append(int(scores[-1].argmax()))
    return tokens[-count:], np.array(scores)


def check(completion, expected):
    tokens, scores = expected
    assert completion.tokens == tokens
    np.testing.assert_allclose(completion.logits, scores, atol=1e-3 * np.abs(scores).max())


def test_a_merged_decoder_reads_its_prompt_in_the_first_branch(tmp_path):
    compiled = compile_model(write_merged(tmp_path / "m.onnx"), tmp_path, "tp-shard")
    assert compiled.plan["roles"]["use_cache_branch"] == "cached"
    with Generator(compiled.path) as generator:
        alone = generator.generate(PROMPTS[0], max_new_tokens=4, chunk=2, logits=True)
        together = generator.generate(*PROMPTS, max_new_tokens=2, logits=True)
    check(alone[0], greedy(PROMPTS[0], 4))
    for prompt, completion in zip(PROMPTS, together, strict=True):
        check(completion, greedy(prompt, 2))


@pytest.mark.parametrize("has_encoder", [False, True])
def test_verification_takes_both_branches(tmp_path, has_encoder):
    write_merged(path := tmp_path / "decoder_model_merged.onnx", has_encoder)
    first, second = load(path).verify().feeds
    assert "=0" in first and "=1," in second


def test_the_keys_of_the_source_are_kept_from_the_first_run(tmp_path):
    write_json(tmp_path / "generation_config.json", decoder_start_token_id=2)
    text = f"""g (int64[batch, source] input_ids) => (float[batch, source, {WIDTH}] y)
        {{ y = Gather(words, input_ids) }}"""
    encoder = write_model(tmp_path / "encoder.onnx", text)
    compiled = compile_model(write_merged(tmp_path / "m.onnx", True), tmp_path, "tp-shard")
    with Generator(compiled.path, encoder=encoder) as generator:
        for prompt in PROMPTS:
            [completion] = generator.generate(prompt, max_new_tokens=4, logits=True)
            check(completion, greedy([2], 4, WEIGHTS["words"][prompt].sum(0) @ CROSS))
    with Generator(compiled.path) as generator, pytest.raises(MeshwrightError, match="--encoder"):
        generator.generate([1])


@pytest.mark.parametrize(("cached", "inputs"), [(0, 1), (1, 2)])
def test_each_branch_generates_by_itself(tmp_path, cached, inputs):
    model = load(write_merged(tmp_path / "m.onnx"), input_values={"use_cache_branch": cached})
    model.run("tp-shard")
    assert "onnx.If" not in model.text()
    path = model.save(tmp_path / "out" / "m.onnx")
    model.verify(path)
    with Generator(path) as generator:
        assert len(generator.runner.inputs) == inputs
        check(*generator.generate(PROMPTS[0], max_new_tokens=3, logits=True), greedy(PROMPTS[0], 3))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"use_cache": 1}, "which is no input"),
        ({"use_cache_branch": 2}, "cannot hold 2"),
        ({"input_ids": 1}, "only numbers of a fixed shape"),
    ],
)
def test_values_that_do_not_fit_are_refused(tmp_path, values, message):
    with pytest.raises(MeshwrightError, match=message):
        load(write_merged(tmp_path / "m.onnx"), input_values=values)


def write_genai(path):
    """Packed projections, rotation inside the attention, and caches of an unstated head size."""
    cache = "float[batch, 2, {0}, head] {1}_0_key, float[batch, 2, {0}, head] {1}_0_value"
    model = onnx.parser.parse_model(f"""
    <ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>
    g (int64[batch, length] input_ids, int64[batch, total] attention_mask,
       {cache.format("past", "past")})
    => (float[batch, length, {VOCABULARY}] logits, {cache.format("total", "present")})
    <int64[1] ones = {{1}}, int64 one = {{1}}> {{
        counts = ReduceSum(attention_mask, ones)
        last = Sub(counts, one)
        seqlens = Cast<to = 6>(last)
        shape = Shape(attention_mask)
        width = Gather(shape, one)
        total = Cast<to = 6>(width)
        x = Gather(words, input_ids)
        qkv = MatMul(x, packed)
        mixed, present_0_key, present_0_value = com.microsoft.GroupQueryAttention
            <num_heads = 4, kv_num_heads = 2, do_rotary = 1>
            (qkv, "", "", past_0_key, past_0_value, seqlens, total, cos, sin)
        narrow = MatMul(mixed, down)
        logits = MatMul(narrow, head)
    }}""")
    random = np.random.default_rng(0)
    angles = np.outer(np.arange(32), 0.5 ** np.arange(8)).astype(np.float32)
    extra = {"cos": np.cos(angles), "sin": np.sin(angles)}
    extra["packed"] = random.standard_normal((WIDTH, 128), np.float32) / 2
    stored = (onnx.numpy_helper.from_array(array, n) for n, array in (WEIGHTS | extra).items())
    model.graph.initializer.extend(stored)
    onnx.save(model, path)
    return path


def test_a_genai_build_generates_until_its_own_end_token(tmp_path):
    source, tokens = write_genai(tmp_path / "model.onnx"), list(PROMPTS[0])
    empty = dict.fromkeys(("past_0_key", "past_0_value"), np.zeros((1, 2, 0, 16), np.float32))
    with Runner(source) as runner:
        for _ in range(4):
            feeds = {"input_ids": [tokens], "attention_mask": [[1] * len(tokens)]}
            tokens.append(int(runner.run(feeds | empty)["logits"][0, -1].argmax()))
    new = tokens[-4:]
    write_json(tmp_path / "genai_config.json", model={"eos_token_id": new[-1]})
    compiled = compile_model(source, tmp_path, "tp-shard")
    assert set(empty) <= set(compiled.plan["split"])
    assert "head=" not in str(compiled.model.verify(compiled.path))
    with Generator(compiled.path) as generator:
        [completion] = generator.generate(PROMPTS[0], max_new_tokens=9)
    assert completion.tokens == new[: new.index(new[-1]) + 1]


@pytest.mark.parametrize("prompts", [[[5, 6, 7, 8, 9, 4], [3]], [[5, 6, 7, 8], [3, 4, 5, 6]]])
def test_a_genai_build_reads_a_batch_of_any_lengths(tmp_path, prompts):
    compiled = compile_model(write_genai(tmp_path / "model.onnx"), tmp_path)
    with Generator(compiled.path) as generator:
        together = generator.generate(*prompts, max_new_tokens=2, chunk=2, logits=True)
        for prompt, completion in zip(prompts, together, strict=True):
            [alone] = generator.generate(prompt, max_new_tokens=2, chunk=2, logits=True)
            check(completion, (alone.tokens, alone.logits))


@pytest.mark.parametrize(
    ("write", "reason"), [(write_genai, "writes each row at"), (write_merged, "--input-values")]
)
def test_a_remark_says_why_no_cache_is_divided(tmp_path, write, reason):
    assert reason in str(load(write(tmp_path / "m.onnx")).run("cp-shard{cache}"))


def test_a_merged_decoder_that_cannot_be_staged_names_the_way_out(tmp_path):
    with pytest.raises(MeshwrightError, match="an If is never cut"):
        load(write_merged(tmp_path / "m.onnx")).run("pp-shard")
