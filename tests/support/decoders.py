"""Toy decoders and encoders, with the same computation in numpy and without a cache."""

import json

import numpy as np
import onnx
import onnx.parser
from meshwright.api import load
from meshwright.base.plan import Generation, StatePair
from meshwright.ir.graph import graphs
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCABULARY, WIDTH, POSITIONS, PLACEHOLDER = 40, 16, 64, 39
_draws = np.random.default_rng(0)
WEIGHTS = {
    name: _draws.standard_normal(shape, np.float32) * np.float32(0.5)
    for name, shape in {
        "words": (VOCABULARY, WIDTH),
        "places": (POSITIONS, WIDTH),
        "up": (WIDTH, 64),
        "down": (64, WIDTH),
        "head": (WIDTH, VOCABULARY),
    }.items()
}
ROLES = {"input_ids": "tokens", "attention_mask": "mask", "position_ids": "positions"}
STATES = tuple(StatePair(f"past_key_{i}", f"present_key_{i}", 1) for i in range(2))

_LAYER = """
    present_key_{0} = Concat<axis = 1>(past_key_{0}, x{0})
    keys{0} = Transpose<perm = [0, 2, 1]>(present_key_{0})
    scores{0} = MatMul(x{0}, keys{0})
    masked{0} = Where(allowed, scores{0}, never)
    shares{0} = Softmax(masked{0})
    mixed{0} = MatMul(shares{0}, present_key_{0})
    x{1} = Sin(mixed{0})
"""
_INPUTS = {
    None: ("", "x = Identity(embedded)"),
    "source": (
        f", float[batch, source, {WIDTH}] memory, int64[batch, source] source_mask",
        """weights = Cast<to = 1>(source_mask)
        row = Unsqueeze(weights, one)
        context = MatMul(row, memory)
        x = Add(embedded, context)""",
    ),
    "audio": (f", float[batch, 1, {WIDTH}] memory", "x = Add(embedded, memory)"),
    "vision": (
        f", float[rows, {WIDTH}] features",
        """is_image = Equal(input_ids, placeholder)
        where = NonZero(is_image)
        indices = Transpose(where)
        x = ScatterND(embedded, indices, features)""",
    ),
}
_ENCODERS = {
    "source": (
        f"""g (int64[batch, source] input_ids, int64[batch, source] attention_mask)
        => (float[batch, source, {WIDTH}] memory) {{ memory = Gather(words, input_ids) }}""",
        {"input_ids": "tokens", "attention_mask": "mask"},
    ),
    "audio": (
        f"""g (float[batch, 1, {WIDTH}] sound) => (float[batch, 1, {WIDTH}] memory) {{
        wide = MatMul(sound, up)
        memory = MatMul(wide, down) }}""",
        {"sound": "data"},
    ),
    "vision": (
        f"g (float[rows, {WIDTH}] pixels) => (float[rows, {WIDTH}] features) "
        "{ features = Neg(pixels) }",
        {"pixels": "data"},
    ),
}


def write_model(path, text, weights=WEIGHTS):
    model = onnx.parser.parse_model('<ir_version: 11, opset_import: ["" : 24]>\n' + text)
    used = {name for node in model.graph.node for name in node.input}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name) for name, array in weights.items() if name in used
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    return path


