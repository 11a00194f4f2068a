"""Generates text with SmolLM2-135M from a sharded plan, a streamed plan or the original model.

    python examples/export_smollm2.py out/smollm2.onnx
    python examples/generate.py out/smollm2.onnx

    opt-tool out/smollm2.onnx --pass=tp-shard --ranks 3 -o out/sharded.onnx
    mpiexec -n 3 python examples/generate.py out/sharded.plan.json --threads 1

    opt-tool out/smollm2.onnx --pass='stream-memory{budget=128MiB}' -o out/streamed.onnx
    python examples/generate.py out/streamed.plan.json

Decoding is greedy, so all three print the same text. It needs tokenizers and huggingface_hub.
"""

import argparse
import sys
import time
from collections.abc import Iterator, Sequence

import numpy as np
from huggingface_hub import hf_hub_download
from meshwright.api import MeshwrightError, Runner
from tokenizers import Tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def generate(runner: Runner, prompt: Sequence[int], count: int) -> Iterator[int]:
    """The cache is fed once, empty. After that each rank keeps its own part of it."""
    feeds = {
        name: np.zeros((1, port.shape[1], 0, port.shape[3]), port.dtype.numpy)
        for name, port in runner.inputs.items()
        if name.startswith("past_")
    }
    new, seen = list(prompt), 0
    for _ in range(count):
        feeds["input_ids"] = np.array([new])
        feeds["position_ids"] = np.arange(seen, seen := seen + len(new))[None]
        feeds["attention_mask"] = np.ones((1, seen), np.int64)
        new = [int(runner.run(feeds)["logits"][0, -1].argmax())]
        feeds = {}
        yield new[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("plan", help="a .plan.json, or the exported .onnx")
    parser.add_argument("--prompt", default="The three laws of motion are")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--threads", type=int, default=0)
    flags = parser.parse_args()
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    carry = {f"present_{k}_{i}": f"past_{k}_{i}" for i in range(30) for k in ("key", "value")}
    with Runner(flags.plan, carry=carry, threads=flags.threads) as runner:
        start = time.perf_counter()
        tokens = list(generate(runner, tokenizer.encode(flags.prompt).ids, flags.tokens))
        seconds = time.perf_counter() - start
        if 0 in runner.ranks:  # Under MPI every process has the tokens, and one prints them.
            print(flags.prompt + tokenizer.decode(tokens, skip_special_tokens=False))
            print(f"{len(tokens)} tokens in {seconds:.1f} s: {tokens}", file=sys.stderr)
            if runner.memory_usage is not None:
                print(runner.memory_usage, file=sys.stderr)


if __name__ == "__main__":
    try:
        main()
    except MeshwrightError as error:
        sys.exit(str(error))
