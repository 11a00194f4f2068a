"""Runs a 2 GB fp32 decoder under a 256 MiB budget, beside plain onnxruntime.

    python benchmarks/streaming.py [--model M.onnx] [--budget 256MiB] [--threads N]

Each side runs in a process of its own, without prepacking and with the same compute threads. They
take turns, and the best step of each counts. The weights are in the page cache for both.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__)


def feeds_for(model: Path, tokens: int) -> dict:
    """One sequence of `tokens` with an empty cache."""
    import numpy as np
    import onnx

    generator, feeds = np.random.default_rng(0), {}
    for value in onnx.load(model, load_external_data=False).graph.input:
        kind = value.type.tensor_type
        sizes = {"b": 1, "p": 0}
        shape = [d.dim_value or sizes.get(d.dim_param[0].lower(), tokens) for d in kind.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        feeds[value.name] = (generator.random(shape) * (tokens if dtype.kind == "i" else 1)).astype(
            dtype
        )
    return feeds


def child(role: str, path: str, folder: str, count: str) -> None:
    """`count` is the tokens to make feeds for, or else the threads to run on."""
    import numpy as np

    if role == "feeds":
        np.savez(Path(folder, "feeds.npz"), **feeds_for(Path(path), int(count)))
        return
    feeds, facts = dict(np.load(Path(folder, "feeds.npz"))), {}
    if role == "plain":
        import onnxruntime as ort

        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = int(count)
        options.add_session_config_entry("session.disable_prepacking", "1")
        runner = ort.InferenceSession(path, options)
        step = lambda: runner.run(["logits"], feeds)[0]  # noqa: E731
    else:
        from meshwright.api import Runner

        runner = Runner(path, threads=int(count))
        step = lambda: runner.run(feeds, ["logits"])["logits"]  # noqa: E731
    np.save(Path(folder, f"{role}.npy"), step())
    seconds, cpu = [], []
    for _ in range(5):
        start, used = time.perf_counter(), time.process_time()
        step()
        seconds.append(time.perf_counter() - start)
        cpu.append(time.process_time() - used)
    if role == "streamed":
        facts = vars(runner.memory_usage)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(json.dumps({"seconds": min(seconds), "cpu": min(cpu), "resident": resident, **facts}))


def run(*command: object) -> str:
    """This process stays small, since a child's peak memory starts at its parent's."""
    return subprocess.run(
        [*map(str, command)], check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def main(flags: argparse.Namespace, folder: Path) -> None:
    model = flags.model or folder / "source.onnx"
    if flags.model is None:
        shape = ("--shape", "1b", "--layers", 11, "--float32")
        run(sys.executable, HERE.with_name("decoder.py"), model, *shape)
    run(sys.executable, HERE, "--child", "feeds", model, folder, flags.tokens)
    run(
        Path(sys.executable).with_name("opt-tool"),
        *(model, f"--pass=stream-memory{{budget={flags.budget}}}"),
        *("--inputs", folder / "feeds.npz", "-o", folder / "m.onnx"),
    )
    paths = {"plain": model, "streamed": folder / "m.plan.json"}
    runs = {role: [] for role in paths}
    for _ in range(flags.repeats):
        for role, path in paths.items():
            output = run(sys.executable, HERE, "--child", role, path, folder, flags.threads)
            runs[role].append(json.loads(output))
    report(runs, json.loads(paths["streamed"].read_text())["memory"], folder)


def report(runs: dict, plan: dict, folder: Path) -> None:
    import numpy as np

    resident = {role: max(run["resident"] for run in found) for role, found in runs.items()}
    plain, streamed = (np.load(folder / f"{role}.npy") for role in runs)
    last, bound = runs["streamed"][-1], max(plan["weights"] - plan["budget"], 1)
    error = np.abs(streamed - plain).max()
    print(f"{plan['weights'] / 1e9:.2f} GB of weights, budget {plan['budget'] / 1e6:.0f} MB\n")
    print("| | onnxruntime | Streamed |\n|---|---|---|")
    for title, key in (("Step, s", "seconds"), ("CPU s, loader included", "cpu")):
        theirs, ours = (min(run[key] for run in found) for found in runs.values())
        print(f"| {title} | {theirs:.2f} | {ours:.2f} ({ours / theirs:.2f}x) |")
    print(
        f"| Peak resident MB | {resident['plain'] / 1e6:.0f} | {resident['streamed'] / 1e6:.0f} |"
    )
    print(f"| Held MB, as the runtime counts | | {last['peak'] / 1e6:.0f} |")
    moved = f"{last['moved'] / 1e6:.0f} ({last['moved'] / bound:.3f}x the lower bound)"
    print(f"| Moved per step, MB | | {moved} |")
    print(f"| Largest difference in logits | | {error:.1e} of {np.abs(plain).max():.1e} |")


if __name__ == "__main__" and sys.argv[1:2] == ["--child"]:
    child(*sys.argv[2:])
elif __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", type=Path, help="a decoder whose output is named logits")
    parser.add_argument("--budget", default="256MiB")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=2)
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))
