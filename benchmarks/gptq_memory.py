"""GPTQ's time and peak memory on a Llama-shaped model of 4.3 GB, and the progress that it logs.

python benchmarks/gptq_memory.py [--tokens 512] [--scratch FOLDER]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from decoder import SHAPES
from speed import COSTS, OPT_TOOL, Bench, row, table


def write_feeds(path, shape, length):
    size = shape.width // shape.heads
    angles = np.tile(np.arange(length)[:, None] * 1e4 ** -np.linspace(0, 1, size // 2), 2)
    floats = {"cos": np.cos(angles), "sin": np.sin(angles)}
    floats["mask"] = np.where(np.tri(length), 0, -np.inf)
    feeds = {name: np.float32(array)[None, None] for name, array in floats.items()}
    empty = np.zeros((1, shape.kv_heads, 0, size), np.float32)
    feeds |= {f"l{layer}_{part}_past": empty for layer in range(shape.layers) for part in "kv"}
    tokens = np.random.default_rng(0).integers(0, shape.vocabulary, (1, length))
    np.savez(path, tokens=tokens, **feeds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--layers", type=int, default=SHAPES["1b"].layers)
    parser.add_argument("--options", default="", help="more of them for quantize")
    parser.add_argument("--scratch", type=Path, help="a folder on the disk to use")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=flags.scratch) as folder:
        bench, feeds = Bench(Path(folder), 1), Path(folder, "feeds.npz")
        model = bench.model("1b", "--layers", flags.layers, "--float32")
        write_feeds(feeds, SHAPES["1b"]._replace(layers=flags.layers), flags.tokens)
        pipeline = f"--pass=quantize{{format=int4 method=gptq calibration={feeds} {flags.options}}}"
        cost = bench.once(OPT_TOOL, model, pipeline, "--no-flush", "-o", bench.output)
        print(cost.log)
        table("Model MB", *COSTS)
        row(round(model.with_suffix(".onnx.data").stat().st_size / 1e6), *cost.cells())
