"""Size and perplexity of a language model in each format, as a Markdown table.

    python benchmarks/quantization.py [--checkpoint NAME] [--windows 4] [--length 512]

The text is Python's language reference, which ships with the interpreter (`pydoc_data.topics`).
The checkpoint is downloaded and exported once, into build/benchmarks.
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers
from meshwright.api import Runner, load

WEIGHTS_ONLY = ["int8", "fp8", "mxfp8", "int4", "nvfp4", "mxfp4"]
OPTIONS = [
    *(f"format={name}" for name in WEIGHTS_ONLY),
    "format=int8 tied",
    "format=fp8 tied",
    "format=int4 symmetric=false",
    "format=int8 activations=dynamic",
    "format=int8 activations=per-token",
    *(f"format={name} activations=dynamic" for name in ("fp8", "mxfp8", "nvfp4")),
]


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids):
        return self.model(input_ids=input_ids, use_cache=False).logits


def exported(checkpoint, length):
    folder = (
        Path(__file__).parents[1] / "build" / "benchmarks" / f"{Path(checkpoint).name}-{length}"
    )
    if not folder.exists():
        model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
        partial = folder.with_name(f"{folder.name}.partial")
        partial.mkdir(parents=True, exist_ok=True)
        example = (torch.zeros(1, length, dtype=torch.int64),)
        names = {"input_names": ["input_ids"], "output_names": ["logits"]}
        torch.onnx.export(Logits(model).eval(), example, partial / "m.onnx", verbose=False, **names)
        partial.rename(folder)
    return folder / "m.onnx"


def sample(checkpoint, count, length):
    """Windows of tokens, spread evenly over the text."""
    text = "\n".join(" ".join(topics[name].split()) for name in sorted(topics))
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    tokens = np.array(tokenizer(text, verbose=False)["input_ids"], np.int64)
    starts = np.linspace(0, len(tokens) - length, count).astype(int)
    return [tokens[start : start + length] for start in starts]


def perplexity(path, windows):
    losses = []
    with Runner(path, threads=1, use_mpi=False) as runner:
        for window in windows:
            logits = torch.from_numpy(runner.run({"input_ids": window[None]})["logits"][0])
            loss = torch.nn.functional.cross_entropy(logits[:-1], torch.from_numpy(window[1:]))
            losses.append(loss.item())
    return float(np.exp(np.mean(losses)))


def measure(source, pipeline, windows):
    """Megabytes written, and perplexity."""
    with tempfile.TemporaryDirectory() as folder:
        model = load(source)
        model.run(pipeline)
        path = model.save(Path(folder, "m.onnx"))
        size = sum(file.stat().st_size for file in Path(folder).iterdir())
        return size / 1e6, perplexity(path, windows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--checkpoint", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--length", type=int, default=512)
    arguments = parser.parse_args()
    source = exported(arguments.checkpoint, arguments.length)
    windows = sample(arguments.checkpoint, arguments.windows, arguments.length)

    print("| `quantize{...}` | MB | Perplexity | Change |\n|---|--:|--:|--:|")
    size, baseline = measure(source, "", windows)
    print(f"| none (f32) | {size:.0f} | {baseline:.2f} | |", flush=True)
    for options in OPTIONS:
        size, found = measure(source, f"quantize{{{options}}}", windows)
        figures = f"{size:.0f} | {found:.2f} | {found / baseline - 1:+.1%}"
        print(f"| `{options}` | {figures} |", flush=True)


if __name__ == "__main__":
    main()
