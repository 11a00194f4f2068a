"""Times generation with quantized weights beside the f32 model, on one thread.

    python benchmarks/quantized_decoding.py [--model OWNER/NAME] [--rounds 10] [PIPELINE...]

Each pipeline takes turns with the f32 model. In a turn a model reads a prompt of 64 tokens, and
then generates 32. The times are the processor's; a figure is the median of the rounds, and a ratio
is the median of the ratios within a round.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from meshwright.api import Generator, load
from meshwright.runtime.generation.row import Row

PROMPT, NEW = list(range(100, 164)), 32
PIPELINES = [
    "quantize{format=int4}",
    "quantize{format=int4 tied}",
    "quantize{format=int4},int8-kernels",
    "quantize{format=int8}",
    "quantize{format=int8},int8-kernels",
    "quantize{format=int8 activations=per-token}",
]


def opened(name, pipeline, folder):
    model = load(f"hf://{name}", dtype="f32")
    if pipeline:
        model.run(pipeline)
    return Generator(model.save(Path(folder, "m.onnx")), threads=1)


def turn(generator):
    """The milliseconds for the prompt, and for each later token."""
    times, append = [time.process_time()], Row.append
    Row.append = lambda *arguments: times.append(time.process_time()) or append(*arguments)
    try:
        generator.generate(PROMPT, max_new_tokens=NEW + 1)
    finally:
        Row.append = append
    return 1e3 * (times[1] - times[0]), 1e3 * np.median(np.diff(times[1:]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("pipelines", nargs="*", default=PIPELINES)
    flags = parser.parse_args()
    print("| Passes | Prompt, ms | Token, ms | f32 token, ms | Times faster |")
    print("|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder, opened(flags.model, "", folder) as floats:
        for pipeline in flags.pipelines:
            with tempfile.TemporaryDirectory() as own, opened(flags.model, pipeline, own) as narrow:
                rounds = np.array([(*turn(narrow), *turn(floats)) for _ in range(flags.rounds + 1)])
            prompt, token, _, float_token = np.median(rounds[1:], 0)
            ratio = np.median(rounds[1:, 3] / rounds[1:, 1])
            row = f"| `{pipeline}` | {prompt:.0f} | {token:.1f} | {float_token:.1f} | {ratio:.2f} |"
            print(row, flush=True)


if __name__ == "__main__":
    main()
