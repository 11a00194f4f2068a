"""Times import plus ONNX export of SmolLM2-135M's exported program, beside torch.onnx.export.

    python benchmarks/torch_import.py [--model NAME] [--repeats N]

Both start from the same ExportedProgram and end with a model and its weights on disk. They take
turns, and the best time of each counts. Each result is then run and compared with eager torch.
"""

import argparse
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch
import transformers
from meshwright.api import Runner, load


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids, attention_mask, use_cache=False).logits


def tokens(batch, length):
    ids = torch.randint(1000, (batch, length), generator=torch.Generator().manual_seed(0))
    return ids, torch.ones_like(ids)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--repeats", type=int, default=2)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    module, dynamic = Logits(model).eval().requires_grad_(False), torch.export.Dim.DYNAMIC
    shapes = [{0: dynamic, 1: dynamic}] * 2
    program = torch.export.export(module, tokens(3, 7), dynamic_shapes=shapes)
    feeds = tokens(2, 12)
    expected = module(*feeds).numpy()
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder, "model.pt2")
        torch.export.save(program, archive)
        command = [sys.executable, "-m", "meshwright.api.opt_tool", archive, "-o"]
        exporters = {
            "`torch.onnx.export(program)`": lambda path: torch.onnx.export(
                program, (), path, external_data=True, verbose=False
            ),
            "`load(program).save(...)`": lambda path: load(program).save(path),
            "`opt-tool model.pt2`, with start-up": lambda path: subprocess.run(
                [*command, path], check=True
            ),
        }
        seconds, facts = {name: [] for name in exporters}, {}
        for name, export in [*exporters.items()] * args.repeats:
            with tempfile.TemporaryDirectory(dir=folder) as output:
                start = time.perf_counter()
                export(path := Path(output, "m.onnx"))
                seconds[name].append(time.perf_counter() - start)
                with Runner(path) as runner:
                    named = zip(runner.inputs, (x.numpy() for x in feeds), strict=True)
                    [found] = runner.run(dict(named)).values()
                size = sum(file.stat().st_size for file in path.parent.iterdir())
                facts[name] = size, np.abs(found - expected).max() / np.abs(expected).max()
    peer = min(next(iter(seconds.values())))
    print("| Exporter | Time | Speed | Written | Error |\n|---|---|---|---|---|")
    for name, (size, error) in facts.items():
        best = min(seconds[name])
        print(f"| {name} | {best:.1f} s | {peer / best:.1f}x | {size / 1e6:.0f} MB | {error:.0e} |")


if __name__ == "__main__":
    main()
