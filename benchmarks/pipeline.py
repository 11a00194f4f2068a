"""Tokens a second of two pipeline stages under MPI, one core each, beside one core alone.

    python benchmarks/pipeline.py [--model FOLDER|hf://OWNER/NAME] [--requests 32 64] [--repeats 3]

Both sides get the same batch of requests, and must generate the same tokens. They take turns, and
each one's best time counts. The time includes the prompts, and leaves out loading the model.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from meshwright.api import Generator, load

LAUNCHER = shutil.which("mpiexec.gforker", path=Path(sys.executable).parent) or "mpiexec"


def generate(flags: argparse.Namespace) -> None:
    """One side's process. It prints the seconds and the tokens for each number of requests."""
    with Generator(flags.run, threads=1) as generator:
        [rank] = generator.runner.ranks
        os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
        generator.generate([5, 6], [7, 8], max_new_tokens=2)  # This opens the sessions.
        for count in flags.requests:
            prompts = np.random.default_rng(0).integers(100, 1000, (count, flags.prompt)).tolist()
            start = time.perf_counter()
            rows = generator.generate(*prompts, max_new_tokens=flags.output)
            if rank == 0:
                print(json.dumps([time.perf_counter() - start, [row.tokens for row in rows]]))


def compare(flags: argparse.Namespace, folder: Path) -> None:
    commands = []
    for launch, pipeline in (([], ""), ([LAUNCHER, "-n", "2"], "pp-shard{ranks=2}")):
        model = load(flags.model, dtype="f32")
        print(model.run(pipeline), file=sys.stderr)
        plan = model.save(folder / f"m{len(commands)}.onnx", flush=False)
        commands.append([*launch, sys.executable, __file__, *sys.argv[1:], "--run", plan])
    rates = np.zeros((flags.repeats, len(commands), len(flags.requests)))
    environment = os.environ | {"UCX_TLS": "self,sm", "OMP_NUM_THREADS": "1"}
    for repeat in range(flags.repeats):
        outputs = (subprocess.check_output(each, env=environment) for each in commands)
        alone, staged = ([*map(json.loads, output.splitlines())] for output in outputs)
        if [tokens for _, tokens in alone] != [tokens for _, tokens in staged]:
            sys.exit("the stages generated other tokens")
        for side, results in enumerate((alone, staged)):
            rates[repeat, side] = [sum(map(len, tokens)) / seconds for seconds, tokens in results]
    print("| Requests | One core | Two stages | Ratio |\n|--:|--:|--:|--:|")
    for count, one, two in zip(flags.requests, *rates.max(0), strict=True):
        print(f"| {count} | {one:.1f} | {two:.1f} | {two / one:.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="hf://HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, nargs="+", default=[16, 32, 64, 128])
    parser.add_argument("--prompt", type=int, default=16, help="tokens in each prompt")
    parser.add_argument("--output", type=int, default=24, help="new tokens for each")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--run", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.run:
        generate(arguments)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            compare(arguments, Path(scratch))
