"""The peers of decoding.py: their forms of the model, and a greedy loop for each.

A loop is `generate(prompt, count, tick)`, which calls `tick` for each token and returns them all.
"""

import json
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np


def kept(checkpoint, name, make):
    """A folder that `make` fills once."""
    folder = Path(__file__).parents[1] / "build" / "benchmarks" / f"{Path(checkpoint).name}-{name}"
    if not folder.exists():
        (partial := folder.with_name(f"{folder.name}.partial")).mkdir(parents=True, exist_ok=True)
        make(partial)
        partial.rename(folder)
    return folder


def _model(checkpoint):
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32).eval()


def exported(checkpoint):
    """torch's export of a step with a cache. Like ours, it scores the last position only."""

    def make(folder):
        import torch
        from checkpoints import with_cache

        step, inputs, axes = with_cache(_model(checkpoint))
        torch.onnx.export(step, inputs, folder / "m.onnx", dynamic_shapes=axes, verbose=False)

    return kept(checkpoint, "step", make) / "m.onnx"


def onnxruntime(model, threads):
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    session = ort.InferenceSession(model, options)
    ports = session.get_inputs()

    def generate(prompt, count, tick):
        past = [np.zeros((1, p.shape[1], 0, p.shape[3]), np.float32) for p in ports[3:]]
        tokens, done = list(prompt), 0
        for _ in range(count):
            total = len(tokens)
            new = [tokens[done:], [1] * total, range(done, total)]
            arrays = [*(np.array([each], np.int64) for each in new), *past]
            logits, *past = session.run(
                None, {p.name: a for p, a in zip(ports, arrays, strict=True)}
            )
            tokens.append(int(logits[0, -1].argmax()))
            done = total
            tick()
        return tokens[len(prompt) :]

    return generate


def built_for_genai(checkpoint):
    def make(folder):
        builder = [sys.executable, "-P", "-m", "onnxruntime_genai.models.builder", "-p", "fp32"]
        flags = ["-e", "cpu", "-i", checkpoint, "-o", folder, "-c", folder / "cache"]
        subprocess.run([*builder, *flags], check=True, stdout=sys.stderr)

    return find_spec("onnxruntime_genai") and kept(checkpoint, "genai", make)


def genai(model, threads):
    import onnxruntime_genai as og

    config = og.Config(model)
    session = {"session_options": {"intra_op_num_threads": threads}}
    config.overlay(json.dumps({"model": {"decoder": session}}))
    loaded = og.Model(config)

    def generate(prompt, count, tick):
        settings = og.GeneratorParams(loaded)
        settings.set_search_options(max_length=len(prompt) + count, do_sample=False)
        generator = og.Generator(loaded, settings)
        generator.append_tokens(prompt)
        while not generator.is_done():
            generator.generate_next_token()
            tick()
        return generator.get_sequence(0)[len(prompt) :].tolist()

    return generate


def transformers(checkpoint, threads):
    import torch

    torch.set_num_threads(threads)
    model = _model(checkpoint)

    @torch.inference_mode()
    def generate(prompt, count, tick):
        tokens, new, cache = [], prompt, None
        for _ in range(count):
            result = model(torch.tensor([new]), past_key_values=cache, logits_to_keep=1)
            tokens += (new := [int(result.logits[0, -1].argmax())])
            cache = result.past_key_values
            tick()
        return tokens

    return generate


def as_gguf(checkpoint):
    """The weights in f32, for timing only: no tokenizer, and rotary pairs in another order."""

    def make(folder):
        import gguf

        model, writer = _model(checkpoint), gguf.GGUFWriter(folder / "m.gguf", "llama")
        config = model.config
        writer.add_tokenizer_model("none")
        writer.add_vocab_size(config.vocab_size)
        writer.add_context_length(config.max_position_embeddings)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
        for name, weight in model.named_parameters():
            writer.add_tensor(names.get_name(name, (".weight",)), weight.detach().numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    is_there = find_spec("gguf") and shutil.which("llama-bench")
    return is_there and kept(checkpoint, "gguf", make) / "m.gguf"


def llama_cpp(model, threads, short, long, count):
    """Its own benchmark, with its default cache, which is in f16."""

    def milliseconds(prompt, new, depth):
        flags = ["-m", model, "-t", threads, "-p", prompt, "-n", new, "-d", depth, "-r", 1]
        [result] = json.loads(
            subprocess.check_output(["llama-bench", *map(str, flags), "-o", "json"])
        )
        return result["avg_ns"] / 1e6 / (new or 1)

    def turn(late):
        early = [milliseconds(short, 0, 0), milliseconds(0, count, short)]
        return {"ms": [*early, milliseconds(0, count, long) if late else np.nan]}

    return turn
