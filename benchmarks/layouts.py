"""Compares the estimates with measurements on this machine's cores, for three layouts of one model.

    python benchmarks/layouts.py [--model MODEL] [--dtype f32] [--rounds 7] [--load LOAD ...]

Each layout stays loaded, with a process and a core for each rank. In a round, `opt-tool
--measure-machine` describes the machine without seeing the model, and then the layouts take turns.
A shared machine's speed drifts, so estimates and measurements are both means over the rounds.
Times are those of rank 0, which prints the text. Memory is the fullest rank's peak resident size.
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
from itertools import combinations, product
from pathlib import Path

import numpy as np
from meshwright.base.load import Load

LAYOUTS = {"1 rank": ("", 1), "tp-shard": ("tp-shard", 2), "pp-shard": ("pp-shard", 2)}
LOADS = ["requests=1,prompt=128,output=32", "requests=16,prompt=32,output=16"]
TIMES = ("first token", "next")
TURNS = 2
"""Of each layout in a round."""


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
                first = max(each[0] for each in ticks.values())
                longest = max(map(len, ticks.values()))
                token = (max(each[-1] for each in ticks.values()) - first) / (longest - 1)
                times = [1e3 * (first - start), 1e3 * token] if rank == 0 else [0, 0]
                peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
                os.write(1, f"{json.dumps([*times, int(peak[1]) / 1024])}\n".encode())


def contender(plan, ranks, load, stack):
    """A function that gives a turn's first token and later ones in ms, and its memory in MiB."""
    turns = f"{stack.enter_context(tempfile.TemporaryDirectory())}/rank"
    command = [sys.executable, __file__, "--work", str(plan), turns, "--ranks", str(ranks)]
    fifos = [Path(f"{turns}{rank}") for rank in range(ranks)]
    for fifo in fifos:
        os.mkfifo(fifo)
    process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
    pipes = [stack.enter_context(fifo.open("r+b", 0)) for fifo in fifos]

    def turn():
        for pipe in pipes:
            pipe.write(f"{load}\n".encode())
        return np.max([json.loads(process.stdout.readline()) for _ in pipes], axis=0)

    turn()
    return turn


def estimate(model, machine, load):
    model.run("", machine=machine, load=load)
    found = next(iter(model.module.ops)).estimate
    return [found.first_token_ms, found.token_ms, max(found.memory) / 2**20]


def compare(flags, folder):
    """The estimates and the measurements, by round, load, layout and figure."""
    from meshwright.api import load as read

    models, plans, machine = [], [], folder / "machine.json"
    for pipeline, ranks in LAYOUTS.values():
        models.append(read(flags.model, dtype=flags.dtype))
        models[-1].run(pipeline, ranks=ranks)
        plans.append((models[-1].save(folder / f"{len(plans)}" / "m.onnx"), ranks))
    describe = [sys.executable, "-m", "meshwright.api.opt_tool", "--measure-machine", machine]
    estimated, measured = [], []
    with ExitStack() as stack:
        turns = [[contender(*plan, load, stack) for plan in plans] for load in flags.load]
        for _ in range(flags.rounds):
            subprocess.run([*describe, "--ranks", "2"], check=True)
            print(json.dumps(json.loads(machine.read_text())), flush=True)
            taken = [[[turn() for turn in each] for each in turns] for _ in range(TURNS)]
            measured.append(np.mean(taken, axis=0))
            estimated.append([[estimate(m, machine, load) for m in models] for load in flags.load])
    return np.array(estimated), np.array(measured)


def report_errors(loads, estimated, measured):
    print("\n| Load | Layout | First token, ms | Next, ms | Memory, MiB |\n|---|---|--:|--:|--:|")
    usual = measured.mean(axis=0)
    errors = estimated.mean(axis=0) / usual - 1
    for (i, load), (j, name) in product(enumerate(loads), enumerate(LAYOUTS)):
        cells = (f"{m:.1f} ({e:+.0%})" for m, e in zip(usual[i, j], errors[i, j], strict=True))
        print(f"| {load} | {name} | {' | '.join(cells)} |")
    print("\nFigures are measured, with the estimate's error in brackets.")
    worst = np.abs(errors).max(axis=(0, 1))
    print(f"Worst errors: {worst[:2].max():.0%} in time, {worst[2]:.0%} in memory.")
    for name, rounds in (("description", estimated), ("measurement", measured)):
        each = np.abs(rounds / usual - 1)[..., :2].max(axis=(1, 2, 3))
        print(f"Worst error in time of each round's {name}:", *(f"{e:.0%}" for e in each))


def report_order(loads, estimated, measured):
    """Each pair's ratio of times. Its margin is twice the standard error over the rounds."""
    print("\n| Load | Time | Ratio of | Measured | Estimated | Order |\n|---|---|---|--:|--:|---|")
    for (i, load), (k, what) in product(enumerate(loads), enumerate(TIMES)):
        for (a, one), (b, other) in combinations(enumerate(LAYOUTS), 2):
            seen, said = (np.log(x[:, i, b, k] / x[:, i, a, k]) for x in (measured, estimated))
            margin = 2 * seen.std() / max(len(seen) - 1, 1) ** 0.5
            order = "same" if seen.mean() * said.mean() > 0 else "OTHER"
            order += ", within the margin" * bool(abs(seen.mean()) <= margin)
            ratios = f"{np.exp(seen.mean()):.2f} ± {margin:.2f} | {np.exp(said.mean()):.2f}"
            print(f"| {load} | {what} | {other} to {one} | {ratios} | {order} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="hf://HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="f32")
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
            results = compare(arguments, Path(scratch))
        report_errors(arguments.load, *results)
        report_order(arguments.load, *results)