def write_decoder(path, encoder=None):
    """Two layers of attention. A token that may attend to nothing puts NaN into the cache."""
    ports, mixing = _INPUTS[encoder]
    cache = ", ".join(f"float[batch, past, {WIDTH}] {state.input}" for state in STATES)
    present = ", ".join(f"float[batch, total, {WIDTH}] {state.output}" for state in STATES)
    text = f"""g (int64[batch, length] input_ids, int64[batch, total] attention_mask,
        int64[batch, length] position_ids, {cache}{ports})
        => (float[batch, length, {VOCABULARY}] logits, {present})
        <int64 zero = {{0}}, int64 step = {{1}}, int64[1] one = {{1}},
         int64 placeholder = {{{PLACEHOLDER}}}> {{
        word = Gather(words, input_ids)
        place = Gather(places, position_ids)
        embedded = Add(word, place)
        {mixing}
        wide = MatMul(x, up)
        bent = Tanh(wide)
        narrow = MatMul(bent, down)
        x0 = Sin(narrow)
        past_shape = Shape(past_key_0)
        seen = Gather(past_shape, step)
        mask_shape = Shape(attention_mask)
        count = Gather(mask_shape, step)
        columns = Range(zero, count, step)
        new = Range(seen, count, step)
        lines = Unsqueeze(new, one)
        causal = LessOrEqual(columns, lines)
        real = Cast<to = 9>(attention_mask)
        real_keys = Unsqueeze(real, one)
        allowed = And(causal, real_keys)
        {_LAYER.format(0, 1)}{_LAYER.format(1, 2)}
        logits = MatMul(x2, head)
    }}"""
    return write_model(path, text, WEIGHTS | {"never": np.array(-np.inf, np.float32)})


def described(folder, encoder=None, **generation):
    """The toy decoder as a `Model` with roles, and with one of the `_ENCODERS` if asked."""
    model = load(write_decoder(folder / "decoder.onnx", encoder))
    [graph] = graphs(model.module)
    extra = {"source": {"source_mask": "source_mask"}, "vision": {"features": "features"}}
    graph.roles = ROLES | extra.get(encoder, {})
    placeholder = PLACEHOLDER if encoder == "vision" else None
    graph.generation = Generation(
        "logits", STATES, encoder=encoder, placeholder=placeholder, **generation
    )
    if encoder:
        text, roles = _ENCODERS[encoder]
        [further] = graphs(load(write_model(folder / "encoder.onnx", text)).module)
        further.detach()
        further.sym_name, further.roles = encoder, roles
        model.module.body.block.add_op(further)
    return model


def reference(tokens, context=0, features=None):
    """The toy decoder's scores for the token after `tokens`."""
    x = WEIGHTS["words"][tokens] + WEIGHTS["places"][: len(tokens)] + context
    if features is not None:
        x[np.equal(tokens, PLACEHOLDER)] = features
    x = np.sin(np.tanh(x @ WEIGHTS["up"]) @ WEIGHTS["down"])
    for _ in STATES:
        shares = np.tril(np.exp(x @ x.T))
        x = np.sin(shares / shares.sum(1, keepdims=True) @ x)
    return x[-1] @ WEIGHTS["head"]


def greedy(prompt, count, barred=(), **given):
    """The tokens that follow `prompt`, and their scores."""
    tokens, scores = list(prompt), []
    for _ in range(count):
        scores.append(reference(tokens, **given))
        allowed = np.where(np.isin(np.arange(VOCABULARY), barred), -np.inf, scores[-1])
        tokens.append(int(allowed.argmax()))
    return tokens[len(prompt) :], np.stack(scores)


def write_script(path, script, size=300, kind="float"):
    """A decoder that says `script[n]` after n + 1 tokens. Its state counts them, one at a time."""
    scores = np.zeros((len(script), size), np.float32)
    scores[np.arange(len(script)), script] = 1
    code = {"float": 1, "float16": 10, "bfloat16": 16}[kind]
    text = f"""g (int64[batch, 1] input_ids, int64[batch, 1] past_count)
        => ({kind}[batch, 1, {size}] logits, int64[batch, 1] present_count) <int64 one = {{1}}> {{
        present_count = Add(past_count, one)
        found = Gather(scores, past_count)
        logits = Cast<to = {code}>(found)
    }}"""
    return write_model(path, text, {"scores": scores})


def byte_tokenizer():
    """One token for each byte, then `<s>`, `</s>` and `<turn>`."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<turn>"])
    return tokenizer


def write_json(path, **content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
