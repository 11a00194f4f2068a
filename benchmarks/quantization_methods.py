"""Perplexity after each method of quantization, beside llm-compressor's, as a Markdown table.

    python benchmarks/quantization_methods.py [--peer VENV] [--only WORD] [--samples 32]

Both sides calibrate on the same windows of the standard library's docstrings, and are measured on
the same windows of Python's language reference. VENV has `pip install llmcompressor`.
"""

import argparse
import ast
import subprocess
import sysconfig
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download
from meshwright.api import Generator, load
from tokenizers import Tokenizer

PER_TOKEN = "format=int8 activations=per-token"
OURS = [
    "quantize{format=int4}",
    "quantize{format=int4 method=awq}",
    "quantize{format=int4 method=gptq}",
    "quantize{format=int4 method=awq,gptq}",
    f"quantize{{{PER_TOKEN}}}",
    f"quantize{{{PER_TOKEN} method=smooth}}",
    f"quantize{{{PER_TOKEN} method=smooth,gptq}}",
    "quantize{format=int8 activations=static method=smooth}",
    "quantize-cache{format=int8}",
    "quantize-cache{format=fp8}",
]
PEERS = ["float", "int4 gptq", "int4 gptq mse", "w8a8 smooth", "w8a8 smooth gptq"]


def docstrings():
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return filter(None, (ast.get_docstring(ast.parse(path.read_bytes())) for path in modules))


def write_windows(path, tokenizer, paragraphs, count, length):
    tokens = np.array(tokenizer.encode("\n".join(" ".join(p.split()) for p in paragraphs)).ids)
    starts = np.linspace(0, len(tokens) - length, count).astype(int)
    np.savez(path, input_ids=np.stack([tokens[start : start + length] for start in starts]))
    return path


def compiled(checkpoint, pipeline):
    model = load(f"hf://{checkpoint}", dtype="f32", logits="all")
    model.run(pipeline)
    return model


def perplexity(model, measured):
    windows = np.load(measured)["input_ids"]
    with tempfile.TemporaryDirectory() as folder:
        plan = model.save(Path(folder, "m.onnx"), flush=False)
        with Generator(plan, threads=1) as generator:
            return generator.perplexity(windows.reshape(-1), window=windows.shape[1]).value


def main(flags, folder):
    tokenizer = Tokenizer.from_file(hf_hub_download(flags.checkpoint, "tokenizer.json"))
    reference = (topics[name] for name in sorted(topics))
    measured = write_windows(folder / "m.npz", tokenizer, reference, flags.windows, flags.length)
    feeds = write_windows(folder / "c.npz", tokenizer, docstrings(), flags.samples, flags.length)
    baseline = perplexity(compiled(flags.checkpoint, ""), measured)

    def row(label, found):
        print(f"| {label} | {found:.2f} | {found / baseline - 1:+.1%} |", flush=True)

    print("| | Perplexity | Change |\n|---|--:|--:|")
    row("f32", baseline)
    start, statistics = time.process_time(), folder / "statistics.npz"
    compiled(flags.checkpoint, f"calibrate{{inputs={feeds} output={statistics}}}")
    seconds = time.process_time() - start
    for pipeline in (each for each in OURS if flags.only in each):
        data = f" calibration={statistics}" if "method" in pipeline else ""
        model = compiled(flags.checkpoint, f"{pipeline[:-1]}{data}}}")
        row(f"`{pipeline}`", perplexity(model, measured))
    for recipe in (each for each in PEERS if flags.peer and flags.only in each):
        script = Path(__file__).with_name("quantization_peer.py")
        command = [flags.peer / "bin" / "python", script, flags.checkpoint, feeds, measured, recipe]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stderr[-2000:])
        row(f"llm-compressor, {recipe}", float(done.stdout.split()[-1]))
    print(f"\nCalibration took {seconds:.0f} CPU seconds.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--checkpoint", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--peer", type=Path)
    parser.add_argument("--only", default="", help="only the rows that have this word")
    parser.add_argument("--samples", type=int, default=32)
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--length", type=int, default=512)
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))
