"""Times generation beside onnxruntime, onnxruntime-genai, llama.cpp and transformers.

    python benchmarks/decoding.py [--model OWNER/NAME] [--rounds 3] [--only TEXT...]

The model is of Llama's family, in f32. Each contender runs in processes of its own: it reads a
prompt of 128 tokens and then generates 64, and does so again after a prompt of 2,048. Contenders
take turns, and each figure is the best round's. A token's time is the mean of the 64.

Peers that are not installed are left out: the package onnxruntime-genai, and for llama.cpp the
package gguf with `llama-bench` on the path. The peers' models are kept in build/benchmarks.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import decoding_peers as peers
import numpy as np
from huggingface_hub import snapshot_download
from pipeline import LAUNCHER
from tokenizers import Tokenizer

SHORT, LONG, NEW = 128, 2048, 64


def ours(plan, threads):
    from meshwright.api import Generator
    from meshwright.runtime.generation.row import Row

    generator, append, ticks = Generator(plan, threads=threads), Row.append, []
    # `on_text` says nothing of tokens without text.
    Row.append = lambda *arguments: ticks[-1]() or append(*arguments)

    def generate(prompt, count, tick):
        ticks.append(tick)
        return generator.generate(prompt, max_new_tokens=count)[0].tokens

    return generate if 0 in generator.runner.ranks else lambda *a: generate(*a) and None


def work(kind, model, threads, checkpoint):
    """One contender's process. It prints its milliseconds and tokens."""
    generate = (ours if kind == "ours" else getattr(peers, kind))(model, int(threads))
    text = " ".join(topics["types"].split())
    ids = Tokenizer.from_file(f"{checkpoint}/tokenizer.json").encode(text).ids

    def timed(length, count):
        times = [time.perf_counter()]
        tokens = generate(ids[:length], count + 1, lambda: times.append(time.perf_counter()))
        each = (times[-1] - times[1]) / (len(times) - 2)
        return 1e3 * (times[1] - times[0]), 1e3 * each, tokens

    timed(SHORT, 1)  # This opens sessions.
    prompts = [timed(SHORT, 1)[0] for _ in range(2)]
    (prompt, token, tokens), (_, late, _) = timed(SHORT, NEW), timed(LONG, NEW)
    if tokens is not None:
        print(json.dumps({"ms": [min(prompt, *prompts), token, late], "tokens": tokens}))


def floor(size, threads):
    """The milliseconds that it takes to read so many bytes of memory."""
    parts, times = np.ones((threads, size // threads // 4), np.float32), []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(10):
            start = time.perf_counter()
            list(pool.map(np.max, parts))
            times.append(1e3 * (time.perf_counter() - start))
    return min(times)


def contenders(checkpoint, scratch):
    """Each row's name, and the function that gives its figures."""
    from meshwright.api import load

    def worker(kind, model, threads, launch=()):
        command = [*launch, sys.executable, __file__, "--work", kind, model, threads, checkpoint]
        environment = os.environ | {"UCX_TLS": "self,sm", "OMP_NUM_THREADS": str(threads)}
        return lambda: json.loads(subprocess.check_output([*map(str, command)], env=environment))

    plans = []
    for pipeline in ("", "tp-shard{ranks=2}"):
        model = load(checkpoint, dtype="f32")
        model.run(pipeline)
        plans.append(model.save(scratch / f"m{len(plans)}.onnx", flush=False))
    weights = sum(file.stat().st_size for file in scratch.glob("m0*.data"))
    config = json.loads(Path(checkpoint, "config.json").read_text())
    width = config["hidden_size"] // config["num_attention_heads"] * config["num_key_value_heads"]
    cache = 2 * 4 * width * config["num_hidden_layers"]
    for threads, cores in ((1, "1 thread"), (2, "2 threads")):
        yield f"Meshwright, 1 rank, {cores}", worker("ours", plans[0], threads)
        if threads == 2:
            own, mpi = [sys.executable, __file__, "--launch"], [LAUNCHER, "-n", 2]
            yield "Meshwright, 2 ranks, `--processes`", worker("ours", plans[1], 1, own)
            yield "Meshwright, 2 ranks under MPI", worker("ours", plans[1], 1, mpi)
        yield f"onnxruntime, {cores}", worker("onnxruntime", peers.exported(checkpoint), threads)
        if built := peers.built_for_genai(checkpoint):
            yield f"onnxruntime-genai, {cores}", worker("genai", built, threads)
        if gguf := peers.as_gguf(checkpoint):
            yield f"llama.cpp, {cores}", peers.llama_cpp(gguf, threads, SHORT, LONG, NEW)
        yield f"transformers, {cores}", worker("transformers", checkpoint, threads)

        def reading(threads=threads):
            sizes = (weights + cache * (length + NEW // 2) for length in (SHORT, LONG))
            return {"ms": [np.nan, *(floor(size, threads) for size in sizes)]}

        yield f"Reading the weights and the cache, {cores}", reading


def compare(flags, scratch):
    checkpoint = snapshot_download(flags.model, allow_patterns=["*.json", "*.safetensors"])
    rows = {
        name: run
        for name, run in contenders(checkpoint, scratch)
        if not flags.only or any(text in name for text in flags.only)
    }
    rounds = [{name: run() for name, run in rows.items()} for _ in range(flags.rounds)]
    print(f"| | Prompt, ms | Token at {SHORT}, ms | Token at {LONG:,}, ms | Same tokens |")
    print("|---|--:|--:|--:|---|")
    expected = next(iter(rounds[0].values())).get("tokens")
    for name, first in rounds[0].items():
        best = np.min([each[name]["ms"] for each in rounds], axis=0)
        same = {None: "", True: "yes", False: "no"}[
            first.get("tokens") and first["tokens"] == expected
        ]
        print("|", " | ".join([name, *(f"{ms:.1f}".replace("nan", "") for ms in best), same]), "|")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--work"]:
        sys.exit(work(*sys.argv[2:]))
    if sys.argv[1:2] == ["--launch"]:
        from meshwright.runtime.processes.launcher import launch

        sys.exit(launch(sys.argv[2:], 2))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", help="run the rows whose names have one of these")
    with tempfile.TemporaryDirectory() as folder:
        compare(parser.parse_args(), Path(folder))
