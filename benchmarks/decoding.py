"""Times generation beside onnxruntime, onnxruntime-genai, llama.cpp and transformers.

    python benchmarks/decoding.py [--model OWNER/NAME] [--rounds 20] [--only TEXT...]

The model is of Llama's family, in f32. Each contender stays loaded in processes of its own. In a
turn it reads a prompt of 128 tokens and generates 32, and in every fifth round it does so again
after a prompt of 2,048. A shared machine's speed drifts, so turns are short, a figure is the
median of the rounds, and a ratio is the median of the ratios within a round.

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
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import decoding_peers as peers
import numpy as np
from huggingface_hub import snapshot_download
from pipeline import LAUNCHER
from tokenizers import Tokenizer

SHORT, LONG, NEW = 128, 2048, 32
PAIRS = [
    ("Meshwright, 1 rank, 1 thread", "onnxruntime, 1 thread"),
    ("Meshwright, 2 ranks, `--processes`", "onnxruntime, 2 threads"),
    ("Meshwright, 2 ranks under MPI", "onnxruntime, 2 threads"),
    ("Meshwright, 1 rank, 1 thread", "Meshwright, 2 ranks, `--processes`"),
    ("Meshwright, 1 rank, 1 thread", "Meshwright, 2 ranks under MPI"),
]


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


def work(kind, model, threads, checkpoint, turns):
    """One contender's process. For each byte in the pipe `turns`, it prints a turn's figures."""
    generate = (ours if kind == "ours" else getattr(peers, kind))(model, int(threads))
    text = " ".join(topics["types"].split())
    ids = Tokenizer.from_file(f"{checkpoint}/tokenizer.json").encode(text).ids

    def timed(length):
        times = [time.perf_counter()]
        tokens = generate(ids[:length], NEW + 1, lambda: times.append(time.perf_counter()))
        each = (times[-1] - times[1]) / (len(times) - 2)
        return 1e3 * (times[1] - times[0]), 1e3 * each, tokens

    with open(turns, "rb", buffering=0) as pipe:
        while turn := pipe.read(1):
            generate(ids[:1], 1, lambda: None)  # This opens sessions, and brings ranks together.
            prompt, token, tokens = timed(SHORT)
            late = timed(LONG)[1] if turn == b"1" else np.nan
            if tokens is not None:
                print(json.dumps({"ms": [prompt, token, late], "tokens": tokens}), flush=True)


def floor(sizes, threads):
    """A contender that only reads so many bytes of memory."""
    memory = np.ones((threads, max(sizes) // threads // 4), np.float32)

    def milliseconds(size):
        with ThreadPoolExecutor(threads) as pool:
            start = time.perf_counter()
            for _ in range(NEW):
                list(pool.map(np.max, memory[:, : size // threads // 4]))
            return 1e3 * (time.perf_counter() - start) / NEW

    short, long = sizes
    return lambda late: {
        "ms": [np.nan, milliseconds(short), milliseconds(long) if late else np.nan]
    }


def contenders(checkpoint, scratch, stack):
    """Each row's name, and the function that gives a turn's figures."""
    from meshwright.api import load

    def worker(kind, model, threads, launch=()):
        @cache
        def started():
            os.mkfifo(turns := Path(tempfile.mkdtemp(dir=scratch), "turns"))
            flags = ["--work", kind, model, threads, checkpoint, turns]
            command = [*map(str, [*launch, sys.executable, __file__, *flags])]
            environment = os.environ | {"UCX_TLS": "self,sm", "OMP_NUM_THREADS": str(threads)}
            process = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)
            return stack.enter_context(process), stack.enter_context(turns.open("r+b", 0))

        def turn(late):
            process, pipe = started()
            pipe.write(b"%d" % late * (2 if launch else 1))
            return json.loads(process.stdout.readline())

        return turn

    plans = []
    for pipeline in ("", "tp-shard{ranks=2}"):
        model = load(checkpoint, dtype="f32")
        model.run(pipeline)
        plans.append(model.save(scratch / f"m{len(plans)}.onnx", flush=False))
    weights = sum(file.stat().st_size for file in scratch.glob("m0*.data"))
    config = json.loads(Path(checkpoint, "config.json").read_text())
    width = config["hidden_size"] // config["num_attention_heads"] * config["num_key_value_heads"]
    per_token = 2 * 4 * width * config["num_hidden_layers"]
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
        sizes = [weights + per_token * (length + NEW // 2) for length in (SHORT, LONG)]
        yield f"Reading the weights and the cache, {cores}", floor(sizes, threads)


def print_row(name, figures, form, *rest):
    medians = ("" if np.isnan(c).all() else f"{np.nanmedian(c):{form}}" for c in figures.T)
    print("|", " | ".join([name, *medians, *rest]), "|")


def compare(flags, scratch, stack):
    checkpoint = snapshot_download(flags.model, allow_patterns=["*.json", "*.safetensors"])
    rows = {
        name: turn
        for name, turn in contenders(checkpoint, scratch, stack)
        if not flags.only or any(text in name for text in flags.only)
    }
    rounds = [{name: turn(n % 5 == 0) for name, turn in rows.items()} for n in range(flags.rounds)]
    ms = {name: np.array([each[name]["ms"] for each in rounds]) for name in rows}
    print(f"| | Prompt, ms | Token at {SHORT}, ms | Token at {LONG:,}, ms | Ratio | Same tokens |")
    print("|---|--:|--:|--:|--:|---|")
    expected = next(iter(rounds[0].values())).get("tokens")
    for name, first in rounds[0].items():
        same = "" if "tokens" not in first else "yes" if first["tokens"] == expected else "no"
        print_row(
            name, ms[name], ".1f", f"{np.nanmedian(ms[name][:, 2] / ms[name][:, 1]):.2f}", same
        )
    print(
        f"\n| Ratio of times | Prompt | Token at {SHORT} | Token at {LONG:,} |\n|---|--:|--:|--:|"
    )
    for one, other in PAIRS:
        if one in rows and other in rows:
            print_row(f"{one} / {other}", ms[one] / ms[other], ".2f")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--work"]:
        sys.exit(work(*sys.argv[2:]))
    if sys.argv[1:2] == ["--launch"]:
        from meshwright.runtime.processes.launcher import launch

        sys.exit(launch(sys.argv[2:], 2))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--only", nargs="+", help="run the rows whose names have one of these")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as workers:
        compare(parser.parse_args(), Path(folder), workers)
