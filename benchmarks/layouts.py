"""Compares the estimates with measurements on this machine's cores, for three layouts of one model.

    python benchmarks/layouts.py [--model FOLDER|hf://OWNER/NAME] [--rounds 7] [--load LOAD ...]

`opt-tool --measure-machine` describes the machine first, without seeing the model. Each layout then
stays loaded with a process and a core for each rank, and they take turns. Times are medians, and
memory is the fullest rank's peak resident size. It needs two cores that nothing else uses.

Two layouts count as ranked alike if the estimate orders them as the measurement does, or if the
middle halves of their measured times overlap.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from itertools import combinations
from pathlib import Path

import numpy as np
from meshwright.base.load import Load

LAYOUTS = {"1 rank": ("", 1), "tp-shard": ("tp-shard", 2), "pp-shard": ("pp-shard", 2)}
LOADS = ["requests=1,prompt=128,output=32", "requests=16,prompt=32,output=16"]


def work(plan, turns):
    """One rank's process. For each line in its own pipe, it generates, and notes the figures."""
    from meshwright.api import Generator
    from meshwright.runtime.generation.row import Row

    ticks, append = {}, Row.append
    Row.append = lambda row, *rest: (
        ticks.setdefault(id(row), []).append(time.perf_counter()) or append(row, *rest)
    )
    with Generator(plan, threads=1) as generator:
        [rank] = generator.runner.ranks
        with open(f"{turns}{rank}") as pipe:
            for load in map(Load.parse, pipe):
                prompts = np.random.default_rng(0).integers(100, 1000, load[:2]).tolist()
                generator.generate([5], max_new_tokens=1)  # This brings the ranks together.
                ticks.clear()
                start = time.perf_counter()
                generator.generate(*prompts, max_new_tokens=load.output)
                first = max(each[0] for each in ticks.values()) - start
                token = (max(each[-1] for each in ticks.values()) - start - first) / (
                    load.output - 1
                )
                peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
                os.write(
                    1, f"{json.dumps([1e3 * first, 1e3 * token, int(peak[1]) / 1024])}\n".encode()
                )


def contender(plan, ranks, stack):
    """A function that gives a turn's first token and later ones in ms, and its memory in MiB."""
    turns = f"{plan}.turns"
    command = [sys.executable, __file__, "--work", str(plan), turns, "--ranks", str(ranks)]
    fifos = [Path(f"{turns}{rank}") for rank in range(ranks)]
    for fifo in fifos:
        os.mkfifo(fifo)
        stack.callback(fifo.unlink)
    process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
    pipes = [stack.enter_context(fifo.open("r+b", 0)) for fifo in fifos]

    def turn(load):
        for pipe in pipes:
            pipe.write(f"{load}\n".encode())
        return np.max([json.loads(process.stdout.readline()) for _ in pipes], axis=0)

    return turn


def compare(flags, folder):
    from meshwright.api import load as read

    machine = folder / "machine.json"
    subprocess.run(
        [
            sys.executable,
            "-m",
            "meshwright.api.opt_tool",
            "--measure-machine",
            machine,
            "--ranks",
            "2",
        ],
        check=True,
    )
    print(json.dumps(json.loads(machine.read_text())), "\n")
    estimated, plans = {}, {}
    for name, (pipeline, ranks) in LAYOUTS.items():
        model = read(flags.model, dtype="f32")
        model.run(pipeline, ranks=ranks)
        for load in flags.load:
            model.run("", machine=machine, load=load)
            found = next(iter(model.module.ops)).estimate
            estimated[load, name] = [
                found.first_token_ms,
                found.token_ms,
                max(found.memory) / 2**20,
            ]
        plans[name] = model.save(folder / f"{len(plans)}" / "m.onnx", flush=False)
    print("| Load | Layout | First token, ms | Next, ms | Memory, MiB |\n|---|---|--:|--:|--:|")
    errors, misranked = [], []
    for load in flags.load:
        with ExitStack() as stack:
            turns = {name: contender(plans[name], LAYOUTS[name][1], stack) for name in LAYOUTS}
            rounds = [[turn(load) for turn in turns.values()] for _ in range(flags.rounds + 1)][1:]
        low, middle, high = (
            dict(zip(LAYOUTS, q, strict=True)) for q in np.percentile(rounds, [25, 50, 75], axis=0)
        )
        for name in LAYOUTS:
            errors.append(estimated[load, name] / middle[name] - 1)
            cells = (f"{m:.1f} ({e:+.0%})" for m, e in zip(middle[name], errors[-1], strict=True))
            print(f"| {load} | {name} | {' | '.join(cells)} |", flush=True)
        for pair in combinations(LAYOUTS, 2):
            for column, what in enumerate(("first token", "next")):
                fast, slow = sorted(pair, key=lambda name: estimated[load, name][column])
                if low[fast][column] > high[slow][column]:
                    misranked.append(f"{fast} is slower than {slow} in {what} at {load}")
    worst = np.abs(errors).max(axis=0)
    print("\nFigures are measured, with the estimate's error in brackets.")
    print(f"Worst errors: {worst[:2].max():.0%} in time, {worst[2]:.0%} in memory.")
    print("Ranked otherwise than estimated:", "; ".join(misranked) or "none")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="hf://HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--load", nargs="+", default=LOADS)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--work", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--ranks", type=int, default=1, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.ranks > 1:
        from meshwright.runtime.processes.launcher import launch

        sys.exit(launch([sys.executable, __file__, "--work", *arguments.work], arguments.ranks))
    elif arguments.work:
        work(*arguments.work)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            compare(arguments, Path(scratch))
