"""Prints a pass's CPU seconds, and the megabytes that it and the loaded model take, for speed.py.

python benchmarks/one_pass.py MODEL PASS RUNS
"""

import gc
import resource
import sys
import time
from pathlib import Path

from meshwright.api import Model, load


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def cpu_seconds(model: Model, pipeline: str) -> float:
    start = time.process_time()
    model.run(pipeline)
    return time.process_time() - start


if __name__ == "__main__":
    path, pipeline, runs = sys.argv[1:]
    gc.set_threshold(1_000_000, 50, 100)  # As opt-tool does.
    # Importing the pass and compiling its rules cost the same at any depth, so they go first.
    load(Path(__file__).parents[1] / "examples" / "tiny_llama.onnx").run(pipeline)
    floor, model = peak_megabytes(), load(path)
    seconds = cpu_seconds(model, pipeline)
    grown = peak_megabytes() - floor
    for _ in range(int(runs) - 1):
        seconds += cpu_seconds(load(path), pipeline)
    print(seconds / int(runs), grown, file=sys.stderr)
